//! A short note beside an archive or a database: a line of JSON, and a line with its checksum.

use mvcc_log_format::checksum;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// A note's bytes.
pub fn encode(note: &impl Serialize) -> Vec<u8> {
    let json = serde_json::to_string(note).unwrap_or_default();
    format!("{json}\n{:08x}\n", checksum(0, json.as_bytes())).into()
}

/// `None` for bytes that are no sound note.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    let mut lines = str::from_utf8(bytes).ok()?.lines();
    let (json, sum) = lines.next().zip(lines.next())?;
    (u32::from_str_radix(sum, 16) == Ok(checksum(0, json.as_bytes()))).then_some(())?;
    serde_json::from_str(json).ok()
}
