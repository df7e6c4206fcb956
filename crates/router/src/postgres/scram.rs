//! SCRAM-SHA-256, as RFC 5802 has it. A client's proof reveals its key to whoever has the verifier, and with that key
//! the router logs in to the shards without knowing the password.

use base64::Engine;
use base64::prelude::BASE64_STANDARD as BASE64;
use ring::{digest, hmac};

pub const MECHANISM: &str = "SCRAM-SHA-256";
pub const BOUND_MECHANISM: &str = "SCRAM-SHA-256-PLUS";

type Key = [u8; 32];

/// What a server stores of a password.
#[derive(Clone)]
pub struct Verifier {
    iterations: u32,
    /// In Base64.
    salt: String,
    stored_key: Key,
    server_key: Key,
}

/// Enough to log in to any server that has the same verifier.
#[derive(Clone)]
pub struct ClientKey {
    key: Key,
    verifier: Verifier,
}

fn sign(key: &[u8], text: &str) -> Key {
    hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), text.as_bytes()).as_ref().try_into().unwrap_or_default()
}

fn xor(one: Key, other: Key) -> Key {
    std::array::from_fn(|index| one[index] ^ other[index])
}

fn decode_key(text: &str) -> Option<Key> {
    BASE64.decode(text).ok()?.try_into().ok()
}

fn attribute<'a>(message: &'a str, name: &str) -> Option<&'a str> {
    message.split(',').find_map(|part| part.strip_prefix(name)?.strip_prefix('='))
}

fn nonce() -> Option<String> {
    runtime::random(18).map(|bytes| BASE64.encode(bytes))
}

impl Verifier {
    /// Reads `pg_authid.rolpassword`.
    pub fn parse(text: &str) -> Option<Self> {
        let ["SCRAM-SHA-256", iterations, salt, stored_key, server_key] =
            text.split(['$', ':']).collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let (stored_key, server_key) = (decode_key(stored_key)?, decode_key(server_key)?);
        Some(Self { iterations: iterations.parse().ok()?, salt: salt.into(), stored_key, server_key })
    }

    pub fn of_password(password: &str) -> Option<Self> {
        Self::parse(&postgres_protocol::password::scram_sha_256(password.as_bytes()))
    }

    /// Matches no password, and does not show that the user is unknown.
    pub fn decoy(user: &str, secret: &str) -> Self {
        let salt = BASE64.encode(&sign(secret.as_bytes(), user)[..16]);
        Self { iterations: 4096, salt, stored_key: Key::default(), server_key: Key::default() }
    }
}

/// The router's side of a client's login.
pub struct Challenge {
    verifier: Verifier,
    /// What the client has to send as its channel binding.
    binding: String,
    nonce: String,
    client_first: String,
    pub server_first: String,
}

impl Challenge {
    /// `certificate` is the hash of the router's, if channel binding was offered.
    pub fn new(verifier: Verifier, mechanism: &str, message: &str, certificate: Option<&[u8]>) -> Option<Self> {
        let (flag, client_first) = message.split_once(",,")?;
        let bound_to = match (mechanism, flag, certificate) {
            (BOUND_MECHANISM, "p=tls-server-end-point", Some(hash)) => hash,
            // With `y`, the client says that it was not offered channel binding.
            (MECHANISM, "n", _) | (MECHANISM, "y", None) => &[],
            _ => return None,
        };
        let binding = BASE64.encode([flag.as_bytes(), b",,", bound_to].concat());
        let nonce = format!("{}{}", attribute(client_first, "r")?, nonce()?);
        let server_first = format!("r={nonce},s={},i={}", verifier.salt, verifier.iterations);
        Some(Self { verifier, binding, nonce, client_first: client_first.into(), server_first })
    }

    /// The client's key and the last message to it, if the proof is right.
    pub fn verify(self, message: &str) -> Option<(ClientKey, String)> {
        let (client_last, proof) = message.rsplit_once(",p=")?;
        let signed = format!("{},{},{client_last}", self.client_first, self.server_first);
        let key = xor(decode_key(proof)?, sign(&self.verifier.stored_key, &signed));
        let is_right = attribute(client_last, "c")? == self.binding
            && attribute(client_last, "r")? == self.nonce
            && digest::digest(&digest::SHA256, &key).as_ref() == self.verifier.stored_key;
        let last = format!("v={}", BASE64.encode(sign(&self.verifier.server_key, &signed)));
        is_right.then_some((ClientKey { key, verifier: self.verifier }, last))
    }
}

/// The router's side of its login to a shard, with a client's key.
pub struct Response {
    key: ClientKey,
    nonce: String,
    /// What the server has to send last.
    expected: Option<String>,
}

impl Response {
    pub fn new(key: &ClientKey) -> Option<Self> {
        Some(Self { key: key.clone(), nonce: nonce()?, expected: None })
    }

    pub fn first(&self) -> String {
        format!("n,,n=,r={}", self.nonce)
    }

    /// `None` if the server has another salt.
    pub fn last(&mut self, server_first: &str) -> Option<String> {
        let ClientKey { key, verifier } = &self.key;
        let nonce = attribute(server_first, "r").filter(|it| it.starts_with(&self.nonce))?;
        attribute(server_first, "s").filter(|salt| *salt == verifier.salt)?;
        let last = format!("c=biws,r={nonce}");
        let signed = format!("n=,r={},{server_first},{last}", self.nonce);
        self.expected = Some(format!("v={}", BASE64.encode(sign(&verifier.server_key, &signed))));
        Some(format!("{last},p={}", BASE64.encode(xor(*key, sign(&verifier.stored_key, &signed)))))
    }

    pub fn accepts(&self, server_last: &[u8]) -> bool {
        self.expected.as_ref().is_some_and(|expected| expected.as_bytes() == server_last)
    }
}
