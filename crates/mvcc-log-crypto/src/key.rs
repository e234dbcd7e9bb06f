use std::fmt;

use zeroize::Zeroizing;

use crate::CryptoError;

/// A key of 16 or 32 bytes. It lives on the heap, so moving it leaves no copies, and is wiped on drop.
#[derive(Clone)]
pub struct Key(Zeroizing<Vec<u8>>);

impl Key {
    /// A copy of these bytes.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, CryptoError> {
        match bytes.len() {
            16 | 32 => Ok(Self(Zeroizing::new(bytes.to_vec()))),
            _ => Err(CryptoError::MalformedKey),
        }
    }

    /// Reads hex digits as people save them. Letter case, `0x`, surrounding white space and a byte-order mark do
    /// not matter, and UTF-16, which Windows PowerShell writes, is read too.
    pub fn from_hex(text: impl AsRef<[u8]>) -> Result<Self, CryptoError> {
        let ascii = to_ascii(text.as_ref())?;
        let digits = match ascii.trim_ascii() {
            [b'0', b'x' | b'X', digits @ ..] | digits => digits,
        };
        let mut buffer = Zeroizing::new([0; 32]);
        let bytes = buffer.get_mut(..digits.len() / 2).ok_or(CryptoError::MalformedKey)?;
        hex::decode_to_slice(digits, bytes).map_err(|_| CryptoError::MalformedKey)?;
        Self::from_bytes(bytes)
    }

    /// The secret itself, for handing to an engine.
    pub fn expose(&self) -> &[u8] {
        &self.0
    }
}

fn to_ascii(text: &[u8]) -> Result<Zeroizing<Vec<u8>>, CryptoError> {
    let (units, low_byte) = match text {
        [0xff, 0xfe, units @ ..] => (units, 0),
        [0xfe, 0xff, units @ ..] => (units, 1),
        [0xef, 0xbb, 0xbf, bytes @ ..] | bytes => return Ok(Zeroizing::new(bytes.to_vec())),
    };
    let (units, odd_byte) = units.as_chunks::<2>();
    if !odd_byte.is_empty() || units.iter().any(|unit| unit[1 - low_byte] != 0) {
        return Err(CryptoError::MalformedKey);
    }
    Ok(Zeroizing::new(units.iter().map(|unit| unit[low_byte]).collect()))
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Key(hidden)")
    }
}
