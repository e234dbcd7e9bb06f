//! One interface over ring's AES-GCM and libaegis.

use aegis::{
    aegis128l::Aegis128L, aegis128x2::Aegis128X2, aegis128x4::Aegis128X4, aegis256::Aegis256,
    aegis256x2::Aegis256X2, aegis256x4::Aegis256X4,
};
use ring::aead::{AES_128_GCM, AES_256_GCM, Aad, Algorithm, LessSafeKey, Nonce, UnboundKey};
use ring::rand::{SecureRandom, SystemRandom};

use crate::cipher::TAG_LEN;
use crate::{Cipher, CryptoError, Key};

type Tag = [u8; TAG_LEN];

/// `None` means that a length is wrong, or for `open` the tag.
pub(crate) trait Aead: Send + Sync {
    fn seal(&self, nonce: &[u8], bound: &[u8], text: &mut [u8]) -> Option<Tag>;
    fn open(&self, nonce: &[u8], bound: &[u8], text: &mut [u8], tag: &Tag) -> Option<()>;
}

pub(crate) fn for_cipher(cipher: Cipher, key: &Key) -> Option<Box<dyn Aead>> {
    macro_rules! aegis {
        ($algorithm:ident) => {{
            struct Keyed(Key);
            impl Keyed {
                fn state(&self, nonce: &[u8]) -> Option<$algorithm<TAG_LEN>> {
                    Some($algorithm::new(self.0.expose().try_into().ok()?, nonce.try_into().ok()?))
                }
            }
            impl Aead for Keyed {
                fn seal(&self, nonce: &[u8], bound: &[u8], text: &mut [u8]) -> Option<Tag> {
                    Some(self.state(nonce)?.encrypt_in_place(text, bound))
                }
                fn open(
                    &self,
                    nonce: &[u8],
                    bound: &[u8],
                    text: &mut [u8],
                    tag: &Tag,
                ) -> Option<()> {
                    self.state(nonce)?.decrypt_in_place(text, tag, bound).ok()
                }
            }
            Box::new(Keyed(key.clone()))
        }};
    }
    if key.expose().len() != cipher.key_len() {
        return None;
    }
    Some(match cipher {
        Cipher::Aes128Gcm => Box::new(AesGcm(expand(&AES_128_GCM, key.expose())?)),
        Cipher::Aes256Gcm => Box::new(AesGcm(expand(&AES_256_GCM, key.expose())?)),
        Cipher::Aegis256 => aegis!(Aegis256),
        Cipher::Aegis256X2 => aegis!(Aegis256X2),
        Cipher::Aegis256X4 => aegis!(Aegis256X4),
        Cipher::Aegis128L => aegis!(Aegis128L),
        Cipher::Aegis128X2 => aegis!(Aegis128X2),
        Cipher::Aegis128X4 => aegis!(Aegis128X4),
    })
}

struct AesGcm(LessSafeKey);

fn expand(algorithm: &'static Algorithm, key: &[u8]) -> Option<LessSafeKey> {
    UnboundKey::new(algorithm, key).ok().map(LessSafeKey::new)
}

impl Aead for AesGcm {
    fn seal(&self, nonce: &[u8], bound: &[u8], text: &mut [u8]) -> Option<Tag> {
        let nonce = Nonce::try_assume_unique_for_key(nonce).ok()?;
        self.0
            .seal_in_place_separate_tag(nonce, Aad::from(bound), text)
            .ok()?
            .as_ref()
            .try_into()
            .ok()
    }

    fn open(&self, nonce: &[u8], bound: &[u8], text: &mut [u8], tag: &Tag) -> Option<()> {
        let nonce = Nonce::try_assume_unique_for_key(nonce).ok()?;
        self.0
            .open_in_place_separate_tag(nonce, Aad::from(bound), (*tag).into(), text, 0..)
            .ok()
            .map(drop)
    }
}

impl Drop for AesGcm {
    /// ring does not wipe its key schedule, so overwrite it with that of an all-zero key.
    fn drop(&mut self) {
        let algorithm = self.0.algorithm();
        if let Some(blank) = expand(algorithm, &[0; 32][..algorithm.key_len()]) {
            self.0 = blank;
            std::hint::black_box(&self.0);
        }
    }
}

pub(crate) fn fill_random(bytes: &mut [u8]) -> Result<(), CryptoError> {
    SystemRandom::new().fill(bytes).map_err(|_| CryptoError::Randomness)
}
