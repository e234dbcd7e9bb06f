//! Database pages, and a WAL if the input has its magic. The WAL's checksums are repaired.
#![no_main]

use mvcc_log_cdc::{Source, Start};
use mvcc_log_fuzz::{drain, scratch};

const WAL_MAGIC: [u8; 4] = [0x37, 0x7f, 0x06, 0x82];

fn sum(start: [u32; 2], bytes: &[u8]) -> [u32; 2] {
    bytes.as_chunks::<4>().0.as_chunks::<2>().0.iter().fold(
        start,
        |[low, high], &[first, second]| {
            let low = low.wrapping_add(high).wrapping_add(u32::from_le_bytes(first));
            [low, high.wrapping_add(low).wrapping_add(u32::from_le_bytes(second))]
        },
    )
}

fn repair(wal: &mut [u8]) {
    let Some((header, frames)) = wal.split_first_chunk_mut::<32>() else { return };
    let mut running = sum([0, 0], &header[..24]);
    header[24..].copy_from_slice(running.map(u32::to_be_bytes).as_flattened());
    let page_size = u32::from_be_bytes([header[8], header[9], header[10], header[11]]);
    for frame in frames.chunks_exact_mut(24 + page_size as usize) {
        running = sum(sum(running, &frame[..8]), &frame[24..]);
        frame[16..24].copy_from_slice(running.map(u32::to_be_bytes).as_flattened());
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let wal_at = bytes.windows(4).position(|window| window == WAL_MAGIC).unwrap_or(bytes.len());
    let (db, mut wal) = (scratch().join("app.db"), bytes[wal_at..].to_vec());
    repair(&mut wal);
    std::fs::write(&db, &bytes[..wal_at]).unwrap();
    std::fs::write(db.with_extension("db-wal"), wal).unwrap();
    drain(Source::open(&db), Start::Snapshot);
});
