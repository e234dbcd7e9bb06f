//! The ops of a page frame, with its checksum made right, over an image of zeros.
#![no_main]

use std::path::Path;
use std::sync::Arc;

use mvcc_log_format::{
    CommitTs, FrameHeader, LogHeader, Position as LogPosition, Salt, Trailer, Version, checksum,
};
use mvcc_log_history::Position;
use mvcc_log_history::wal_mode::Replay;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((&op_count, ops)) = bytes.split_first() else { return };
    let (start, mut frame) = (LogPosition::start(Salt(1)), Vec::new());
    FrameHeader::plain(CommitTs(1), op_count.into(), ops.len() as u64).encode(&mut frame);
    frame.extend(ops);
    let checksum = checksum(start.checksum, &frame);
    let log = [
        &LogHeader::new(Version::V2, start.salt).encode()[..],
        &frame,
        &Trailer { checksum }.encode(),
    ]
    .concat();
    let base = Position::at_base(CommitTs(0), Some(start.salt));
    let mut end = base;
    end.advance(LogPosition { offset: log.len() as u64, checksum, ..start }, CommitTs(1));
    let mut replay =
        Replay::of(Path::new("fuzz"), Arc::new(log), (Arc::new(vec![0; 2048]), 512, 4), base);
    if replay.go_to(&end).is_ok() {
        (1..=replay.size().1)
            .for_each(|number| assert_eq!(replay.page(number).unwrap().len(), 512));
    }
});
