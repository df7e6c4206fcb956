//! The keys that encrypt backups, as `age-keygen` writes them.

use age::{pq, x25519};

/// With only the public half, backups can be written and not read.
pub struct Key {
    pub secret: Option<Box<dyn age::Identity + Send + Sync>>,
    pub public: Box<dyn age::Recipient + Send + Sync>,
    pub recipient: String,
}

pub const UNUSABLE: &str = "key holds something other than AGE-SECRET-KEY lines; make one with age-keygen";

impl Key {
    /// Nothing unless the file has keys, and nothing else but comments.
    pub fn parse_all(file: &str) -> Option<Vec<Self>> {
        let lines = file.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
        lines.map(Self::parse).collect::<Option<Vec<_>>>().filter(|keys| !keys.is_empty())
    }

    #[expect(deprecated, reason = "age-keygen makes X25519 keys unless asked for others")]
    fn parse(line: &str) -> Option<Self> {
        if let Ok(secret) = line.parse::<pq::Identity>() {
            return Some(Self::new(secret.to_public(), Some(Box::new(secret))));
        }
        if let Ok(secret) = line.parse::<x25519::Identity>() {
            return Some(Self::new(secret.to_public(), Some(Box::new(secret))));
        }
        match line.parse::<pq::Recipient>() {
            Ok(public) => Some(Self::new(public, None)),
            Err(_) => Some(Self::new(line.parse::<x25519::Recipient>().ok()?, None)),
        }
    }

    fn new(
        public: impl age::Recipient + ToString + Send + Sync + 'static,
        secret: Option<Box<dyn age::Identity + Send + Sync>>,
    ) -> Self {
        Self { recipient: public.to_string(), public: Box::new(public), secret }
    }
}

/// The public halves of a file of secret keys. Nothing if it has anything else.
pub fn public_halves(file: &str) -> Option<String> {
    Key::parse_all(file)?.into_iter().map(|key| key.secret.map(|_| key.recipient + "\n")).collect()
}
