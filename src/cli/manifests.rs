//! Reads YAML and JSON files as people save them.

use std::{
    collections::BTreeSet,
    io::Read,
    path::{Path, PathBuf},
};

use serde_json::Value;

use super::Result;
use crate::api::object::{items, text};

/// The text of a file, or of standard input for `-`. Windows tools write UTF-16 and byte order marks.
fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    let read = if path == "-" {
        std::io::stdin().read_to_end(&mut bytes)
    } else {
        std::fs::File::open(path).and_then(|mut file| file.read_to_end(&mut bytes))
    };
    read.map_err(|error| format!("cannot read it: {error}"))?;
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16(&bytes.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>()).ok()
    };
    let text = match bytes.as_slice() {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        _ => String::from_utf8(bytes).ok(),
    };
    let text = text.ok_or("it is not Unicode text; save it as UTF-8")?;
    // Concatenated files have a mark at the start of each.
    Ok(text.trim_start_matches('\u{feff}').replace("\n\u{feff}", "\n"))
}

/// The documents of a file that are not empty.
pub fn documents(path: &Path) -> Result<Vec<Value>> {
    let documents: Vec<Value> = serde_saphyr::from_multiple(&read_text(path)?)?;
    Ok(documents.into_iter().filter(|document| !document.is_null()).collect())
}

/// Every object in a file, with the items of a `List` in its place.
pub fn read(path: &Path) -> Result<Vec<Value>> {
    let unwrap = |document: Value| {
        if text(&document["kind"]).ends_with("List") { items(&document["items"]).to_vec() } else { vec![document] }
    };
    Ok(documents(path).map_err(|error| format!("{}: {error}", path.display()))?.into_iter().flat_map(unwrap).collect())
}

/// The files, with each directory's YAML and JSON files in its place.
pub fn expand(paths: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for path in paths {
        if !path.is_dir() {
            files.push(path.clone());
            continue;
        }
        let entries = std::fs::read_dir(path).map_err(|error| format!("{}: {error}", path.display()))?;
        let is_manifest = |file: &PathBuf| {
            file.extension().is_some_and(|suffix| ["yaml", "yml", "json"].iter().any(|known| suffix == *known))
        };
        files.extend(entries.flatten().map(|entry| entry.path()).filter(is_manifest).collect::<BTreeSet<_>>());
    }
    Ok(files)
}
