use std::fmt;
use std::str::FromStr;

use crate::CryptoError;

pub(crate) const TAG_LEN: usize = 16;

/// A cipher of the engine. The discriminant is its id in an encrypted database's header.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the variants are the algorithms' names")]
pub enum Cipher {
    Aes128Gcm = 1,
    Aes256Gcm,
    Aegis256,
    Aegis256X2,
    Aegis256X4,
    Aegis128L,
    Aegis128X2,
    Aegis128X4,
}

impl Cipher {
    /// Every cipher, in order of id.
    pub const ALL: &[Self] = &[
        Self::Aes128Gcm,
        Self::Aes256Gcm,
        Self::Aegis256,
        Self::Aegis256X2,
        Self::Aegis256X4,
        Self::Aegis128L,
        Self::Aegis128X2,
        Self::Aegis128X4,
    ];

    /// The values that [`overhead`](Self::overhead) takes, after 0 for no encryption, in ascending order.
    pub const OVERHEADS: &[usize] = &[0, TAG_LEN + 12, TAG_LEN + 16, TAG_LEN + 32];

    /// The cipher with this id.
    pub fn from_id(id: u8) -> Option<Self> {
        Self::ALL.iter().copied().find(|&cipher| cipher as u8 == id)
    }

    /// The engine's name for it.
    pub const fn name(self) -> &'static str {
        self.facts().0
    }

    /// The length of its keys in bytes.
    pub const fn key_len(self) -> usize {
        self.facts().1
    }

    /// The bytes that it adds to each chunk or page: tag and nonce.
    pub const fn overhead(self) -> usize {
        TAG_LEN + self.facts().2
    }

    /// Name, key length and nonce length.
    const fn facts(self) -> (&'static str, usize, usize) {
        match self {
            Self::Aes128Gcm => ("aes128gcm", 16, 12),
            Self::Aes256Gcm => ("aes256gcm", 32, 12),
            Self::Aegis256 => ("aegis256", 32, 32),
            Self::Aegis256X2 => ("aegis256x2", 32, 32),
            Self::Aegis256X4 => ("aegis256x4", 32, 32),
            Self::Aegis128L => ("aegis128l", 16, 16),
            Self::Aegis128X2 => ("aegis128x2", 16, 16),
            Self::Aegis128X4 => ("aegis128x4", 16, 16),
        }
    }
}

/// Letter case, `-` and `_` do not matter: `AES-256-GCM` is `aes256gcm`.
impl FromStr for Cipher {
    type Err = CryptoError;

    fn from_str(name: &str) -> Result<Self, CryptoError> {
        let name = name.replace(['-', '_'], "");
        let found = Self::ALL.iter().find(|cipher| cipher.name().eq_ignore_ascii_case(&name));
        found.copied().ok_or(CryptoError::UnknownCipher)
    }
}

impl fmt::Display for Cipher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
