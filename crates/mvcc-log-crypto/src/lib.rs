//! Keys and the eight ciphers of Turso's encrypted logs and databases.
//!
//! A frame's body is cut into chunks of 32 KiB, each stored as ciphertext, tag and random nonce. A database page is
//! one such chunk. The primitives are ring's and libaegis's.
//!
//! # Invariants
//!
//! - Everything works in place, and nothing here knows what the bytes mean.
//! - A key is wiped when it is dropped. No `Debug` output or error message shows any part of it.
//!
//! # Example
//!
//! ```
//! use mvcc_log_crypto::{Cipher, FrameBinding, Key, Sealer};
//!
//! let key = Key::from_hex("000102030405060708090a0b0c0d0e0f")?;
//! let sealer = Sealer::new(Cipher::Aes128Gcm, &key)?;
//! let frame = FrameBinding { salt: 1, op_count: 1, commit_ts: 2, body_len: 6 };
//!
//! let mut body = b"secret".to_vec();
//! sealer.seal_body(&mut body, 0, &frame)?;
//! assert_eq!(body.len(), 6 + Cipher::Aes128Gcm.overhead());
//!
//! assert_eq!(sealer.open_chunks(&mut body, 0, &frame)?, b"secret");
//! # Ok::<(), mvcc_log_crypto::CryptoError>(())
//! ```

mod aead;
mod cipher;
mod digest;
mod key;
mod sealer;

pub use cipher::Cipher;
pub use digest::PageDigester;
pub use key::Key;
pub use sealer::{FrameBinding, Sealer};

/// Why a key or some ciphertext was refused.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum CryptoError {
    /// The text or bytes are no key of any cipher.
    #[error("a key is 32 or 64 hex digits (16 or 32 bytes)")]
    MalformedKey,
    /// The key is for ciphers of the other size.
    #[error("{cipher} needs a key of {} bytes, and this one has {found}", cipher.key_len())]
    KeyLength {
        /// The cipher that was asked for.
        cipher: Cipher,
        /// The key's length.
        found: usize,
    },
    /// The name is none of [`Cipher::ALL`].
    #[error("unknown cipher; choose one of {}", Cipher::ALL.iter().map(|cipher| cipher.name()).collect::<Vec<_>>().join(", "))]
    UnknownCipher,
    /// The key is wrong, or the ciphertext or what it is bound to was changed.
    #[error("the authentication tag does not match")]
    Authentication,
    /// The buffer does not have the length that its frame or page implies.
    #[error("the encrypted data has an impossible length")]
    Length,
    /// The system gave no random bytes.
    #[error("the system's random number generator failed")]
    Randomness,
}

/// Bytes from the system's secure generator.
pub fn random_bytes<const N: usize>() -> Result<[u8; N], CryptoError> {
    let mut bytes = [0; N];
    aead::fill_random(&mut bytes).map(|()| bytes)
}

/// A number from the system's secure generator, fit for a log's salt.
pub fn random_u64() -> Result<u64, CryptoError> {
    random_bytes().map(u64::from_le_bytes)
}
