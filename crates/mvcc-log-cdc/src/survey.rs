//! Reads a whole source to check it or to describe it.

use std::collections::BTreeMap;

use mvcc_log_crypto::Cipher;
use mvcc_log_format::{CommitTs, LogHeader, OpBody, TableId};
use mvcc_log_history::archive::{Archived, Point};
use mvcc_log_reader::{Frame, LogEnd};

use crate::ErrorKind;
use crate::snapshot::Scrutiny;
use crate::{
    CdcError, ChangeStream, Notice, Position, Source, SourceKind, Start, Step, StreamOptions,
    Transaction,
};

/// How much a [`Survey`] looks at.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Depth {
    /// Checks every frame and name, and every page of the database.
    Verify,
    /// Checks the frames and names, and counts rows and bytes for each table.
    Describe,
}

/// The row ops on one table.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct TableTotals {
    /// Rows written, by inserts and updates.
    pub upserts: u64,
    /// Rows deleted, by deletes and updates.
    pub deletes: u64,
    /// Bytes of the rows written.
    pub bytes: u64,
}

/// What a source holds. When reading fails, it describes all up to the failure.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Survey {
    /// The header of the last log, unless that is empty.
    pub header: Option<LogHeader>,
    /// The cipher of an encrypted source.
    pub cipher: Option<Cipher>,
    /// The replay boundary under the last log; a log by itself does not tell it.
    pub boundary: Option<CommitTs>,
    /// Frames, not counting those that the database file holds already.
    pub transactions: u64,
    /// How many of the transactions have portable metadata.
    pub portable_transactions: u64,
    /// The lowest and highest commit timestamp.
    pub commit_range: Option<(CommitTs, CommitTs)>,
    /// Ops of all kinds.
    pub ops: u64,
    /// Stored bytes of all frames.
    pub frame_bytes: u64,
    /// Bytes that portability costs in frame headers and extension blocks, and with [`Depth::Describe`] in op
    /// extensions.
    pub metadata_bytes: u64,
    /// Rows of the snapshot, with [`Depth::Verify`].
    pub snapshot_rows: Option<u64>,
    /// Totals by table name, with [`Depth::Describe`]. An unnamed table stands as its id.
    pub tables: BTreeMap<String, TableTotals>,
    /// How the last log ends, if its end was reached.
    pub end: Option<LogEnd>,
    /// The position after the last transaction.
    pub position: Option<Position>,
    /// The stream's notices.
    pub notices: Vec<Notice>,
    /// Why reading stopped early.
    pub failure: Option<CdcError>,
}

impl Survey {
    /// Reads the source from its start. Plain frames that a log by itself cannot name are counted, not refused.
    pub fn take(source: &Source, options: StreamOptions, depth: Depth) -> Self {
        let mut survey = Self::default();
        survey.failure = survey.read(source, options, depth).err();
        survey
    }

    fn read(
        &mut self,
        source: &Source,
        options: StreamOptions,
        depth: Depth,
    ) -> Result<(), CdcError> {
        let mut options =
            StreamOptions { follow: false, until: None, start: Start::Log, ..options };
        if depth == Depth::Verify && source.has_snapshot() {
            if !self.verify_bases(source, &options)? {
                return Ok(());
            }
            if source.kind() == SourceKind::Database && source.archive().is_none() {
                options.start = Start::Snapshot;
            }
        }
        if source.archive().is_none() && mvcc_log_history::wal_mode::is_in_wal_mode(source.path()) {
            options.start = Start::Snapshot;
        }
        (options.only_logged_rows, options.replays_log, options.is_survey) = (true, true, true);
        let mut stream = ChangeStream::open(source, options)?;
        stream.history.options.crosses_breaks = true;
        let result = self.drain(&mut stream, depth);
        self.position = stream.position();
        let cursor = &mut stream.cursor;
        self.boundary = cursor.position.boundary();
        self.cipher = cursor.cipher();
        self.header = cursor.header();
        self.end = cursor.reader.end().filter(|_| result.is_ok());
        result
    }

    fn drain(&mut self, stream: &mut ChangeStream, depth: Depth) -> Result<(), CdcError> {
        while let Some(step) = stream.next_step()? {
            match step {
                Step::Transaction(transaction) => match (transaction.frame(), depth) {
                    (None, _) => self.count_snapshot(transaction)?,
                    (Some(frame), Depth::Describe) => {
                        self.count_frame(frame.frame(), frame.is_portable());
                        self.count_rows(transaction, frame)?;
                    }
                    (Some(frame), Depth::Verify) => {
                        let is_portable = frame.is_portable();
                        self.count_frame(frame.frame(), is_portable);
                        stream.cursor.skim(|alike| self.count_frame(alike, is_portable));
                    }
                },
                Step::Notice(notice) => self.notices.push(notice),
                _ => {}
            }
        }
        Ok(())
    }

    /// `false` if the pages are all that can be checked, as for a database in UTF-16.
    fn verify_bases(&mut self, source: &Source, options: &StreamOptions) -> Result<bool, CdcError> {
        let Some(archive) = source.archive() else { return Ok(true) };
        let index = archive.reread()?;
        if let Some(damage) = index.damage().next() {
            return Err(archive.explain(damage));
        }
        archive.check_objects(0, u64::MAX)?;
        // The images between two bases are made of pages that have just been checked, and would each cost a base.
        let newest = index
            .generations
            .iter()
            .rfind(|generation| index.has_image(generation))
            .map(Archived::sequence);
        let (reading, mut has_rows) = (options.for_history(), true);
        for generation in &index.generations {
            let (sequence, position) = (generation.sequence(), generation.last_position());
            if generation.manifest.base_checksum.is_none() && Some(sequence) != newest {
                continue;
            }
            let stored = match generation.is_paged() {
                true => archive.replay(Point { sequence, position }, true)?.snapshot(&reading),
                false => archive.snapshot(sequence, &reading),
            };
            match stored {
                Err(error) if error.kind() == ErrorKind::Unsupported && generation.is_paged() => {
                    has_rows = false
                }
                stored => stored.and_then(|it| it.image.walk().check_rest(&it.base, |_| false))?,
            }
        }
        Ok(has_rows)
    }

    #[inline(always)]
    fn count_frame(&mut self, frame: &Frame, is_portable: bool) {
        let (header, commit_ts) = (&frame.header, frame.header.commit_ts);
        self.transactions += 1;
        self.portable_transactions += u64::from(is_portable);
        self.ops += u64::from(header.op_count);
        self.frame_bytes += frame.end.offset - frame.offset;
        self.metadata_bytes += header.extension_len + if header.extended { 16 } else { 0 };
        let (low, high) = self.commit_range.unwrap_or((commit_ts, commit_ts));
        self.commit_range = Some((low.min(commit_ts), high.max(commit_ts)));
    }

    fn count_snapshot(&mut self, snapshot: Transaction<'_>) -> Result<(), CdcError> {
        let rows = self.snapshot_rows.insert(0);
        let Some(stored) = snapshot.snapshot else { return Ok(()) };
        stored.for_each_row(snapshot.schema_changes(), Scrutiny::Verifying, &mut |_| {
            *rows += 1;
            Ok(())
        })
    }

    fn count_rows(
        &mut self,
        transaction: Transaction<'_>,
        frame: mvcc_log_reader::Transaction<'_>,
    ) -> Result<(), CdcError> {
        let mut by_id: BTreeMap<TableId, TableTotals> = BTreeMap::new();
        let mut ops = frame.ops();
        while let Some(op) =
            ops.next_op().map_err(CdcError::reading(&transaction.cursor.decoder.path))?
        {
            if !op.extension.is_empty() {
                self.metadata_bytes += (mvcc_log_format::varint::len(op.extension.len() as u64)
                    + op.extension.len()) as u64;
            }
            match op.body {
                OpBody::UpsertRow { record, .. } => {
                    let totals = by_id.entry(op.table).or_default();
                    totals.upserts += 1;
                    totals.bytes += record.as_bytes().len() as u64;
                }
                OpBody::DeleteRow { .. } => by_id.entry(op.table).or_default().deletes += 1,
                _ => {}
            }
        }
        for (id, counted) in by_id {
            let name = match transaction.table(id) {
                _ if id == TableId::SCHEMA => "sqlite_schema".to_owned(),
                Some(table) => table.name().to_owned(),
                None => format!("(id {id})"),
            };
            let totals = self.tables.entry(name).or_default();
            totals.upserts += counted.upserts;
            totals.deletes += counted.deletes;
            totals.bytes += counted.bytes;
        }
        Ok(())
    }
}
