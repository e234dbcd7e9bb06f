//! A whole log, as it is and with its checksums repaired, through every read path and on to events.
#![no_main]

use mvcc_log_cdc::{Source, Start};
use mvcc_log_reader::{Input, Reader, ReaderOptions};

fn reader(input: Input<'_>, buffered_frame: u64) -> Reader<'_> {
    let mut options = ReaderOptions::new();
    options.limits.buffered_frame = buffered_frame;
    Reader::new(input, options)
}

fn outline(mut reader: Reader<'_>) -> (usize, bool) {
    let mut op_count = 0;
    while let Ok(Some(transaction)) = reader.next_transaction() {
        let mut ops = transaction.ops();
        while ops.next_op().expect("the frame was verified").is_some() {
            op_count += 1;
        }
    }
    (op_count, reader.end().is_some())
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    outline(reader(Input::pipe(bytes), u64::MAX));
    let mut log = bytes.to_vec();
    mvcc_log_fuzz::repair_frames(&mut log);
    let expected = outline(reader(Input::slice(&log), u64::MAX));
    assert_eq!(outline(reader(Input::file(log.clone()), 0)), expected);
    assert_eq!(outline(reader(Input::file(log.clone()), 1024).verifying_ahead()), expected);
    mvcc_log_fuzz::drain(Ok(Source::pipe(std::io::Cursor::new(log), "log")), Start::Log);
});
