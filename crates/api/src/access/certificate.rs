//! Reads and checks certificates in PEM, for the operator and the agent.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use jiff::Timestamp;
use protocol::access::Certificates;
use rustls::RootCertStore;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::sign::CertifiedKey;
use webpki::{EndEntityCert, KeyUsage};
use x509_cert::Certificate;
use x509_cert::der::Decode;
use x509_cert::time::Time;

#[expect(deprecated, reason = "kube uses ring too; it lacks only post-quantum key exchange")]
pub fn provider() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}

/// Errors name the keys of a user's Secret, and say what to do.
pub struct Parsed {
    pub chain: Vec<CertificateDer<'static>>,
    pub key: PrivateKeyDer<'static>,
    pub roots: RootCertStore,
}

impl Parsed {
    pub fn of(certificates: &Certificates) -> Result<Self, String> {
        let key = PrivateKeyDer::from_pem_slice(certificates.key.as_bytes());
        let mut roots = RootCertStore::empty();
        for authority in list(&certificates.bundle(), "ca.crt")? {
            roots.add(authority).map_err(|error| format!("ca.crt is damaged ({error}); replace it"))?;
        }
        Ok(Self {
            chain: list(&certificates.chain, "tls.crt")?,
            key: key.map_err(|_| "tls.key is no private key in PEM, or has a passphrase; replace it")?,
            roots,
        })
    }

    /// Whether tablets would accept it from each other, and clients under each of `names`.
    fn check(self, names: &[String], now: Timestamp) -> Result<(), String> {
        let provider = provider();
        let leaf = EndEntityCert::try_from(&self.chain[0])
            .map_err(|error| format!("tls.crt is damaged ({error}); replace it"))?;
        let time = UnixTime::since_unix_epoch(now.as_duration().unsigned_abs());
        for (usage, role) in [(KeyUsage::server_auth(), "server"), (KeyUsage::client_auth(), "client")] {
            let algorithms = provider.signature_verification_algorithms.all;
            let verified =
                leaf.verify_for_usage(algorithms, &self.roots.roots, &self.chain[1..], time, usage, None, None);
            verified.map_err(|error| explain(&error, role))?;
        }
        let missing: Vec<&str> =
            names.iter().map(String::as_str).filter(|name| !is_for(&self.chain[0], name)).collect();
        if !missing.is_empty() {
            return Err(format!("tls.crt is not for {}; issue it with every name", missing.join(", ")));
        }
        CertifiedKey::from_der(self.chain, self.key, &provider)
            .map(drop)
            .map_err(|_| "tls.key is not the key of tls.crt, or of a kind that is not supported; replace it".into())
    }
}

fn explain(error: &webpki::Error, role: &str) -> String {
    use webpki::Error::*;
    match error {
        CertExpired { .. } => "tls.crt has expired; renew it".into(),
        CertNotValidYet { .. } => "tls.crt is not valid yet; it is taken once it is".into(),
        UnknownIssuer | InvalidSignatureForPublicKey => {
            "tls.crt is not signed by ca.crt; add its authority there".into()
        }
        CaUsedAsEndEntity => "tls.crt is an authority's; issue one from it".into(),
        RequiredEkuNotFoundContext(_) => format!("tls.crt is not for use as a {role}; add the usage \"{role} auth\""),
        other => format!("tls.crt does not verify ({other}); replace it"),
    }
}

fn list(pem: &str, file: &str) -> Result<Vec<CertificateDer<'static>>, String> {
    let all: Option<Vec<_>> = CertificateDer::pem_slice_iter(pem.as_bytes()).map(Result::ok).collect();
    all.filter(|all| !all.is_empty()).ok_or_else(|| format!("{file} is no certificate in PEM; replace it"))
}

/// A name that starts with `*.` stands for any host below it.
pub fn is_for(certificate: &CertificateDer, name: &str) -> bool {
    let name = name.replacen('*', "any-host", 1);
    match (EndEntityCert::try_from(certificate), ServerName::try_from(name)) {
        (Ok(certificate), Ok(name)) => certificate.verify_is_valid_for_subject_name(&name).is_ok(),
        _ => false,
    }
}

/// The certificates of a bundle, each spelt in one way.
pub fn split(bundle: &str) -> Result<Vec<String>, String> {
    let pem = |der: CertificateDer| {
        let lines: String = der.chunks(48).map(|chunk| STANDARD.encode(chunk) + "\n").collect();
        format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n")
    };
    Ok(list(bundle, "ca.crt")?.into_iter().map(pem).collect())
}

fn validity(der: &CertificateDer) -> Option<(Timestamp, Timestamp)> {
    let validity = Certificate::from_der(der).ok()?.tbs_certificate.validity;
    let time = |time: Time| Timestamp::UNIX_EPOCH.checked_add(time.to_unix_duration()).ok();
    time(validity.not_before).zip(time(validity.not_after).or(Some(Timestamp::MAX)))
}

/// The files of a user's Secret, if they can be used now for all of `names`.
pub fn adopt(chain: &str, key: &str, bundle: &str, names: &[String], now: Timestamp) -> Result<Certificates, String> {
    let files =
        Certificates { chain: chain.into(), key: key.into(), authorities: split(bundle)?, ..Default::default() };
    let parsed = Parsed::of(&files)?;
    let (starts_at, own_end) = validity(&parsed.chain[0]).ok_or("tls.crt is damaged; replace it")?;
    let last_authority = list(bundle, "ca.crt")?.iter().filter_map(validity).map(|(_, end)| end).max();
    let expires_at = last_authority.map_or(own_end, |end| end.min(own_end));
    parsed.check(names, now)?;
    if expires_at <= now {
        return Err("ca.crt has expired; renew it".into());
    }
    Ok(Certificates { starts_at, expires_at, ..files })
}
