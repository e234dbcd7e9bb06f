//! Random logs, read with and without verifying ahead.

use std::io;
use std::sync::Mutex;
use std::thread::{self, ThreadId};

use fastrand::Rng;
use mvcc_log_crypto::{Cipher, FrameBinding, Key, Sealer};
use mvcc_log_format::portable::{Field, Stamp};
use mvcc_log_format::{
    CommitTs, DatabaseHeader, FrameHeader, LogHeader, ObjectKind, Op, OpBody, Record, Rowid, Salt,
    SchemaRow, TableId, Trailer, Value, Version, checksum,
};
use mvcc_log_testkit::{KEY_256, case, logs};

use super::*;
use crate::{Input, Reader, ReaderOptions};

const FRAMES: u64 = 400;

fn random_ops(rng: &mut Rng, inner_log: &[u8], out: &mut Vec<u8>) -> u32 {
    let header = [&DatabaseHeader::MAGIC[..], &[0; 84]].concat();
    let count = rng.u32(0..4);
    for _ in 0..count {
        let (table, rowid) = (TableId::new(rng.i32(-4..-1)).unwrap(), Rowid(rng.i64(..)));
        let (kind, mut stored) = (rng.u32(0..200), Vec::new());
        let blob = match kind {
            0 => inner_log.to_vec(),
            1 => vec![7; rng.usize(..12_000)],
            _ => vec![b'M'; rng.usize(..60)],
        };
        let values = std::iter::repeat_n(Value::Null, rng.usize(..3)).chain([Value::Blob(&blob)]);
        match kind {
            2 => {
                let row =
                    SchemaRow::new(ObjectKind::Table, "t", "t", -2, Some("CREATE TABLE t(x)"));
                Op::new(
                    TableId::SCHEMA,
                    OpBody::UpsertRow { rowid, record: row.encode(&mut stored) },
                )
            }
            3..6 if count == 1 => {
                Op::new(TableId::NONE, OpBody::Header(DatabaseHeader::parse(&header).unwrap()))
            }
            6..60 => Op::new(table, OpBody::DeleteRow { rowid }),
            _ => Op::new(
                table,
                OpBody::UpsertRow { rowid, record: Record::encode(values, &mut stored) },
            ),
        }
        .encode(out);
    }
    count
}

/// Plain and portable frames with changing maps, a few of them long, and some with another log in a blob.
fn random_log(seed: u64, cipher: Option<Cipher>) -> Vec<u8> {
    let (mut rng, inner_log) = (Rng::with_seed(seed), case("shop", "plain").log_bytes());
    let sealer =
        cipher.map(|cipher| Sealer::new(cipher, &Key::from_hex(KEY_256).unwrap()).unwrap());
    let (mut log, mut at) =
        (LogHeader::new(Version::V3, Salt(seed)).encode().to_vec(), Position::start(Salt(seed)));
    for commit_ts in (1..=FRAMES).map(CommitTs) {
        let (mut payload, mut fields, mut block) = (Vec::new(), Vec::new(), Vec::new());
        let op_count = random_ops(&mut rng, &inner_log, &mut payload);
        let mut header = FrameHeader::plain(commit_ts, op_count, payload.len() as u64);
        if let Some(name) = rng.choice([None, Some(""), Some("a"), Some("a"), Some("b")]).unwrap() {
            if !name.is_empty() {
                Field::String(name.as_bytes()).encode(&mut fields);
                Field::Object { id: -2, name_ref: 0 }.encode(&mut fields);
                Field::Meta { key_ref: 0, value_ref: 0 }.encode(&mut fields);
            }
            // The stamp holds the frame's end, which depends on the stamp's length.
            for _ in 0..3 {
                let end_offset = at.offset + header.frame_len(cipher.map_or(0, Cipher::overhead));
                block.clear();
                Stamp { end_offset, commit_ts }.encode_block(&fields, &mut block).unwrap();
                header = header.with_extension(block.len() as u64, 1);
            }
        }
        header.encode(&mut log);
        let body_start = log.len();
        log.extend([block, payload].concat());
        if let Some(sealer) = &sealer {
            let binding = FrameBinding {
                salt: seed,
                op_count,
                commit_ts: commit_ts.0,
                body_len: header.body_len(),
            };
            sealer.seal_body(&mut log, body_start, &binding).unwrap();
        }
        at.checksum = checksum(at.checksum, &log[at.offset as usize..]);
        log.extend(Trailer { checksum: at.checksum }.encode());
        at.offset = log.len() as u64;
    }
    log
}

/// Blocks of 1 KiB. Frames over 4 KiB are left to the reader, which streams those over 8.
fn reader(file: impl ReadAt + 'static) -> Reader<'static> {
    let mut options = ReaderOptions::new().with_key(Key::from_hex(KEY_256).unwrap());
    options.limits.buffered_frame = 8192;
    Reader::new(Input::file(file), options)
}

/// All that can be seen of each transaction, error and end, going on after damage; and how many were verified ahead.
fn outline(reader: &mut Reader<'_>) -> (Vec<String>, u64) {
    let (mut lines, mut ahead) = (Vec::new(), 0);
    loop {
        match reader.next_transaction() {
            Ok(Some(one)) => {
                let (mut ops, mut stored) = (one.ops(), Vec::new());
                while let Some(op) = ops.next_op().unwrap() {
                    op.encode(&mut stored);
                }
                let metadata =
                    (one.is_portable(), Vec::from_iter(one.objects()), Vec::from_iter(one.meta()));
                let summary = (one.tables(), one.has_schema_ops(), one.database_header().is_some());
                lines.push(format!("{:?}", (one.frame(), metadata, summary, checksum(0, &stored))));
                ahead += u64::from(reader.is_current_from_ahead());
            }
            Ok(None) => break,
            Err(error) => {
                lines.push(format!("{error:?} {:?}", reader.position()));
                if reader.skip_damage().is_none() {
                    break;
                }
            }
        }
    }
    lines.push(format!("{:?} {:?}", reader.end(), reader.position()));
    (lines, ahead)
}

#[test]
fn most_frames_are_verified_ahead_and_all_are_the_same() {
    for (seed, cipher) in
        (0..12).zip([None, Some(Cipher::Aes256Gcm), Some(Cipher::Aegis256)].into_iter().cycle())
    {
        let log = random_log(seed, cipher);
        let (expected, _) = outline(&mut reader(log.clone()));
        let (found, ahead) = outline(&mut reader(log).verifying_ahead());
        assert_eq!((found.len() as u64, found), (FRAMES + 1, expected), "seed {seed}");
        assert!(ahead > FRAMES * 3 / 4, "seed {seed}: {ahead}");
    }
}

#[test]
fn damage_and_cuts_give_the_same_errors_at_the_same_places() {
    for cipher in [None, Some(Cipher::Aes256Gcm)] {
        let (sound, mut rng, mut errors) = (random_log(20, cipher), Rng::with_seed(21), 0);
        let frames = logs::frames(&sound, cipher.map_or(0, Cipher::overhead));
        for round in 0..40 {
            let mut log = sound.clone();
            (0..8).for_each(|_| log[rng.usize(frames[9].start..sound.len())] ^= 1 << rng.u8(..8));
            // Repaired checksums let the damage reach the checks behind them.
            if round % 2 == 0 {
                logs::repair(&mut log, &frames);
            }
            log.truncate(rng.usize(sound.len() / 2..sound.len() * 3 / 2));
            let (expected, _) = outline(&mut reader(log.clone()));
            errors += expected.iter().filter(|line| line.starts_with("Corrupt")).count();
            assert_eq!(outline(&mut reader(log).verifying_ahead()).0, expected, "round {round}");
        }
        assert!(errors > 40, "{errors}");
    }
}

#[test]
fn frames_of_another_history_are_not_taken_although_each_is_sound() {
    let ours = random_log(30, None);
    let frames = logs::frames(&ours, 0);
    let (whole, _) = outline(&mut reader(ours.clone()));
    // A second log with this one's salt and offsets, but other checksums.
    let mut theirs = ours.clone();
    theirs[frames[0].start + 16] ^= 1;
    logs::repair(&mut theirs, &frames);
    for done in (20..200).step_by(9) {
        let file = UnreliableFile::new(&ours, || Ok(()));
        let mut overtaken = reader(file.clone()).verifying_ahead();
        (0..done).for_each(|_| assert!(overtaken.next_transaction().unwrap().is_some()));
        file.bytes.lock().unwrap().clone_from(&theirs);
        let (rest, _) = outline(&mut overtaken);
        let [lent @ .., error, _] = &rest[..] else { panic!("{rest:?}") };
        assert!(
            error.starts_with("Rewritten") && whole[done..].starts_with(lent),
            "{done}: {error}"
        );
    }
}

/// A file that can change, and that fails in its own way on any thread but the one that made it.
struct UnreliableFile {
    bytes: Mutex<Vec<u8>>,
    owner: ThreadId,
    elsewhere: fn() -> io::Result<()>,
}

impl UnreliableFile {
    fn new(bytes: &[u8], elsewhere: fn() -> io::Result<()>) -> Arc<Self> {
        Arc::new(Self {
            bytes: Mutex::new(bytes.to_vec()),
            owner: thread::current().id(),
            elsewhere,
        })
    }
}

impl ReadAt for UnreliableFile {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        if thread::current().id() != self.owner {
            (self.elsewhere)()?;
        }
        self.bytes.lock().unwrap().read_at(buffer, offset)
    }

    fn size(&self) -> io::Result<u64> {
        self.bytes.lock().unwrap().size()
    }
}

#[test]
fn a_helper_that_fails_dies_or_dawdles_changes_nothing() {
    let log = random_log(40, None);
    let (expected, _) = outline(&mut reader(log.clone()));
    let moods: [fn() -> io::Result<()>; 3] = [
        || Err(io::Error::other("refused")),
        || std::panic::resume_unwind(Box::new("gone")),
        || {
            thread::sleep(std::time::Duration::from_millis(20));
            Ok(())
        },
    ];
    for mood in moods {
        assert_eq!(
            outline(&mut reader(UnreliableFile::new(&log, mood)).verifying_ahead()).0,
            expected
        );
    }
}

#[test]
fn a_log_that_grows_is_verified_ahead_again_and_resuming_reads_it_afresh() {
    let log = random_log(50, None);
    let (frames, (whole, _)) = (logs::frames(&log, 0), outline(&mut reader(log.clone())));
    let file = UnreliableFile::new(&log[..frames[200].start + 9], || Ok(()));
    let mut growing = reader(file.clone()).verifying_ahead();
    assert_eq!(outline(&mut growing).0[..200], whole[..200]);
    let halfway = growing.position().unwrap();
    file.bytes.lock().unwrap().clone_from(&log);
    let (rest, ahead) = outline(&mut growing);
    assert!(rest == whole[200..] && ahead > 100, "{ahead}");

    growing.resume(halfway).unwrap();
    (0..3).for_each(|_| assert!(growing.next_transaction().unwrap().is_some()));
    let before_cut = growing.position().unwrap();
    file.bytes.lock().unwrap().truncate(before_cut.offset as usize);
    growing.resume(before_cut).unwrap();
    assert!(growing.next_transaction().unwrap().is_none());
}
