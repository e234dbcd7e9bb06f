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
