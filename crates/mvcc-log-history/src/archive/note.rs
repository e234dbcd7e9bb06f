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
    parse(bytes).ok()
}

/// Like [`decode`], but the error says what is wrong.
pub(super) fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, String> {
    let mut lines = str::from_utf8(bytes).map_err(|error| error.to_string())?.lines();
    let (json, sum) = lines.next().zip(lines.next()).ok_or("it is cut short")?;
    if u32::from_str_radix(sum, 16) != Ok(checksum(0, json.as_bytes())) {
        return Err("its checksum does not match".into());
    }
    serde_json::from_str(json).map_err(|error| error.to_string())
}
