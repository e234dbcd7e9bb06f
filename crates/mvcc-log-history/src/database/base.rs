//! What a generation of the log builds on.

use std::sync::Arc;

use mvcc_log_crypto::Cipher;
use mvcc_log_format::{CommitTs, ObjectKind, Record, Rowid, Value};
use xxhash_rust::xxh3::Xxh3;

use super::DatabaseImage;
use super::btree::TableCursor;
use super::wal::word;
use crate::{HistoryError, SchemaEntry};

const META_TABLE: &str = "__turso_internal_mvcc_meta";
const BOUNDARY_KEY: &[u8] = b"persistent_tx_ts_max";

/// The fields of the database header that an application sets.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct HeaderValues {
    /// `PRAGMA user_version`.
    pub user_version: i32,
    /// `PRAGMA application_id`.
    pub application_id: i32,
}

impl HeaderValues {
    /// The values in a database header.
    #[doc(hidden)]
    pub fn of(header: &[u8]) -> Self {
        Self { user_version: word(header, 60) as i32, application_id: word(header, 68) as i32 }
    }
}

/// A database's schema and replay boundary as of its last checkpoint.
#[derive(Debug, Clone)]
pub struct Base {
    /// Every row of `sqlite_schema`, reserved ones included.
    pub schema: Arc<[SchemaEntry]>,
    /// Frames with a commit timestamp up to this are in the database file already.
    pub boundary: CommitTs,
    /// What the application has set in the header.
    pub header: HeaderValues,
    /// The cipher of an encrypted database.
    pub cipher: Option<Cipher>,
}

impl Base {
    /// Whether there is nothing for a snapshot to give.
    pub fn is_empty(&self) -> bool {
        self.header == HeaderValues::default() && self.schema.iter().all(SchemaEntry::is_reserved)
    }
}

impl DatabaseImage {
    /// Reads the schema and the boundary, and no other pages.
    pub fn base(&self) -> Result<Base, HistoryError> {
        let mut objects = Vec::new();
        self.for_each_record(1, |rowid, record| {
            let entry = SchemaEntry::parse(rowid, record)
                .map_err(|cause| self.corrupt(1, format!("row {rowid}: {cause}")).in_row(rowid))?;
            objects.push(entry);
            Ok::<_, HistoryError>(())
        })?;
        let mut boundary = CommitTs(0);
        if let Some(meta) = objects.iter().find(|object| object.name == META_TABLE) {
            self.for_each_record(meta.root_page, |_, record| {
                match (record.get(0), record.get(1)) {
                    (Some(Value::Text(BOUNDARY_KEY)), Some(Value::Integer(value @ 0..))) => {
                        boundary = CommitTs(value as u64)
                    }
                    (Some(Value::Text(BOUNDARY_KEY)), _) => {
                        return Err(self.corrupt(
                            meta.root_page as u32,
                            "the replay boundary is no timestamp",
                        ));
                    }
                    _ => {}
                }
                Ok(())
            })?;
        }
        let header = HeaderValues::of(&self.header);
        Ok(Base {
            schema: objects.into(),
            boundary,
            header,
            cipher: self.sealer.as_ref().map(|sealer| sealer.cipher()),
        })
    }

    /// Visits the rows of the table with this root page, in rowid order.
    #[inline]
    pub fn for_each_record<E: From<HistoryError>>(
        &self,
        root_page: i64,
        mut visit: impl FnMut(Rowid, Record<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut cursor = TableCursor::new(self, root_page)?;
        while let Some((rowid, record)) = cursor.next_row()? {
            visit(rowid, record)?;
        }
        Ok(())
    }

    /// A digest of the user's objects and rows, whatever pages they are on. `None` if `go_on` said no.
    pub fn fingerprint(
        &self,
        base: &Base,
        mut go_on: impl FnMut() -> bool,
    ) -> Result<Option<u64>, HistoryError> {
        const ROWS_BETWEEN_ASKING: u32 = 4096;
        let mut objects: Vec<_> =
            base.schema.iter().filter(|object| !object.is_reserved()).collect();
        objects.sort_unstable_by_key(|object| (&object.name, object.kind.as_str()));
        let mut digest = Xxh3::new();
        let mut add = |number: i64, bytes: &[u8]| {
            digest.update(&number.to_le_bytes());
            digest.update(&(bytes.len() as u64).to_le_bytes());
            digest.update(bytes);
        };
        add(base.header.user_version.into(), &base.header.application_id.to_le_bytes());
        let mut rows = 0u32;
        for object in objects {
            add(0, object.name.as_bytes());
            add(0, object.sql.as_deref().unwrap_or_default().as_bytes());
            if object.kind != ObjectKind::Table
                || object.root_page == 0
                || !self.has_rowids(object)?
            {
                continue;
            }
            let mut cursor = TableCursor::new(self, object.root_page)?;
            while let Some((rowid, record)) = cursor.next_row()? {
                add(rowid.0, record.as_bytes());
                rows = rows.wrapping_add(1);
                if rows.is_multiple_of(ROWS_BETWEEN_ASKING) && !go_on() {
                    return Ok(None);
                }
            }
        }
        Ok(Some(digest.digest()))
    }

    /// A WITHOUT ROWID table is an index b-tree.
    fn has_rowids(&self, table: &SchemaEntry) -> Result<bool, HistoryError> {
        let mut page = Vec::new();
        self.read_page(u32::try_from(table.root_page).unwrap_or(0), &mut page)?;
        Ok(!matches!(page[0], 2 | 10))
    }

    pub(crate) fn require_mvcc(&self) -> Result<(), HistoryError> {
        if self.is_mvcc() {
            return Ok(());
        }
        let remedy = "open it with Turso and run `PRAGMA journal_mode = 'mvcc'`";
        Err(HistoryError::unsupported(
            &self.path,
            "the database is not in MVCC mode, so it has no log",
            remedy,
        ))
    }
}
