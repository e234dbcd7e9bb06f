//! Construction and durability. That the bytes are the engine's is tested in `mvcc-log-archive`, which can read them.

use std::cell::RefCell;
use std::io;
use std::rc::Rc;

use mvcc_log_testkit::logs;
use mvcc_log_writer::format::{
    CommitTs, FrameHeader, LogHeader, ObjectKind, Op, OpBody, Record, Rowid, Salt, SchemaRow,
    TableId, Value, Version, portable, wire,
};
use mvcc_log_writer::{
    Cipher, Commit, FrameEncoder, Key, KeyLayout, LogFile, LogWriter, Position, SchemaContext,
    Sealer, TableInfo, WriteError, WriterOptions,
};
use prost::Message;

const fn id(id: i32) -> TableId {
    TableId::new(id).unwrap()
}

/// `secret-value`, 2, 3.
const ROW: &[u8] = b"\x04\x25\x01\x01secret-value\x02\x03";

fn row() -> Record<'static> {
    Record::parse(ROW).unwrap()
}

struct Schema;

impl SchemaContext for Schema {
    fn table(&self, id: TableId) -> Option<TableInfo<'_>> {
        let (name, key) = match id.get() {
            -2 => ("secret-name", KeyLayout::RowidAlias),
            -3 => ("composite", KeyLayout::Slots(&[2, 1])),
            -4 => ("keyless", KeyLayout::None),
            -5 => ("sqlite_sequence", KeyLayout::None),
            -6 => ("short", KeyLayout::Slots(&[3])),
            _ => return None,
        };
        Some(TableInfo::new(name, key))
    }
}

/// A disk that keeps only what was synced, and fails when told to.
#[derive(Clone, Default)]
struct Disk(Rc<RefCell<DiskState>>);

#[derive(Default)]
struct DiskState {
    bytes: Vec<u8>,
    durable: Vec<u8>,
    /// Whether each coming write, cut or sync fails, from the back.
    failures: Vec<bool>,
}

impl Disk {
    fn holding(bytes: &[u8]) -> Self {
        Self(Rc::new(RefCell::new(DiskState {
            bytes: bytes.to_vec(),
            durable: bytes.to_vec(),
            failures: Vec::new(),
        })))
    }

    fn bytes(&self) -> Vec<u8> {
        self.0.borrow().bytes.clone()
    }

    fn outcome(&self) -> io::Result<()> {
        if self.0.borrow_mut().failures.pop() == Some(true) {
            Err(io::Error::other("injected"))
        } else {
            Ok(())
        }
    }
}

impl LogFile for Disk {
    fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        io::Read::read_exact(&mut &self.0.borrow().bytes[offset as usize..], buffer)
    }

    /// A failing write lands all the same, which is the worst case.
    fn write_all_at(&mut self, bytes: &[u8], offset: u64) -> io::Result<()> {
        let mut state = self.0.borrow_mut();
        let mut cursor = io::Cursor::new(&mut state.bytes);
        cursor.set_position(offset);
        io::Write::write_all(&mut cursor, bytes)?;
        drop(state);
        self.outcome()
    }

    fn size(&self) -> io::Result<u64> {
        Ok(self.0.borrow().bytes.len() as u64)
    }

    fn truncate(&mut self, length: u64) -> io::Result<()> {
        self.outcome().map(|()| self.0.borrow_mut().bytes.resize(length as usize, 0))
    }

    fn sync(&mut self) -> io::Result<()> {
        self.outcome().map(|()| self.0.borrow_mut().durable = self.bytes())
    }
}

fn insert(ts: u64) -> Commit {
    let mut commit = Commit::portable(CommitTs(ts));
    commit.set_meta("secret-key", "secret-meta");
    commit.upsert_row(id(-2), Rowid(ts as i64), row()).unwrap();
    commit
}

fn sealed(cipher: Cipher, fill: u8) -> WriterOptions {
    WriterOptions::new().with_sealer(
        Sealer::new(cipher, &Key::from_bytes(&vec![fill; cipher.key_len()]).unwrap()).unwrap(),
    )
}

/// The timestamps of a log that has to be sound to its last byte.
fn commits_in(log: &[u8]) -> Vec<u64> {
    let (frames, mut repaired) = (logs::frames(log, 0), log.to_vec());
    logs::repair(&mut repaired, &frames);
    assert!(
        repaired == log
            && frames.last().map_or(log.len() <= LogHeader::LEN, |last| last.end == log.len())
    );
    frames
        .into_iter()
        .map(|frame| FrameHeader::parse(&log[frame]).unwrap().unwrap().commit_ts.0)
        .collect()
}

/// A commit's metadata and payload, framed at `offset`.
fn framed(commit: &Commit, offset: u64) -> Result<(wire::PortableTxn, Vec<u8>), WriteError> {
    let mut encoder = FrameEncoder::new(None);
    let frame = encoder.encode(commit, &Schema, Position { offset, ..Position::start(Salt(1)) })?;
    let header = FrameHeader::parse(frame.bytes)?.unwrap();
    let (block, payload) = frame.bytes[header.header_len()..frame.bytes.len() - 8]
        .split_at(header.extension_len as usize);
    let metadata = wire::PortableTxn::decode(portable::find_message(block, 1)?.unwrap()).unwrap();
    assert_eq!(metadata.end_offset, Some(offset + frame.bytes.len() as u64));
    Ok((metadata, payload.to_vec()))
}

#[test]
fn the_end_offset_is_right_on_both_sides_of_every_varint_width() {
    for offset in [1u64 << 7, 1 << 14, 1 << 21, 1 << 35]
        .into_iter()
        .flat_map(|edge| edge.saturating_sub(160)..edge)
    {
        framed(&insert(1), offset).unwrap();
        assert_eq!(
            framed(&Commit::portable(CommitTs(0)), offset).unwrap().0.commit_ts,
            Some(0),
            "an empty commit has a block too"
        );
    }
}

#[test]
fn strings_are_interned_once_and_reserved_tables_stay_out() {
    let mut commit = Commit::portable(CommitTs(1));
    for number in (0..20).rev() {
        commit.set_meta(&format!("k{number:02}"), if number % 2 == 0 { "keyless" } else { "k03" });
    }
    commit.set_meta("k00", "replaced");
    for table in [-4, -5, -4] {
        commit.upsert_row(id(table), Rowid(1), row()).unwrap();
    }
    let (metadata, _) = framed(&commit, 56).unwrap();
    let string =
        |reference: u64| str::from_utf8(&metadata.string_table[reference as usize]).unwrap();
    let meta: Vec<_> = metadata
        .meta
        .iter()
        .map(|field| (string(field.key_ref()), string(field.value_ref())))
        .collect();
    assert_eq!(
        (meta.len(), meta[0], meta[3], meta[18]),
        (20, ("k00", "replaced"), ("k03", "k03"), ("k18", "keyless"))
    );
    assert_eq!(metadata.string_table.len(), 22);
    assert_eq!(
        metadata
            .object_map
            .iter()
            .map(|object| (object.mv_table_id(), string(object.name_ref())))
            .collect::<Vec<_>>(),
        [(-4, "keyless")]
    );
}

#[test]
fn a_delete_carries_its_key_in_declared_order_and_its_rowid() {
    let mut stored = Vec::new();
    let definition =
        SchemaRow::new(ObjectKind::View, "v", "v", 0, Some("CREATE VIEW v AS SELECT 1"))
            .encode(&mut stored);
    let carried = |table, old| {
        let mut commit = Commit::portable(CommitTs(1));
        commit.delete_row(id(table), Rowid(-7), old, &Schema).unwrap();
        let (_, payload) = framed(&commit, 56).unwrap();
        let extension =
            wire::DeleteExtension::decode(Op::parse(&payload).unwrap().0.extension).unwrap();
        (extension.identity_record, extension.pk_record, extension.rowid)
    };
    assert_eq!(carried(-2, row()), (None, Some(vec![2, 1, 0xf9]), Some(-7)));
    assert_eq!(carried(-3, row()), (None, Some(vec![3, 1, 1, 3, 2]), Some(-7)));
    assert_eq!(carried(-4, row()), (None, None, Some(-7)));
    assert_eq!(carried(-5, row()), (None, None, None));
    assert_eq!(carried(-1, definition), (Some(definition.as_bytes().to_vec()), None, Some(-7)));
}

#[test]
fn a_commit_that_cannot_be_named_or_is_incomplete_writes_nothing() {
    let disk = Disk::default();
    let mut log = LogWriter::create(disk.clone(), WriterOptions::new()).unwrap();
    let mut commit = insert(1);
    commit.upsert_row(id(-99), Rowid(1), row()).unwrap();
    assert!(
        matches!(log.commit(&commit, &Schema), Err(WriteError::UnresolvedTable(table)) if table == id(-99))
    );

    let mut bare_delete = Vec::new();
    Op::new(TableId::SCHEMA, OpBody::DeleteRow { rowid: Rowid(2) }).encode(&mut bare_delete);
    type Refusal<'a> = &'a dyn Fn(&mut Commit) -> Result<(), WriteError>;
    let refusals: [Refusal<'_>; 5] = [
        &|commit| commit.delete_row(id(-6), Rowid(1), row(), &Schema),
        &|commit| commit.upsert_row(TableId::SCHEMA, Rowid(1), row()),
        &|commit| commit.upsert_row(TableId::NONE, Rowid(1), row()),
        &|commit| commit.extend_serialized(&bare_delete, 1),
        &|commit| commit.extend_serialized(&bare_delete, 0),
    ];
    for refusal in refusals {
        let mut commit = insert(1);
        assert!(refusal(&mut commit).is_err());
        assert!(matches!(log.commit(&commit, &Schema), Err(WriteError::IncompleteCommit)));
    }
    assert!(disk.bytes().is_empty());
    log.commit(&insert(2), &Schema).unwrap();
    assert_eq!(commits_in(&disk.bytes()), [2]);
}

#[test]
fn no_name_metadata_or_key_shows_in_an_encrypted_log() {
    let written = |options| {
        let mut log = LogWriter::create(Disk::default(), options).unwrap();
        let mut commit = insert(1);
        commit
            .delete_row(
                id(-3),
                Rowid(1),
                Record::encode([Value::Text(b"secret-pk"); 3], &mut Vec::new()),
                &Schema,
            )
            .unwrap();
        log.commit(&commit, &Schema).unwrap();
        log.file().bytes()
    };
    for secret in ["secret-name", "secret-key", "secret-meta", "secret-value", "secret-pk"] {
        assert!(logs::contains(&written(WriterOptions::new()), secret));
        assert!(
            Cipher::ALL.iter().all(|&cipher| !logs::contains(&written(sealed(cipher, 1)), secret))
        );
    }
}

#[test]
fn a_log_is_upgraded_in_place_discarded_from_and_reset() {
    let disk = Disk::default();
    let header = || LogHeader::parse(&disk.bytes()).unwrap().unwrap();
    let mut log = LogWriter::create(disk.clone(), WriterOptions::new()).unwrap();
    log.commit(&Commit::plain(CommitTs(1)), &Schema).unwrap();
    let first = header();
    assert_eq!(first.version, Version::V2);
    log.append(&insert(2), &Schema).unwrap();
    assert!(matches!(log.append(&insert(3), &Schema), Err(WriteError::FramePending)));
    log.discard().unwrap();
    assert!(matches!(log.accept(), Err(WriteError::NoFramePending)));
    log.commit(&Commit::plain(CommitTs(4)), &Schema).unwrap();
    assert_eq!(
        (header(), commits_in(&disk.bytes())),
        (LogHeader::new(Version::V3, first.salt), vec![1, 4])
    );
    assert!(matches!(
        LogWriter::create(disk.clone(), WriterOptions::new()),
        Err(WriteError::NotEmpty)
    ));

    log.reset().unwrap();
    assert!(disk.bytes().is_empty());
    log.commit(&insert(5), &Schema).unwrap();
    assert!(header().salt != first.salt && commits_in(&disk.bytes()) == [5]);
}

#[test]
fn reopening_cuts_a_torn_tail_and_refuses_what_it_would_destroy() {
    let written = |options| {
        let mut log = LogWriter::create(Disk::default(), options).unwrap();
        let ends: Vec<_> = (1..=3).map(|ts| log.commit(&insert(ts), &Schema).unwrap()).collect();
        (log.file().bytes(), ends)
    };
    let (whole, ends) = written(WriterOptions::new());
    for cut in 0..=whole.len() {
        let mut log = LogWriter::open(Disk::holding(&whole[..cut]), WriterOptions::new()).unwrap();
        log.commit(&Commit::portable(CommitTs(9)), &Schema).unwrap();
        let kept = ends.iter().filter(|end| end.offset <= cut as u64).count() as u64;
        assert_eq!(commits_in(&log.file().bytes()), (1..=kept).chain([9]).collect::<Vec<_>>());
    }
    for at in 0..ends[1].offset as usize {
        let mut damaged = whole.clone();
        damaged[at] ^= 0x10;
        assert!(
            matches!(
                LogWriter::open(Disk::holding(&damaged), WriterOptions::new()),
                Err(WriteError::Corrupt { .. })
            ),
            "{at}"
        );
    }
    let (encrypted, encrypted_ends) = written(sealed(Cipher::Aegis256, 1));
    assert_eq!(
        LogWriter::open(Disk::holding(&encrypted), sealed(Cipher::Aegis256, 1)).unwrap().position(),
        encrypted_ends[2]
    );
    for (log, options) in [
        (&encrypted, WriterOptions::new()),
        (&encrypted, sealed(Cipher::Aegis256, 2)),
        (&whole, sealed(Cipher::Aes128Gcm, 1)),
    ] {
        assert!(matches!(
            LogWriter::open(Disk::holding(log), options),
            Err(WriteError::KeyMismatch)
        ));
    }
    assert!(matches!(
        LogWriter::resume(
            Disk::holding(&whole),
            WriterOptions::new(),
            Position { checksum: 0, ..ends[0] }
        ),
        Err(WriteError::PositionMismatch)
    ));
}

#[test]
fn under_any_pattern_of_failures_the_log_holds_exactly_the_acknowledged_commits() {
    for pattern in 0..1u32 << 10 {
        let disk = Disk::default();
        disk.0.borrow_mut().failures = (0..10).map(|bit| pattern >> bit & 1 == 1).collect();
        let mut log = LogWriter::create(disk.clone(), WriterOptions::new()).unwrap();
        let mut acknowledged = Vec::new();
        for ts in 1..=14 {
            if log.commit(&insert(ts), &Schema).is_ok() {
                acknowledged.push(ts);
                assert_eq!(commits_in(&disk.0.borrow().durable), acknowledged, "{pattern:b}");
            }
        }
        assert_eq!(acknowledged.last(), Some(&14), "{pattern:b}: the writer recovers");
    }
}

#[test]
fn a_failed_sync_of_accepted_frames_stops_the_writer_until_a_reset() {
    let disk = Disk::default();
    let mut log = LogWriter::create(disk.clone(), WriterOptions::new()).unwrap();
    log.append(&insert(1), &Schema).and_then(|_| log.accept()).unwrap();
    disk.0.borrow_mut().failures.push(true);
    assert!(matches!(log.sync(), Err(WriteError::Io { .. })));
    assert!(matches!(
        (log.sync(), log.append(&insert(2), &Schema)),
        (Err(WriteError::Poisoned), Err(WriteError::Poisoned))
    ));
    log.reset().unwrap();
    log.commit(&insert(3), &Schema).unwrap();
    assert_eq!(commits_in(&disk.bytes()), [3]);
}

#[test]
fn a_warm_writer_allocates_nothing() {
    for options in [WriterOptions::new(), sealed(Cipher::Aes256Gcm, 1), sealed(Cipher::Aegis256, 1)]
    {
        let mut log = LogWriter::create(tempfile::tempfile().unwrap(), options).unwrap();
        let mut commit = Commit::portable(CommitTs(0));
        let mut write = |ts| {
            commit.restart(CommitTs(ts));
            commit.set_meta("client", "till");
            for table in [-2, -3, -4] {
                commit.delete_row(id(table), Rowid(1), row(), &Schema).unwrap();
                commit.upsert_row(id(table), Rowid(1), row()).unwrap();
            }
            log.append(&commit, &Schema).and_then(|_| log.accept()).unwrap();
        };
        write(u64::MAX);
        assert_eq!(allocation_counter::measure(|| (1..200).for_each(&mut write)).count_total, 0);
    }
}

#[test]
fn a_frame_is_the_same_whatever_its_encoder_wrote_before() {
    /// Id -2 has this name, if any, and -3 is always there.
    struct Renaming(Option<&'static str>);
    impl SchemaContext for Renaming {
        fn table(&self, table: TableId) -> Option<TableInfo<'_>> {
            let name = if table == id(-2) { self.0? } else { "other" };
            Some(TableInfo::new(name, KeyLayout::None))
        }
    }
    let names = [Some("a"), Some("b"), Some("sqlite_a"), None];
    let metas: [&[(&str, &str)]; 4] = [&[], &[("k", "v")], &[("kv", "")], &[("k", "w")]];
    let tables: [&[i32]; 4] = [&[-2], &[-3], &[-2, -3], &[-1, -2]];
    let (mut stored, created) = (Vec::new(), SchemaRow::new(ObjectKind::Table, "v", "v", -2, None));
    let created = created.encode(&mut stored);
    let frame = |encoder: &mut FrameEncoder, case: usize| {
        let mut commit = Commit::portable(CommitTs(7));
        metas[case % 4].iter().for_each(|(key, value)| commit.set_meta(key, value));
        for &table in tables[case / 4 % 4] {
            commit
                .upsert_row(id(table), Rowid(1), if table == -1 { created } else { row() })
                .unwrap();
        }
        let frame = encoder.encode(&commit, &Renaming(names[case / 16]), Position::start(Salt(1)));
        frame.map(|frame| frame.bytes.to_vec()).map_err(|error| error.to_string())
    };
    let mut used = FrameEncoder::new(None);
    for case in (0..64 * 64).flat_map(|pair| [pair / 64, pair % 64]) {
        assert_eq!(frame(&mut used, case), frame(&mut FrameEncoder::new(None), case), "{case}");
    }
}
