//! Keys and chunks. That the ciphers are the engine's is shown by the reader's tests on its encrypted logs.

use mvcc_log_crypto::{Cipher, CryptoError, FrameBinding, Key, Sealer};

const CHUNK: usize = 32 * 1024;
const HEX: &str = "000102030405060708090a0b0c0d0e0f";

fn sealer(cipher: Cipher, fill: u8) -> Sealer {
    Sealer::new(cipher, &Key::from_bytes(&vec![fill; cipher.key_len()]).unwrap()).unwrap()
}

fn sealed(cipher: Cipher, length: usize) -> (Vec<u8>, Vec<u8>, FrameBinding) {
    let plain: Vec<u8> = (0..length).map(|index| (index % 251) as u8).collect();
    let frame = FrameBinding { salt: 1, op_count: 2, commit_ts: 3, body_len: length as u64 };
    let mut buffer = [b"head", &plain[..]].concat();
    sealer(cipher, 1).seal_body(&mut buffer, 4, &frame).unwrap();
    assert_eq!(&buffer[..4], b"head");
    (plain, buffer.split_off(4), frame)
}

#[test]
fn every_cipher_opens_what_it_sealed_around_each_chunk_boundary() {
    for &cipher in Cipher::ALL {
        assert!(Cipher::OVERHEADS.contains(&cipher.overhead()));
        assert_eq!(
            (cipher.name().parse(), Cipher::from_id(cipher as u8)),
            (Ok(cipher), Some(cipher))
        );
        for length in [0, 1, CHUNK - 1, CHUNK, CHUNK + 1, 2 * CHUNK, 2 * CHUNK + 5] {
            let (plain, mut stored, frame) = sealed(cipher, length);
            assert_eq!(stored.len(), length + length.div_ceil(CHUNK) * cipher.overhead());
            assert_eq!(sealer(cipher, 1).open_chunks(&mut stored, 0, &frame).unwrap(), plain);
        }
    }
}

#[test]
fn a_chunk_opens_only_with_its_key_and_in_its_place() {
    for &cipher in Cipher::ALL {
        let (_, stored, frame) = sealed(cipher, 2 * CHUNK);
        let opens = |fill, stored: &[u8], first, frame| {
            sealer(cipher, fill).open_chunks(&mut stored.to_vec(), first, &frame).is_ok()
        };
        let (first, second) = stored.split_at(CHUNK + cipher.overhead());
        assert!(opens(1, second, 1, frame));
        assert!(!opens(2, &stored, 0, frame));
        assert!(!opens(1, second, 0, frame));
        assert!(
            !opens(1, first, 0, FrameBinding { body_len: CHUNK as u64, ..frame }),
            "the last chunk was dropped"
        );
        for other in [
            FrameBinding { salt: 9, ..frame },
            FrameBinding { op_count: 9, ..frame },
            FrameBinding { commit_ts: 9, ..frame },
        ] {
            assert!(!opens(1, &stored, 0, other));
        }
        assert_ne!(sealed(cipher, 9).1, sealed(cipher, 9).1, "nonces are fresh");
    }
}

#[test]
fn keys_are_read_as_people_save_them() {
    let utf16 = |bytes: fn(u16) -> [u8; 2]| {
        format!("\u{feff}{HEX}\r\n").encode_utf16().flat_map(bytes).collect::<Vec<u8>>()
    };
    let texts = [
        HEX.to_uppercase(),
        format!("{HEX}\u{a0}{}", " ".repeat(5000)),
        format!("  0x{HEX}\n"),
        format!("\u{feff}0X{HEX}\r\n"),
    ]
    .map(String::into_bytes);
    for text in texts.into_iter().chain([utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)]) {
        assert_eq!(Key::from_hex(&text).unwrap().expose(), (0..16).collect::<Vec<u8>>());
    }
    for text in [
        "",
        "0x",
        &HEX[1..],
        &HEX[2..],
        &HEX.repeat(3),
        &HEX.replace('a', "g"),
        &format!("{HEX}\n{HEX}"),
    ] {
        assert_eq!(Key::from_hex(text).unwrap_err(), CryptoError::MalformedKey);
    }
    // Half a UTF-16 unit, a unit whose low byte is a digit, UTF-16 with no mark, and a byte that is no UTF-8.
    let sound = utf16(u16::to_le_bytes);
    for bytes in [
        [&sound[..], b" "].concat(),
        [&sound[..3], &[1], &sound[4..]].concat(),
        sound[2..].to_vec(),
        [HEX.as_bytes(), &[0xff]].concat(),
    ] {
        assert_eq!(Key::from_hex(bytes).unwrap_err(), CryptoError::MalformedKey);
    }
}

#[test]
fn a_key_is_never_printed() {
    let key = Key::from_hex(HEX).unwrap();
    let error = Sealer::new(Cipher::Aes256Gcm, &key).unwrap_err();
    assert_eq!(error.to_string(), "aes256gcm needs a key of 32 bytes, and this one has 16");
    assert_eq!(
        format!("{key:?} {:?}", Sealer::new(Cipher::Aegis128L, &key).unwrap()),
        "Key(hidden) Sealer(aegis128l)"
    );
}
