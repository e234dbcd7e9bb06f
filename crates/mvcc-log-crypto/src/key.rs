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

    /// A new key of 32 bytes.
    pub fn random() -> Result<Self, CryptoError> {
        let mut bytes = Zeroizing::new(vec![0; 32]);
        crate::aead::fill_random(&mut bytes).map(|()| Self(bytes))
    }

    /// Reads hex digits as people save them. Letter case, `0x`, surrounding white space and a byte-order mark do
    /// not matter, and UTF-16, which Windows PowerShell writes, is read too.
    pub fn from_hex(text: impl AsRef<[u8]>) -> Result<Self, CryptoError> {
        let (text, mut decoder) = (text.as_ref(), encoding_rs::UTF_8.new_decoder());
        // The decoder never grows this buffer, so the only copy of the text is the one that is wiped.
        let capacity =
            decoder.max_utf8_buffer_length(text.len()).ok_or(CryptoError::MalformedKey)?;
        let mut decoded = Zeroizing::new(String::with_capacity(capacity));
        // Malformed text becomes U+FFFD, which is no hex digit.
        let _ = decoder.decode_to_string(text, &mut decoded, true);
        let digits = match decoded.trim().as_bytes() {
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

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Key(hidden)")
    }
}
