//! What the fuzz targets share.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use mvcc_log_cdc::{CdcError, ChangeStream, JsonEncoder, Source, Start, Step, StreamOptions};
use mvcc_log_format::{FrameHeader, LogHeader, Position, Trailer, checksum};

/// A folder of this process's own.
pub fn scratch() -> &'static Path {
    static FOLDER: OnceLock<tempfile::TempDir> = OnceLock::new();
    FOLDER.get_or_init(|| tempfile::tempdir().unwrap()).path()
}

/// The files of a stored archive, in order of name, each already in the scratch folder. A process has only one.
pub fn stored_archive(name: &str) -> &'static [(PathBuf, Vec<u8>)] {
    static FILES: OnceLock<Vec<(PathBuf, Vec<u8>)>> = OnceLock::new();
    FILES.get_or_init(|| {
        let fixtures =
            Path::new(env!("CARGO_MANIFEST_DIR")).join("../mvcc-log-archive/tests/fixtures");
        let stored = fs::read_dir(fixtures.join(name)).unwrap().map(Result::unwrap);
        let mut files: Vec<_> = stored
            .map(|entry| (scratch().join(entry.file_name()), fs::read(entry.path()).unwrap()))
            .collect();
        files.sort();
        files.iter().for_each(|(path, bytes)| fs::write(path, bytes).unwrap());
        files
    })
}

/// Gives every frame that fits a right trailer, so that mutations reach what lies behind the checksum.
pub fn repair_frames(log: &mut [u8]) {
    let Ok(Some(header)) = LogHeader::parse(log) else { return };
    let (mut sum, mut rest) = (Position::start(header.salt).checksum, &mut log[LogHeader::LEN..]);
    while let Ok(Some(header)) = FrameHeader::parse(rest)
        && header.frame_len(0) <= rest.len() as u64
    {
        let frame;
        (frame, rest) = rest.split_at_mut(header.frame_len(0) as usize);
        let (covered, trailer) = frame.split_at_mut(frame.len() - Trailer::LEN);
        sum = checksum(sum, covered);
        trailer.copy_from_slice(&Trailer { checksum: sum }.encode());
    }
}

/// Reads a source to its end as JSON. Any error will do; a panic or a hang will not.
pub fn drain(source: Result<Source, CdcError>, start: Start) {
    let read = || {
        let mut stream = ChangeStream::open(&source?, StreamOptions::new().starting(start))?;
        let mut encoder = JsonEncoder::default();
        while let Some(step) = stream.next_step()? {
            if let Step::Transaction(transaction) = step {
                encoder.encode(&transaction, |piece| {
                    assert!(!piece.bytes.contains(&b'\n'), "an event is one line");
                    Ok::<_, CdcError>(())
                })?;
            }
        }
        Ok::<_, CdcError>(())
    };
    let _ = read();
}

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

/// Splits an input where a WAL's magic is, and repairs that WAL's checksums.
pub fn database_and_wal(bytes: &[u8]) -> (&[u8], Vec<u8>) {
    let wal_at = bytes.windows(4).position(|window| window == WAL_MAGIC).unwrap_or(bytes.len());
    let mut wal = bytes[wal_at..].to_vec();
    repair(&mut wal);
    (&bytes[..wal_at], wal)
}
