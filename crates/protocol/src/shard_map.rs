//! The shard map, and how a client finds a key's shard in it.

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::key_range::KeyRange;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ShardMap {
    /// Set for a group that has `sharding`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key_function: Option<KeyFunction>,
    pub shards: Vec<Entry>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Entry {
    pub shard: String,
    pub key_range: KeyRange,
    pub serving: bool,
    pub leader: String,
    pub replicas: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pooler: Option<String>,
    pub port: u16,
    pub credentials: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum KeyFunction {
    #[default]
    Sha256,
    Sha256HashTag,
}

impl KeyFunction {
    pub fn id(self, key: &[u8]) -> KeyId {
        let hashed = match self {
            Self::Sha256 => key,
            Self::Sha256HashTag => hash_tag(key).unwrap_or(key),
        };
        KeyId(hex::encode(Sha256::digest(hashed)))
    }
}

/// A key's place in the key space, in lowercase hex. It decides where rows are, so it can never change.
#[derive(Serialize)]
pub struct KeyId(String);

impl KeyId {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

/// As in Valkey's cluster mode: the text between the first `{` and the next `}`, unless that is empty.
pub fn hash_tag(key: &[u8]) -> Option<&[u8]> {
    let rest = key.splitn(2, |byte| *byte == b'{').nth(1)?;
    let tag = rest.get(..rest.iter().position(|byte| *byte == b'}')?)?;
    (!tag.is_empty()).then_some(tag)
}

impl ShardMap {
    /// The shards whose ranges hold a key, the serving one first. There are several only during resharding.
    pub fn locate(&self, id: &KeyId) -> Vec<&Entry> {
        let mut found: Vec<&Entry> = self.shards.iter().filter(|entry| entry.key_range.contains(&id.0)).collect();
        found.sort_by_key(|entry| !entry.serving);
        found
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn map(ranges: impl IntoIterator<Item = (KeyRange, bool)>) -> ShardMap {
        let entry = |(key_range, serving): (KeyRange, bool)| Entry {
            shard: key_range.to_string(),
            key_range,
            serving,
            leader: String::new(),
            replicas: String::new(),
            pooler: None,
            port: 0,
            credentials: String::new(),
        };
        ShardMap { key_function: None, shards: ranges.into_iter().map(entry).collect() }
    }

    fn even(parts: u32) -> ShardMap {
        map(KeyRange::equal_parts(parts).into_iter().map(|range| (range, true)))
    }

    fn shards(map: &ShardMap, id: &KeyId) -> Vec<String> {
        map.locate(id).into_iter().map(|entry| entry.shard.clone()).collect()
    }

    #[test]
    fn the_manuals_vectors_hold() {
        let page = std::fs::read_to_string("../../docs/sharding.md").unwrap();
        let (_, vectors) = page.split_once("## Test vectors").unwrap();
        let rows: Vec<&str> = vectors.lines().filter(|line| line.contains("| `")).collect();
        assert!(rows.len() >= 8);
        for row in rows {
            let cells: Vec<&str> = row.split('|').map(|cell| cell.trim().trim_matches(['`', '"'])).collect();
            let ["", engine, key, start, of_three, of_four, ""] = cells[..] else { panic!("{row}") };
            let id =
                (if engine == "Valkey" { KeyFunction::Sha256HashTag } else { KeyFunction::Sha256 }).id(key.as_bytes());
            assert_eq!(&id.as_str()[..16], start, "{row}");
            assert_eq!([shards(&even(3), &id), shards(&even(4), &id)], [[of_three], [of_four]], "{row}");
        }
    }

    #[test]
    fn a_range_holds_its_start_and_not_its_end() {
        let map = map(["-40", "4000-8001", "8001-"].map(|range| (range.parse().unwrap(), true)));
        let at = |start: &str, fill: &str| shards(&map, &KeyId(start.to_owned() + &fill.repeat(64 - start.len())));
        assert_eq!([at("", "0"), at("3f", "f")], [["-40"]; 2]);
        assert_eq!([at("40", "0"), at("8000", "f")], [["4000-8001"]; 2]);
        assert_eq!([at("8001", "0"), at("", "f")], [["8001-"]; 2]);
    }

    #[test]
    fn during_resharding_the_serving_shard_comes_first() {
        let map = map([("-80", false), ("80-", false), ("-", true)].map(|(range, on)| (range.parse().unwrap(), on)));
        assert_eq!(shards(&map, &KeyFunction::Sha256.id(b"42")), ["-", "-80"]);
    }
}
