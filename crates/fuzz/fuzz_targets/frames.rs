//! A whole log, as it is and with its checksums repaired, through every read path and on to events.
#![no_main]

use mvcc_log_cdc::{Source, Start};
use mvcc_log_reader::{Input, Reader, ReaderOptions};

fn outline(input: Input<'_>, buffered_frame: u64) -> (usize, bool) {
    let mut options = ReaderOptions::new();
    options.limits.buffered_frame = buffered_frame;
    let (mut reader, mut op_count) = (Reader::new(input, options), 0);
    while let Ok(Some(transaction)) = reader.next_transaction() {
        let mut ops = transaction.ops();
        while ops.next_op().expect("the frame was verified").is_some() {
            op_count += 1;
        }
    }
    (op_count, reader.end().is_some())
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    outline(Input::pipe(bytes), u64::MAX);
    let mut log = bytes.to_vec();
    mvcc_log_fuzz::repair_frames(&mut log);
    assert_eq!(outline(Input::slice(&log), u64::MAX), outline(Input::file(log.clone()), 0));
    mvcc_log_fuzz::drain(Ok(Source::pipe(std::io::Cursor::new(log), "log")), Start::Log);
});
