//! What a generation of the log builds on.

use std::sync::Arc;

use mvcc_log_crypto::Cipher;
use mvcc_log_format::{CommitTs, ObjectKind, Value};

use super::page::Kind;
use super::wal::word;
use super::{DatabaseImage, Walk};
use crate::{HistoryError, SchemaEntry};

const META_TABLE: &str = "__turso_internal_mvcc_meta";
const BOUNDARY_KEY: &[u8] = b"persistent_tx_ts_max";

/// The engine keeps one row there. After a VACUUM, the page may be the root of any large table.
const MAX_META_ROWS: u32 = 1000;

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
    /// The statements that define its own types.
    pub types: Arc<[String]>,
    /// Frames with a commit timestamp up to this are in the database file already.
    pub boundary: CommitTs,
    /// What the application has set in the header.
    pub header: HeaderValues,
    /// The cipher of an encrypted database.
    pub cipher: Option<Cipher>,
    /// Whether the WAL is uncut: it still has this checkpoint, or the start of the next. If commits go on all the same,
    /// they may have run beside a passive checkpoint.
    pub is_in_wal: bool,
}

impl DatabaseImage {
    /// Reads the schema, the types and the boundary, and no other pages.
    pub fn base(&self) -> Result<Base, HistoryError> {
        let mut schema = Vec::new();
        self.walk().for_each_record(1, |rowid, record| {
            let entry = SchemaEntry::parse(rowid, record)
                .map_err(|cause| cause.to_string())
                .and_then(with_agreeing_names);
            schema.push(entry.map_err(|cause| self.corrupt_row(1, rowid, cause))?);
            Ok::<_, HistoryError>(())
        })?;
        let boundary = meta_root(&schema).map(|root| self.boundary_at(root)).transpose()?;
        Ok(Base {
            types: self.types(&schema)?,
            schema: schema.into(),
            boundary: boundary.flatten().unwrap_or_default(),
            header: HeaderValues::of(&self.header),
            cipher: self.sealer.as_ref().map(|sealer| sealer.cipher()),
            is_in_wal: self.has_wal_header,
        })
    }

    /// The boundary, if the table with this root page is the one that holds it.
    pub(super) fn boundary_at(&self, root_page: i64) -> Result<Option<CommitTs>, HistoryError> {
        let (mut rows_left, mut boundary) = (MAX_META_ROWS, None);
        // The walk ends with an error, or with `None` once there is no more to look for.
        let walked = self.walk().for_each_record(root_page, |_, record| {
            rows_left -= 1;
            if record.get(0) == Some(Value::Text(BOUNDARY_KEY)) {
                let Some(Value::Integer(value @ 0..)) = record.get(1) else {
                    let cause = "the replay boundary is no timestamp";
                    return Err(Some(self.corrupt(root_page as u32, cause)));
                };
                boundary = Some(CommitTs(value as u64));
            }
            if boundary.is_none() && rows_left > 0 { Ok(()) } else { Err(None) }
        });
        walked.err().flatten().map_or(Ok(boundary), Err)
    }

    /// The database header.
    #[doc(hidden)]
    pub fn header_bytes(&self) -> &[u8] {
        &self.header
    }

    /// Begins a pass over b-trees.
    pub fn walk(&self) -> Walk<'_> {
        Walk::new(self)
    }

    /// `false` for an index, and for a WITHOUT ROWID table. The SQL has to agree, so that a damaged page passes for neither.
    pub(super) fn has_rowids(&self, tree: &SchemaEntry) -> Result<bool, HistoryError> {
        if tree.kind == ObjectKind::Index || !tree.may_lack_rowids() {
            return Ok(tree.kind != ObjectKind::Index);
        }
        let mut page = Vec::new();
        self.read_page(u32::try_from(tree.root_page).unwrap_or(0), &mut page)?;
        Ok(Kind::of(page[0]).is_none_or(|kind| kind.is_table))
    }

    pub(crate) fn require_mvcc(&self) -> Result<(), HistoryError> {
        if self.is_mvcc() {
            return Ok(());
        }
        let (cause, remedy) = match crate::wal_mode::says_wal_mode(&self.header) {
            true => ("the database is in WAL mode, so it has no log", crate::Remedy::ReadBackup),
            false => (
                "the database has a rollback journal, which keeps no commits",
                "run `PRAGMA journal_mode = WAL` in it, once".into(),
            ),
        };
        Err(HistoryError::unsupported(&self.path, cause, remedy))
    }
}

/// The root page of the table that holds the boundary.
pub(crate) fn meta_root(schema: &[SchemaEntry]) -> Option<i64> {
    schema.iter().find(|entry| entry.name == META_TABLE).map(|meta| meta.root_page)
}

/// A table's row has its name three times, so damage to one shows. A name that needs quotes has many spellings in SQL.
fn with_agreeing_names(entry: SchemaEntry) -> Result<SchemaEntry, String> {
    let SchemaEntry { name, sql, .. } = &entry;
    let is_plain =
        !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    let spells_it = |sql: &String| {
        sql.as_bytes().windows(name.len()).any(|word| word.eq_ignore_ascii_case(name.as_bytes()))
    };
    let agrees = name.eq_ignore_ascii_case(&entry.table_name)
        && (!is_plain || sql.as_ref().is_some_and(spells_it));
    if entry.kind == ObjectKind::Table && !agrees {
        return Err(format!("table {name:?} has another name in the rest of its row"));
    }
    Ok(entry)
}
