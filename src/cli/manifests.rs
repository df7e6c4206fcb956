//! Reads YAML and JSON files as people save them.

use std::collections::BTreeSet;
use std::fs::DirEntry;
use std::io::Read;
use std::path::{Path, PathBuf};

use api::{items, text};
use serde_json::Value;

use super::Result;

const MAX_DOCUMENTS: usize = 100_000;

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
    let budget = serde_saphyr::budget! {
        max_documents: MAX_DOCUMENTS,
        max_events: 400 * MAX_DOCUMENTS,
        max_nodes: 200 * MAX_DOCUMENTS,
        max_total_scalar_bytes: 1 << 30,
        max_anchors: 10 * MAX_DOCUMENTS,
        max_aliases: 10 * MAX_DOCUMENTS,
        max_merge_keys: 10 * MAX_DOCUMENTS,
    };
    // kubectl reads a file mode such as 0440 as octal.
    let options = serde_saphyr::options! { legacy_octal_numbers: true, budget: budget };
    let documents: Vec<Value> = serde_saphyr::from_multiple_with_options(&read_text(path)?, options)?;
    Ok(documents.into_iter().filter(|document| !document.is_null()).collect())
}

/// Every object in a file, with the items of a `List` in its place.
pub fn read(path: &Path) -> Result<Vec<Value>> {
    let unwrap = |document: Value| {
        if text(&document["kind"]).ends_with("List") { items(&document["items"]).to_vec() } else { vec![document] }
    };
    Ok(documents(path).map_err(|error| format!("{}: {error}", path.display()))?.into_iter().flat_map(unwrap).collect())
}

#[derive(clap::Args)]
pub struct Files {
    /// A YAML or JSON file, a directory of them, or - for standard input. Other kinds are passed over
    #[arg(short = 'f', long = "filename", required = true)]
    files: Vec<PathBuf>,
    /// Read subdirectories too
    #[arg(short = 'R', long)]
    recursive: bool,
}

impl Files {
    /// The files, with each directory's YAML and JSON files in its place.
    pub fn expand(&self) -> Result<Vec<PathBuf>> {
        Ok(self.files.iter().map(|path| self.below(path)).collect::<Result<Vec<_>>>()?.concat())
    }

    fn below(&self, path: &Path) -> Result<Vec<PathBuf>> {
        if !path.is_dir() {
            return Ok(vec![path.into()]);
        }
        let entries = std::fs::read_dir(path).map_err(|error| format!("{}: {error}", path.display()))?;
        let is_wanted = |entry: &DirEntry| match entry.file_type() {
            Ok(kind) if kind.is_dir() => self.recursive,
            _ => entry
                .path()
                .extension()
                .is_some_and(|suffix| ["yaml", "yml", "json"].iter().any(|known| suffix == *known)),
        };
        let paths: BTreeSet<PathBuf> = entries.flatten().filter(is_wanted).map(|entry| entry.path()).collect();
        Ok(paths.iter().map(|path| self.below(path)).collect::<Result<Vec<_>>>()?.concat())
    }
}
