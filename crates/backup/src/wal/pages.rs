//! The checksum of one of PostgreSQL's data pages.

use super::records::{bytes_at, word_at};

const LANES: usize = 32;
const PRIME: u32 = 16_777_619;
/// What each lane begins with. They are part of the format.
const SEEDS: [u32; LANES] = [
    0x5B1F36E9, 0xB8525960, 0x02AB50AA, 0x1DE66D2A, 0x79FF467A, 0x9BB9F8A3, 0x217E7CD2, 0x83E13D2C, 0xF8D4474F,
    0xE39EB970, 0x42C6AE16, 0x993216FA, 0x7B093B5D, 0x98DAFF3C, 0xF718902A, 0x0B1C9CDB, 0xE58F764B, 0x187636BC,
    0x5D7B3BB1, 0xE73DE7DE, 0x92BEC979, 0xCCA6C0B2, 0x304A0979, 0x85AA43D4, 0x783125BB, 0x6CA8EAA2, 0xE407EAC6,
    0x4B5CFC3E, 0x9FBF8C76, 0x15CA20BE, 0xF2CA9FD3, 0x959BD756,
];
/// Places in `PageHeaderData`.
const CHECKSUM: usize = 8;
const UPPER: usize = 14;

fn mix(sums: &mut [u32; LANES], row: &[u8; 4 * LANES]) {
    for (sum, word) in sums.iter_mut().zip(row.as_chunks().0) {
        let mixed = *sum ^ u32::from_ne_bytes(*word);
        *sum = mixed.wrapping_mul(PRIME) ^ (mixed >> 17);
    }
}

/// A page that is new, or was written from `since` on in the log, counts as sound: replaying the log replaces it.
pub fn is_sound(page: &[u8], block: u32, since: u64) -> bool {
    let position = word_at(page, 0).zip(word_at(page, 4)).map(|(high, low)| u64::from(high) << 32 | u64::from(low));
    let Some((first, rest)) = page.as_chunks().0.split_first() else { return true };
    if position >= Some(since) || bytes_at(page, UPPER) == Some([0; 2]) {
        return true;
    }
    let (mut sums, mut first) = (SEEDS, *first);
    first[CHECKSUM..CHECKSUM + 2].fill(0);
    [&first].into_iter().chain(rest).chain([&[0; 4 * LANES]; 2]).for_each(|row| mix(&mut sums, row));
    let sum = sums.into_iter().fold(block, |all, sum| all ^ sum) % 65535 + 1;
    bytes_at(page, CHECKSUM) == Some((sum as u16).to_ne_bytes())
}
