//! The header on a database's first page, and the pages that it sets aside.

use super::wal::word;

// Where its big-endian words are.
pub(crate) const CHANGE_COUNTER: usize = 24;
pub(crate) const PAGE_COUNT: usize = 28;
pub(crate) const FIRST_FREE_TRUNK: usize = 32;
pub(crate) const FREE_PAGE_COUNT: usize = 36;
pub(crate) const SCHEMA_COOKIE: usize = 40;
pub(crate) const SCHEMA_FORMAT: usize = 44;
pub(crate) const AUTO_VACUUM: usize = 52;
pub(crate) const TEXT_ENCODING: usize = 56;
pub(crate) const INCREMENTAL_VACUUM: usize = 64;

/// The page that SQLite leaves unused, since it takes its locks at that offset.
pub(crate) fn lock_page(page_size: usize) -> u32 {
    ((1 << 30) / page_size + 1) as u32
}

/// Whether auto-vacuum keeps a pointer map on this page.
pub(crate) fn is_pointer_map(header: &[u8], usable_len: usize, number: u32) -> bool {
    let span = usable_len as u32 / 5 + 1;
    word(header, AUTO_VACUUM) != 0 && number >= 2 && (number - 2).is_multiple_of(span)
}
