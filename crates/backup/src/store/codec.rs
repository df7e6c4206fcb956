//! Compression with zstd, whose frames carry a checksum, and then encryption with age. Both block.

use std::io::{self, Read, Write};
use std::sync::Arc;

use age::{DecryptError, Decryptor, Encryptor};
use api::backup::key::{self, Key};
use bytes::Bytes;
use protocol::Cause;

use super::Result;

const LEVEL: i32 = 3;
const ENCRYPTED: &str = ".zst.age";
const PLAIN: &str = ".zst";

/// A buffer of at least `size` bytes that is returned to the OS when dropped. glibc keeps freed blocks of up to 32 MiB
/// for each thread, so this allocates more than that; pages that are never written cost nothing.
pub fn buffer(size: usize) -> Vec<u8> {
    Vec::with_capacity(size.max(33 << 20))
}

#[derive(Clone, Default)]
pub struct Codec {
    /// The first key encrypts, and any may decrypt.
    identities: Arc<Vec<Key>>,
}

impl Codec {
    /// `identities` is a file as `age-keygen` writes it, or the public halves of one.
    pub fn new(identities: Option<&str>) -> Result<Self> {
        let Some(file) = identities else { return Ok(Self::default()) };
        let unusable = || Cause::SecretUnusable.because(format!("encryptionSecret: {}", key::UNUSABLE));
        Ok(Self { identities: Arc::new(Key::parse_all(file).ok_or_else(unusable)?) })
    }

    /// Whether it has only the public halves of its keys.
    pub fn is_write_only(&self) -> bool {
        self.identities.iter().any(|key| key.secret.is_none())
    }

    pub fn recipient(&self) -> Option<String> {
        self.identities.first().map(|identity| identity.recipient.clone())
    }

    /// Whether `encryptionSecret` has the key for `recipient`. `None` stands for unencrypted data.
    pub fn can_read(&self, recipient: Option<&String>) -> bool {
        recipient.is_none_or(|recipient| self.identities.iter().any(|own| own.recipient == *recipient))
    }

    /// The file extension of a stored object.
    pub fn suffix(is_encrypted: bool) -> &'static str {
        if is_encrypted { ENCRYPTED } else { PLAIN }
    }

    pub fn own_suffix(&self) -> &'static str {
        Self::suffix(!self.identities.is_empty())
    }

    pub fn encode(&self, plain: &[u8]) -> io::Result<Bytes> {
        let mut compressor = zstd::bulk::Compressor::new(LEVEL)?;
        compressor.include_checksum(true)?;
        let mut compressed = buffer(zstd::zstd_safe::compress_bound(plain.len()));
        compressor.compress_to_buffer(plain, &mut compressed)?;
        let Some(identity) = self.identities.first() else { return Ok(compressed.into()) };
        let encryptor = Encryptor::with_recipients([&*identity.public as _].into_iter())
            .map_err(|_| io::Error::other("the key cannot encrypt"))?;
        let mut writer = encryptor.wrap_output(buffer(compressed.len()))?;
        writer.write_all(&compressed)?;
        writer.finish().map(Into::into)
    }

    /// `url` names the object, and so says whether it is encrypted. Content of over `limit` bytes is damaged.
    pub fn decode(&self, url: &str, mut stored: Bytes, limit: usize) -> Result<Vec<u8>> {
        let damaged = |why: &dyn std::fmt::Display| Cause::BackupDamaged.because(format!("{url} is damaged: {why}"));
        if url.ends_with(ENCRYPTED) {
            let identities = self.identities.iter().filter_map(|key| Some(key.secret.as_deref()? as _));
            let mut reader = match Decryptor::new_buffered(&stored[..]).and_then(|it| it.decrypt(identities)) {
                Ok(reader) => reader,
                Err(DecryptError::NoMatchingKeys) => {
                    let fix = "put the identity that it was written with into encryptionSecret";
                    return Err(Cause::WrongKey.because(format!("{url} is encrypted, and no key opens it; {fix}")));
                }
                // Printing age's errors loads translations, which a debug build has only where it was compiled.
                Err(_) => return Err(damaged(&"its age header is not valid")),
            };
            let mut compressed = buffer(stored.len());
            reader.read_to_end(&mut compressed).map_err(|error| damaged(&error))?;
            stored = compressed.into();
        }
        let mut plain = buffer(limit);
        match zstd::bulk::Decompressor::new().and_then(|mut it| it.decompress_to_buffer(&stored, &mut plain)) {
            Ok(size) if size > limit => Err(damaged(&"it is too long")),
            Ok(_) => Ok(plain),
            Err(error) => Err(damaged(&error)),
        }
    }
}
