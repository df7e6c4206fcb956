//! Generated certificates. The same seed and time give the same ones.

use std::time::Duration;

use jiff::Timestamp;
use p256::ecdsa::signature::Signer;
use p256::ecdsa::{DerSignature, SigningKey};
use p256::pkcs8::{DecodePrivateKey, EncodePrivateKey, LineEnding};
use protocol::access::Certificates;
use protocol::digest;
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyUsagePurpose, PublicKeyData,
};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

pub const DAY: Duration = Duration::from_secs(24 * 3600);
const AUTHORITY_LIFETIME: Duration = DAY.saturating_mul(3650);
const LIFETIME: Duration = DAY.saturating_mul(90);
/// A certificate starts this long ago, for clocks that are behind.
const CLOCK_SKEW: Duration = Duration::from_secs(3600);

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Authority {
    name: String,
    key: String,
    pub certificate: String,
    pub expires_at: Timestamp,
}

impl Authority {
    pub fn new(seed: &[u8], now: Timestamp) -> Option<Self> {
        let key = Key::from_seed(seed, now)?;
        // Clients pick an authority by its name, so two in one bundle must not share it.
        let name = format!("Shardwright authority {}", digest(&key.public));
        let mut params = authority_params(&name);
        let (_, expires_at) = date(&mut params, now, AUTHORITY_LIFETIME)?;
        Some(Self { certificate: params.self_signed(&key).ok()?.pem(), key: key.pem()?, name, expires_at })
    }

    /// The result names no authorities and no source yet.
    pub fn issue(&self, shard: &str, names: Vec<String>, seed: &[u8], now: Timestamp) -> Option<Certificates> {
        let issuer = Issuer::new(authority_params(&self.name), Key::of(SigningKey::from_pkcs8_pem(&self.key).ok()?));
        let key = Key::from_seed(&[seed, shard.as_bytes()].concat(), now)?;
        let mut params = CertificateParams::new(names).ok()?;
        params.distinguished_name.push(DnType::CommonName, shard);
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        params.use_authority_key_identifier_extension = true;
        let (starts_at, expires_at) = date(&mut params, now, LIFETIME)?;
        Some(Certificates {
            chain: params.signed_by(&key, &issuer).ok()?.pem(),
            key: key.pem()?,
            starts_at,
            expires_at: expires_at.min(self.expires_at),
            ..Certificates::default()
        })
    }
}

fn authority_params(name: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, name);
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    params
}

/// Sets and returns the start and the end.
fn date(params: &mut CertificateParams, now: Timestamp, lifetime: Duration) -> Option<(Timestamp, Timestamp)> {
    let now = Timestamp::from_second(now.as_second()).ok()?;
    let (start, end) = (now.checked_sub(CLOCK_SKEW).ok()?.max(Timestamp::UNIX_EPOCH), now.checked_add(lifetime).ok()?);
    let convert = |time: Timestamp| rcgen::date_time_ymd(1970, 1, 1) + time.as_duration().unsigned_abs();
    (params.not_before, params.not_after) = (convert(start), convert(end));
    Some((start, end))
}

struct Key {
    private: SigningKey,
    public: Vec<u8>,
}

impl Key {
    /// The time goes in too, so that keys differ in a preview, whose seeds are all alike.
    fn from_seed(seed: &[u8], now: Timestamp) -> Option<Self> {
        let scalar = Sha256::new().chain_update(seed).chain_update(now.to_string()).finalize();
        SigningKey::from_slice(&scalar).ok().map(Self::of)
    }

    fn of(private: SigningKey) -> Self {
        Self { public: private.verifying_key().to_sec1_point(false).as_bytes().into(), private }
    }

    fn pem(&self) -> Option<String> {
        Some(self.private.to_pkcs8_pem(LineEnding::LF).ok()?.to_string())
    }
}

impl PublicKeyData for Key {
    fn der_bytes(&self) -> &[u8] {
        &self.public
    }

    fn algorithm(&self) -> &'static rcgen::SignatureAlgorithm {
        &rcgen::PKCS_ECDSA_P256_SHA256
    }
}

impl rcgen::SigningKey for Key {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, rcgen::Error> {
        let signature: DerSignature = self.private.try_sign(message).map_err(|_| rcgen::Error::RemoteKeyError)?;
        Ok(signature.as_bytes().into())
    }
}
