//! A record's entries are JSON. Large ones are compressed, to stay within a ConfigMap's 1 MiB limit.

use std::io::{self, Read};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::de::DeserializeOwned;

const PREFIX: &str = "zstd:";
const PACKED_FROM: usize = 512 << 10;
const UNPACKED_LIMIT: u64 = 64 << 20;

pub fn pack(json: String) -> String {
    if json.len() < PACKED_FROM {
        return json;
    }
    match zstd::encode_all(json.as_bytes(), 0) {
        Ok(packed) => format!("{PREFIX}{}", STANDARD.encode(packed)),
        Err(_) => json,
    }
}

pub fn unpack<T: DeserializeOwned>(entry: &str) -> io::Result<T> {
    let Some(packed) = entry.strip_prefix(PREFIX) else { return Ok(serde_json::from_str(entry)?) };
    let (packed, mut json) = (STANDARD.decode(packed).map_err(io::Error::other)?, Vec::new());
    zstd::Decoder::new(&packed[..])?.take(UNPACKED_LIMIT).read_to_end(&mut json)?;
    Ok(serde_json::from_slice(&json)?)
}
