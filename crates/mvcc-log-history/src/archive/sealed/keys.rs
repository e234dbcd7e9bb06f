//! The random key that seals an archive's objects, as each of the user's keys wraps it.

use mvcc_log_crypto::{CryptoError, Key, Sealer, random_bytes};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use super::{CIPHER, NONCE_LEN, SEALED_FORMAT};

/// Without this note nothing can be read, so it is stored twice. The names start with a digit, so that every listing of
/// the segments shows them.
pub(super) const NAMES: [&str; 2] = ["000000000000.keys", "000000000000.keys-copy"];
const PURPOSE: &[u8] = b"mvcc-log archive key";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Keys {
    pub(super) format: u32,
    /// In hex, once for each of the user's keys.
    wrapped: Vec<String>,
}

impl Keys {
    pub(super) fn wrapping(inner: &Key, outer: &[Key]) -> Result<Self, CryptoError> {
        let wrap = |outer: &Key| {
            let mut text =
                Zeroizing::new(Vec::with_capacity(inner.expose().len() + CIPHER.overhead()));
            text.extend_from_slice(inner.expose());
            Sealer::new(CIPHER, outer)?.seal(&mut text, &random_bytes::<NONCE_LEN>()?, PURPOSE)?;
            Ok(hex::encode(&*text))
        };
        Ok(Self {
            format: SEALED_FORMAT,
            wrapped: outer.iter().map(wrap).collect::<Result<_, _>>()?,
        })
    }

    /// `None` if `outer` is none of the user's keys.
    pub(super) fn unwrap(&self, outer: &Key) -> Option<Key> {
        let sealer = Sealer::new(CIPHER, outer).ok()?;
        self.wrapped.iter().find_map(|wrapped| {
            let mut text = Zeroizing::new(hex::decode(wrapped).ok()?);
            let len = sealer.open(&mut text, PURPOSE).ok()?;
            Key::from_bytes(&text[..len]).ok()
        })
    }
}
