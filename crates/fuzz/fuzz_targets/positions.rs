//! Positions, and resuming from them; keys too, the other text that people paste.
#![no_main]

use mvcc_log_cdc::{Key, Position, Source, Start};

const SHOP: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../mvcc-log-cdc/examples/shop.db");

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = Key::from_hex(bytes);
    if let Ok(Ok(position)) = str::from_utf8(bytes).map(str::parse::<Position>) {
        assert_eq!(position.to_string().parse(), Ok(position));
        mvcc_log_fuzz::drain(Source::open(SHOP), Start::After(position));
    }
});
