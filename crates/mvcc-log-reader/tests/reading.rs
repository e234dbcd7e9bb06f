//! One table of cases through every way of reading: a slice, a file, a file whose frames are all streamed, a file
//! that is verified ahead, and a pipe.

use std::io::Read;
use std::sync::{Arc, Mutex};

use mvcc_log_reader::format::{
    CommitTs, FormatError, FrameHeader, LogHeader, Op, OpBody, Record, Rowid, Salt, TableId,
    Trailer, Value, Version,
};
use mvcc_log_reader::{
    Cipher, Corruption, Input, Key, LogEnd, Position, ReadAt, ReadError, Reader, ReaderOptions,
    Target,
};
use mvcc_log_testkit::{Case, KEY_128, KEY_256, case, corpus, logs};

/// Each transaction spelled out, and how reading ended.
type Reading = (Vec<String>, Result<LogEnd, ReadError>);

/// A type and its bytes.
type ExtensionRecord<'a> = (u16, &'a [u8]);

/// A pipe that gives a few bytes at a time.
struct Trickle<'a>(&'a [u8]);

impl Read for Trickle<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        let length = buffer.len().min(61);
        self.0.read(&mut buffer[..length])
    }
}

/// A file that changes under its reader.
#[derive(Default)]
struct Changing(Mutex<Vec<u8>>);

impl ReadAt for Changing {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> std::io::Result<usize> {
        self.0.lock().unwrap().read_at(buffer, offset)
    }

    fn size(&self) -> std::io::Result<u64> {
        self.0.lock().unwrap().size()
    }
}

fn options(key: Option<&str>) -> ReaderOptions {
    key.map_or_else(ReaderOptions::new, |key| {
        ReaderOptions::new().with_key(Key::from_hex(key).unwrap())
    })
}

fn streaming(mut options: ReaderOptions) -> ReaderOptions {
    options.limits.buffered_frame = 0;
    options
}

fn drain(reader: &mut Reader<'_>) -> Reading {
    let mut transactions = Vec::new();
    loop {
        let transaction = match reader.next_transaction() {
            Ok(Some(transaction)) => transaction,
            Ok(None) => return (transactions, Ok(reader.end().unwrap())),
            Err(error) => return (transactions, Err(error)),
        };
        let mut text =
            format!("{} {:?}", transaction.commit_ts(), transaction.meta().collect::<Vec<_>>());
        let mut ops = transaction.ops();
        while let Some(op) = ops.next_op().unwrap() {
            let mut bytes = Vec::new();
            op.encode(&mut bytes);
            text += &format!(
                " {:?}:{:x}",
                transaction.target(&op),
                mvcc_log_reader::format::checksum(0, &bytes)
            );
        }
        transactions.push(text);
    }
}

fn read_from(log: &[u8], options: &ReaderOptions, position: Option<Position>) -> Reading {
    let mut tiny_blocks = options.clone();
    tiny_blocks.limits.buffered_frame = 512;
    let readers = [
        Reader::new(Input::slice(log), options.clone()),
        Reader::new(Input::file(log.to_vec()), options.clone()),
        Reader::new(Input::file(log.to_vec()), streaming(options.clone())),
        Reader::new(Input::file(log.to_vec()), tiny_blocks).verifying_ahead(),
        Reader::new(Input::pipe(Trickle(log)), options.clone()),
    ];
    let [first, others @ ..] =
        readers.map(|mut reader| match position.map(|position| reader.resume(position)) {
            Some(Err(error)) => (Vec::new(), Err(error)),
            _ => drain(&mut reader),
        });
    for (index, other) in others.iter().enumerate() {
        assert_eq!(format!("{other:?}"), format!("{first:?}"), "input {}", index + 1);
    }
    first
}

fn read(log: &[u8], key: Option<&str>) -> Reading {
    read_from(log, &options(key), None)
}

fn frames_of(case: &Case) -> Vec<std::ops::Range<usize>> {
    logs::frames(&case.log_bytes(), case.variant.parse().map_or(0, Cipher::overhead))
}

/// A log of plain or extension frames, each an extension block's records and its ops.
fn build(frames: &[(&[ExtensionRecord<'_>], &[Op<'_>])]) -> Vec<u8> {
    let mut log = LogHeader::new(Version::V3, Salt(1)).encode().to_vec();
    for (ts, (records, ops)) in (1..).zip(frames) {
        let framed = records.iter().map(|(kind, bytes)| {
            [&kind.to_le_bytes()[..], &[0, 0], &(bytes.len() as u32).to_le_bytes(), bytes].concat()
        });
        let (block, mut payload) = (framed.collect::<Vec<_>>().concat(), Vec::new());
        ops.iter().for_each(|op| op.encode(&mut payload));
        let header = FrameHeader::plain(CommitTs(ts), ops.len() as u32, payload.len() as u64);
        if records.is_empty() {
            header
        } else {
            header.with_extension(block.len() as u64, records.len() as u32)
        }
        .encode(&mut log);
        log.extend([block, payload, vec![0; Trailer::LEN]].concat());
    }
    let frames = logs::frames(&log, 0);
    logs::repair(&mut log, &frames);
    log
}

fn upsert(record: Record<'_>) -> Op<'_> {
    Op::new(TableId::new(-2).unwrap(), OpBody::UpsertRow { rowid: Rowid(1), record })
}

#[test]
fn every_engine_log_reads_to_a_clean_end_and_every_cipher_gives_the_same_ops() {
    for one in corpus() {
        let (transactions, end) = read(&one.log_bytes(), one.key());
        assert_eq!(
            (transactions.len(), end.unwrap()),
            (frames_of(&one).len(), LogEnd::Clean),
            "{one}"
        );
        if one.key().is_some() {
            // The header op says how many bytes of a page the cipher takes.
            let rows = |transactions: Vec<String>| {
                transactions
                    .iter()
                    .map(|text| text.split(" Header").next().unwrap().to_owned())
                    .collect::<Vec<_>>()
            };
            assert_eq!(
                rows(transactions),
                rows(read(&case(&one.scenario, "portable").log_bytes(), None).0),
                "{one}"
            );
        }
    }
}

#[test]
fn a_log_cut_at_any_byte_gives_a_prefix_and_a_torn_tail() {
    for one in [
        case("mixed", "portable"),
        case("checkpoint", "aegis256"),
        case("checkpoint", "pyturso-0.8.4"),
    ] {
        let (log, frames) = (one.log_bytes(), frames_of(&one));
        let (whole, _) = read(&log, one.key());
        for cut in 0..log.len() {
            let (transactions, end) = read(&log[..cut], one.key());
            assert_eq!(
                transactions,
                whole[..frames.iter().filter(|frame| frame.end <= cut).count()],
                "{one} at {cut}"
            );
            assert_eq!(
                end.unwrap() == LogEnd::Clean,
                cut == 0 || frames.iter().any(|frame| frame.start == cut),
                "{one} at {cut}"
            );
        }
    }
}

#[test]
fn any_flipped_byte_is_corruption_before_a_sound_frame_and_a_torn_tail_in_the_last() {
    for one in
        [case("mixed", "portable"), case("checkpoint", "aes128gcm"), case("checkpoint", "plain")]
    {
        let (log, frames) = (one.log_bytes(), frames_of(&one));
        let (whole, _) = read(&log, one.key());
        for (index, frame) in frames.iter().enumerate() {
            for (at, flip) in frame.clone().flat_map(|at| [(at, 0x01), (at, 0xff)]) {
                let mut damaged = log.clone();
                damaged[at] ^= flip;
                let (transactions, end) = read(&damaged, one.key());
                assert_eq!(transactions, whole[..index], "{one} at {at}");
                match end {
                    Err(ReadError::Corrupt { offset, next_sound_frame, .. }) => {
                        assert_eq!(
                            (offset as usize, next_sound_frame),
                            (frame.start, Some(frame.end as u64)),
                            "{one} at {at}"
                        );
                    }
                    other => assert!(
                        frame.end == log.len() && matches!(other, Ok(LogEnd::Torn { .. })),
                        "{one} at {at}: {other:?}"
                    ),
                }
            }
        }
    }
}

#[test]
fn a_zeroed_stretch_that_takes_a_trailer_with_it_is_still_corruption() {
    let one = case("shop", "plain");
    let frames = frames_of(&one);
    for first in 0..frames.len() - 1 {
        let mut log = one.log_bytes();
        log[frames[first].start..frames[frames.len() - 1].start].fill(0);
        assert!(
            matches!(read(&log, None), (read, Err(ReadError::Corrupt { .. })) if read.len() == first)
        );
    }
}

#[test]
fn damage_under_a_repaired_checksum_never_passes_in_an_encrypted_log() {
    let one = case("checkpoint", "aes256gcm");
    let (log, frames) = (one.log_bytes(), frames_of(&one));
    for at in frames[2].start + FrameHeader::MAX_LEN..frames[2].end - Trailer::LEN {
        let mut damaged = log.clone();
        damaged[at] ^= 4;
        logs::repair(&mut damaged, &frames);
        let (transactions, end) = read(&damaged, one.key());
        assert!(
            transactions.len() == 2
                && matches!(end, Err(ReadError::Corrupt { cause: Corruption::Authentication, .. })),
            "{at}"
        );
    }
}

#[test]
fn an_error_does_not_move_the_reader_but_skipping_does() {
    let log = logs::patched(
        &case("concurrent", "portable").log_bytes(),
        1,
        b"\x6a\x04\x08",
        b"\x6a\x7f\x08",
    );
    let mut reader = Reader::new(Input::slice(&log), ReaderOptions::new());
    assert_eq!(drain(&mut reader).0.len(), 1);
    assert!(
        matches!(drain(&mut reader), (again, Err(ReadError::Corrupt { .. })) if again.is_empty())
    );
    assert!(reader.skip_damage().is_some());
    assert!(matches!(drain(&mut reader), (rest, Ok(LogEnd::Clean)) if rest.len() == 1));
}

#[test]
fn a_missing_key_a_wrong_key_and_a_missing_encryption_are_told_apart() {
    for one in corpus().into_iter().filter(|one| one.key().is_some()) {
        assert!(matches!(read(&one.log_bytes(), None).1, Err(ReadError::KeyMissing)), "{one}");
        let other_size = if one.key() == Some(KEY_128) { KEY_256 } else { KEY_128 };
        for wrong in [&one.key().unwrap().replace("00", "01"), other_size] {
            assert!(
                matches!(read(&one.log_bytes(), Some(wrong)).1, Err(ReadError::WrongKey)),
                "{one}"
            );
        }
    }
    let (plain, mut named) = (case("shop", "portable").log_bytes(), options(Some(KEY_256)));
    assert_eq!(read_from(&plain, &named, None).1.unwrap(), LogEnd::Clean);
    named.cipher = Some(Cipher::Aegis256);
    assert!(matches!(read_from(&plain, &named, None).1, Err(ReadError::NotEncrypted)));
    assert!(matches!(
        read_from(&case("checkpoint", "aegis256x2").log_bytes(), &named, None).1,
        Err(ReadError::WrongKey)
    ));
}

#[test]
fn resuming_checks_the_position() {
    let one = case("checkpoint", "aegis128l");
    let (log, options) = (one.log_bytes(), options(one.key()));
    let (whole, _) = read(&log, one.key());
    let mut reader = Reader::new(Input::slice(&log), options.clone());
    for done in 1..=whole.len() {
        let position = reader.next_transaction().unwrap().unwrap().position();
        let resumed = |position| read_from(&log, &options, Some(position));
        assert_eq!(resumed(position).0, whole[done..]);
        assert!(matches!(
            resumed(Position { salt: Salt(1), ..position }).1,
            Err(ReadError::OtherGeneration)
        ));
        for wrong in [
            Position { checksum: 1, ..position },
            Position { offset: 60, ..position },
            Position { offset: u64::MAX, ..position },
        ] {
            assert!(matches!(resumed(wrong).1, Err(ReadError::Rewritten { .. })), "{wrong:?}");
        }
    }
}

#[test]
fn a_growing_log_is_read_on_and_a_rewritten_or_cut_one_is_noticed() {
    let one = case("shop", "portable");
    let (log, frames, file) = (one.log_bytes(), frames_of(&one), Arc::new(Changing::default()));
    let set = |bytes: &[u8]| *file.0.lock().unwrap() = bytes.to_vec();
    let mut reader = Reader::new(Input::file(file.clone()), ReaderOptions::new());
    let mut seen = Vec::new();
    for length in (0..log.len()).step_by(97).chain([log.len()]) {
        set(&log[..length]);
        seen.extend(drain(&mut reader).0);
    }
    assert_eq!(seen, read(&log, None).0);
    set(&logs::patched(&log, frames.len() - 1, b"till-2", b"till-3"));
    assert!(matches!(drain(&mut reader).1, Err(ReadError::Rewritten { .. })));
    set(&log[..frames[3].end]);
    assert!(matches!(drain(&mut reader).1, Err(ReadError::Rewritten { .. })));
    set(&[]);
    assert!(matches!(drain(&mut reader).1, Err(ReadError::OtherGeneration)));
}

#[test]
fn a_streamed_frame_that_changes_after_it_was_verified_is_not_lent() {
    let file = Arc::new(Changing(Mutex::new(case("shop", "portable").log_bytes())));
    let mut reader = Reader::new(Input::file(file.clone()), streaming(ReaderOptions::new()));
    let transaction = reader.next_transaction().unwrap().unwrap();
    file.0.lock().unwrap()[200] ^= 1;
    assert!(matches!(transaction.ops().next_op(), Err(ReadError::Rewritten { .. })));
}

#[test]
fn ops_larger_than_a_window_are_streamed_whole() {
    let (mut small, mut large) = (Vec::new(), Vec::new());
    let (small, large) = (
        Record::encode([Value::Integer(5)], &mut small),
        Record::encode([Value::Blob(&[7; 700_000])], &mut large),
    );
    let ops: Vec<_> =
        (0..30_000).map(|index| upsert(if index % 10_000 == 1 { large } else { small })).collect();
    let log = build(&[(&[(9, &[0; 300_000])], &ops)]);
    assert_eq!(read(&log, None).0[0].matches("Unresolved").count(), ops.len());

    let mut limited = streaming(ReaderOptions::new());
    (limited.limits.op, limited.limits.pipe_frame) = (600_000, 1 << 20);
    for input in [Input::file(log.clone()), Input::pipe(&log[..])] {
        assert!(matches!(
            drain(&mut Reader::new(input, limited.clone())).1,
            Err(ReadError::TooLarge { .. })
        ));
    }
    limited.limits.metadata = 1000;
    assert!(matches!(
        drain(&mut Reader::new(Input::slice(&log), limited)).1,
        Err(ReadError::TooLarge { limit: 1000, .. })
    ));
}

#[test]
fn unknown_fields_and_records_are_skipped_and_no_map_outlives_its_frame() {
    let message = b"\x12\x62\x01t\x38\x05\x6a\x06\x08\x03\x10\x00\x18\x01\x7d\0\0\0\0";
    let op = upsert(Record::parse(&[2, 9]).unwrap());
    let log = build(&[
        (&[(7, b"future"), (1, message)], &[op]),
        (&[], &[op]),
        (&[(1, b"\0")], &[op]),
        (&[], &[]),
    ]);
    let mut reader = Reader::new(Input::slice(&log), ReaderOptions::new());
    for (target, is_portable) in [
        (Target::Table("t"), true),
        (Target::Unresolved(op.table), false),
        (Target::Unresolved(op.table), true),
    ] {
        let transaction = reader.next_transaction().unwrap().unwrap();
        assert_eq!((transaction.target(&op), transaction.is_portable()), (target, is_portable));
    }
    assert!(reader.next_transaction().unwrap().unwrap().ops().next_op().unwrap().is_none());
}

#[test]
fn each_frame_has_its_own_map_among_more_than_the_reader_keeps() {
    // The frames take turns among 3 maps, then 9, then 26, so that kept ones are both found and pushed out.
    let letter = |frame: usize| b'a' + (frame * frame / 3 % [3, 9, 26][frame / 500 % 3]) as u8;
    let messages = Vec::from_iter((0..3000).map(|frame| {
        [b"\x09\x62\x01", &[letter(frame)][..], b"\x6a\x04\x08\x03\x10\x00"].concat()
    }));
    let records = Vec::from_iter(messages.iter().map(|message| [(1, &message[..])]));
    let ops = [upsert(Record::parse(&[2, 9]).unwrap())];
    let log = build(&Vec::from_iter(records.iter().map(|records| (&records[..], &ops[..]))));
    let (transactions, end) = read(&log, None);
    assert!(end.is_ok() && transactions.len() == messages.len(), "{end:?}");
    for (frame, text) in transactions.iter().enumerate() {
        let name = format!("Table(\"{}\")", letter(frame) as char);
        assert!(text.contains(&name), "frame {frame} lacks {name}: {text}");
    }
}

#[test]
fn bad_metadata_under_a_good_checksum_is_named() {
    let cases: [(&[u8], FormatError); 6] = [
        (b"\x06\x6a\x04\x08\x03\x10\x00", FormatError::StringReference),
        (b"\x09\x62\x01\xff\x72\x04\x08\x00\x10\x00", FormatError::StringReference),
        (b"\x09\x62\x01t\x6a\x04\x08\x04\x10\x00", FormatError::ObjectMap),
        (
            b"\x12\x62\x01t\x62\x01u\x6a\x04\x08\x03\x10\x00\x6a\x04\x08\x03\x10\x01",
            FormatError::ObjectMap,
        ),
        (b"\x04\x08\x01\x10\x01", FormatError::MetadataMismatch),
        (b"\x02\x62\x7f", FormatError::Protobuf),
    ];
    for (message, expected) in cases {
        let (_, end) = read(&build(&[(&[(1, message)], &[])]), None);
        assert!(
            matches!(end, Err(ReadError::Corrupt { cause, .. }) if cause == Corruption::Format(expected)),
            "{expected}: {end:?}"
        );
    }
}

#[test]
fn a_torn_frame_with_a_log_in_a_blob_is_still_only_torn() {
    let (inner, mut stored) = (case("shop", "plain").log_bytes(), Vec::new());
    let log = build(&[(&[], &[upsert(Record::encode([Value::Blob(&inner)], &mut stored))])]);
    assert!(matches!(read(&log[..log.len() - 20], None).1, Ok(LogEnd::Torn { offset: 56, .. })));
}

#[test]
fn the_search_for_a_sound_frame_reads_a_bounded_multiple_of_the_log() {
    struct Counting(Vec<u8>, Mutex<usize>);
    impl ReadAt for Counting {
        fn read_at(&self, buffer: &mut [u8], offset: u64) -> std::io::Result<usize> {
            self.0.read_at(buffer, offset).inspect(|count| *self.1.lock().unwrap() += count)
        }
        fn size(&self) -> std::io::Result<u64> {
            self.0.size()
        }
    }
    // Every candidate's length leads to the one trailer at the end, so checking them all would be quadratic.
    let mut log = LogHeader::new(Version::V2, Salt(1)).encode().to_vec();
    for after in (0..20_000).rev() {
        FrameHeader::plain(CommitTs(1), 1, after * 32 + 8).encode(&mut log);
        log.extend(Trailer { checksum: 0 }.encode());
    }
    log.extend([Trailer { checksum: 0 }.encode(), [0; 8]].concat());
    let file = Arc::new(Counting(log, Mutex::new(0)));
    assert!(drain(&mut Reader::new(Input::file(file.clone()), ReaderOptions::new())).0.is_empty());
    assert!(*file.1.lock().unwrap() < 30 * file.0.len());
}

#[test]
fn a_warm_reader_allocates_nothing() {
    for one in [case("chunks", "portable"), case("chunks", "aes256gcm")] {
        let log = one.log_bytes();
        let mut reader = Reader::new(Input::slice(&log), options(one.key()));
        let count = drain(&mut reader).0.len();
        let start = Position::start(reader.position().unwrap().salt);
        reader.resume(start).unwrap();
        let allocations = allocation_counter::measure(|| {
            for _ in 0..count {
                let transaction = reader.next_transaction().unwrap().unwrap();
                let mut ops = transaction.ops();
                while ops.next_op().unwrap().is_some() {}
            }
        });
        assert_eq!(allocations.count_total, 0, "{one}");
    }
}
