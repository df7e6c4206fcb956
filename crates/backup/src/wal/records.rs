//! Finds the records in PostgreSQL's log, and reads their headers. The layout is the same from version 14 to 18.

/// `XLogPageHeaderData`, and the longer form that begins a segment.
mod page {
    pub const FLAGS: usize = 2;
    pub const ADDRESS: usize = 8;
    pub const REMAINING_LENGTH: usize = 16;
    pub const SIZE: usize = 36;
    pub const SHORT_HEADER: usize = 24;
    pub const LONG_HEADER: usize = 40;
    pub const CONTINUES_RECORD: u16 = 1;
    pub const HAS_LONG_HEADER: u16 = 2;
}

/// `XLogRecord`, and the headers that follow it.
mod record {
    pub const INFO: usize = 16;
    pub const RESOURCE_MANAGER: usize = 17;
    pub const HEADER: usize = 24;
    pub const ALIGNMENT: usize = 8;

    pub const LAST_BLOCK_ID: u8 = 32;
    pub const TOP_LEVEL_XID: u8 = 252;
    pub const ORIGIN: u8 = 253;
    pub const LONG_DATA: u8 = 254;
    pub const SHORT_DATA: u8 = 255;

    pub const FORK_MASK: u8 = 0x0f;
    pub const HAS_IMAGE: u8 = 0x10;
    pub const SAME_RELATION: u8 = 0x80;
    pub const IMAGE_HAS_HOLE: u8 = 0x01;
}

const CREATE_TABLESPACE: (u8, u8) = (5, 0x00);

/// This many leading bytes of a record include all of its headers.
pub const HEAD: usize = 1024;

/// A relation's tablespace, database and file number.
pub type Relation = [u32; 3];

pub fn bytes_at<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}

pub fn word_at(bytes: &[u8], offset: usize) -> Option<u32> {
    bytes_at(bytes, offset).map(u32::from_ne_bytes)
}

pub fn relation_at(bytes: &[u8], offset: usize) -> Option<Relation> {
    Some([word_at(bytes, offset)?, word_at(bytes, offset + 4)?, word_at(bytes, offset + 8)?])
}

/// The position at which a segment says that it begins.
pub fn first_address(segment: &[u8]) -> u64 {
    bytes_at(segment, page::ADDRESS).map_or(0, u64::from_ne_bytes)
}

pub struct Record<'a> {
    /// Up to [`HEAD`] of its first bytes.
    head: &'a [u8],
    pub start: u64,
    pub end: u64,
}

impl Record<'_> {
    /// Its resource manager, and that one's own four bits of the record's flags.
    pub fn kind(&self) -> Option<(u8, u8)> {
        Some((*self.head.get(record::RESOURCE_MANAGER)?, self.head.get(record::INFO)? & 0xf0))
    }

    /// The location of the tablespace that it creates, if that is what it does.
    pub fn new_tablespace(&self, major: u32) -> Option<&[u8]> {
        self.kind().filter(|kind| *kind == CREATE_TABLESPACE)?;
        Some(std::ffi::CStr::from_bytes_until_nul(self.read(major, |_, _, _| ())?.get(4..)?).ok()?.to_bytes())
    }

    /// Calls `found` with the relation, fork and number of each block that it changes. Returns the beginning of its
    /// main data if it changes none.
    pub fn read(&self, major: u32, mut found: impl FnMut(Relation, u8, u32)) -> Option<&[u8]> {
        // Version 15 gave each method of compression a bit.
        let compressed = if major < 15 { 0x02 } else { 0x1c };
        let (head, mut offset, mut payload, mut relation) = (self.head, record::HEADER, 0, None);
        let length_at = |offset| bytes_at(head, offset).map(|it| usize::from(u16::from_ne_bytes(it)));
        while offset + payload < word_at(head, 0)? as usize {
            match *head.get(offset)? {
                record::ORIGIN => offset += 3,
                record::TOP_LEVEL_XID => offset += 5,
                record::SHORT_DATA => return Some(head.get(offset + 2..).unwrap_or_default()),
                record::LONG_DATA => return Some(head.get(offset + 5..).unwrap_or_default()),
                ..=record::LAST_BLOCK_ID => {
                    let flags = *head.get(offset + 1)?;
                    (payload, offset) = (payload + length_at(offset + 2)?, offset + 4);
                    if flags & record::HAS_IMAGE != 0 {
                        let image = *head.get(offset + 4)?;
                        let has_hole_length = image & record::IMAGE_HAS_HOLE != 0 && image & compressed != 0;
                        (payload, offset) =
                            (payload + length_at(offset)?, offset + if has_hole_length { 7 } else { 5 });
                    }
                    if flags & record::SAME_RELATION == 0 {
                        (relation, offset) = (relation_at(head, offset), offset + 12);
                    }
                    found(relation?, flags & record::FORK_MASK, word_at(head, offset)?);
                    offset += 4;
                }
                _ => return None,
            }
        }
        Some(&[])
    }
}

/// Reads one segment after the other.
#[derive(Default)]
pub struct Scanner {
    /// The record that goes on in the next page: where it began, unless that was before the first segment that was
    /// read, and how many bytes it lacks.
    unfinished: Option<(Option<u64>, usize)>,
    head: Vec<u8>,
}

impl Scanner {
    /// `log` begins with a segment, at `start`.
    pub fn scan(&mut self, start: u64, log: &[u8], mut found: impl FnMut(Record)) {
        let size = word_at(log, page::SIZE).map(|size| size as usize).filter(|size| *size > page::LONG_HEADER);
        for (address, page) in size.into_iter().flat_map(|size| (start..).step_by(size).zip(log.chunks(size))) {
            self.read_page(address, page, &mut found);
        }
    }

    /// The record that has begun and not ended. Its `end` is where it began, until its head is whole.
    pub fn unfinished(&self) -> Option<Record<'_>> {
        let start = self.unfinished?.0?;
        Some(Record { head: &self.head, start, end: start + (self.head.len() / HEAD * HEAD) as u64 })
    }

    /// Stops where the page's records do.
    fn read_page(&mut self, address: u64, page: &[u8], found: &mut impl FnMut(Record)) -> Option<()> {
        let remaining = word_at(page, page::REMAINING_LENGTH)? as usize;
        let unfinished = self.unfinished.take();
        bytes_at(page, page::ADDRESS).filter(|bytes| u64::from_ne_bytes(*bytes) == address)?;
        let flags = u16::from_ne_bytes(bytes_at(page, page::FLAGS)?);
        let mut offset = if flags & page::HAS_LONG_HEADER == 0 { page::SHORT_HEADER } else { page::LONG_HEADER };
        // Without this flag, an unfinished record was cut short by a crash, and the log goes on without it.
        if flags & page::CONTINUES_RECORD != 0 {
            self.unfinished = Some((unfinished.and_then(|(start, _)| start), remaining));
        }
        while offset < page.len() {
            let (start, remaining) = self.unfinished.take().or_else(|| {
                self.head.clear();
                let length = word_at(page, offset).map(|length| length as usize).filter(|it| *it >= record::HEADER)?;
                Some((Some(address + offset as u64), length))
            })?;
            let part = &page[offset..page.len().min(offset.saturating_add(remaining))];
            self.head.extend_from_slice(&part[..part.len().min(HEAD - self.head.len())]);
            offset = (offset + part.len()).next_multiple_of(record::ALIGNMENT);
            match start {
                _ if remaining > part.len() => self.unfinished = Some((start, remaining - part.len())),
                Some(start) => found(Record { head: &self.head, start, end: address + offset as u64 }),
                None => {}
            }
        }
        Some(())
    }
}
