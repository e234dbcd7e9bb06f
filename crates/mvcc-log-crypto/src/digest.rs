use std::fmt;

use ring::hmac;
use zeroize::Zeroizing;

use crate::{Cipher, CryptoError, Key, Sealer};

/// Keeps the digests' key apart from any other use of the database's.
const PURPOSE: &[u8] = b"mvcc-log page digest";

/// Tells whether two encrypted pages have the same contents. Their bytes do not: the engine seals a page with a new
/// nonce each time that it writes it, even from the WAL to the database file.
///
/// A digest is an HMAC, so it can be stored: without the key, it confirms no guess at the contents.
pub struct PageDigester {
    sealer: Sealer,
    key: hmac::Key,
}

impl PageDigester {
    /// Fails if the key has the wrong length for the cipher.
    pub fn new(cipher: Cipher, key: &Key) -> Result<Self, CryptoError> {
        let derived = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key.expose()), PURPOSE);
        let sealer = Sealer::new(cipher, key)?;
        Ok(Self { sealer, key: hmac::Key::new(hmac::HMAC_SHA256, derived.as_ref()) })
    }

    /// The digest of the page with this number. A page that cannot be decrypted is digested as it is stored.
    pub fn digest(&self, page: &[u8], number: u32) -> u64 {
        let mut opened = Zeroizing::new(page.to_vec());
        let contents = match self.sealer.open_page(&mut opened, number) {
            Ok(()) => &opened[..page.len() - self.sealer.cipher().overhead()],
            Err(_) => page,
        };
        let mut mac = hmac::Context::with_key(&self.key);
        mac.update(&number.to_le_bytes());
        mac.update(contents);
        u64::from_le_bytes(mac.sign().as_ref().as_chunks().0[0])
    }
}

impl fmt::Debug for PageDigester {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PageDigester({})", self.sealer.cipher())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::aead;

    fn sealed(cipher: Cipher, key: &Key, fill: u8) -> Vec<u8> {
        let (mut text, mut nonce) = (vec![fill; 400], vec![0; cipher.overhead() - 16]);
        aead::fill_random(&mut nonce).unwrap();
        let tag = aead::for_cipher(cipher, key).unwrap().seal(&nonce, &[], &mut text).unwrap();
        [&text[..], &tag, &nonce].concat()
    }

    #[test]
    fn a_digest_depends_on_contents_number_and_key_but_not_on_the_nonce() {
        for &cipher in Cipher::ALL.iter() {
            let digest = |key: u8, fill, number| {
                let key = Key::from_bytes(&vec![key; cipher.key_len()]).unwrap();
                PageDigester::new(cipher, &key).unwrap().digest(&sealed(cipher, &key, fill), number)
            };
            assert_eq!(digest(1, 1, 2), digest(1, 1, 2));
            assert!(
                ![digest(2, 1, 2), digest(1, 2, 2), digest(1, 1, 3)].contains(&digest(1, 1, 2))
            );
        }
    }
}
