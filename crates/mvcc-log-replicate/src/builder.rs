//! Transactions in memory, for testing a target without an engine.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io::Cursor;

use mvcc_log_cdc::{Source, parse_statement};
use mvcc_log_format::{
    CommitTs, FrameHeader, LogHeader, ObjectKind, Op, OpBody, Position, Record, Rowid, Salt,
    SchemaRow, TableId, Trailer, Value, Version, checksum,
};
use turso_parser::ast::Stmt;

/// Fixed, so that the same steps always give the same positions.
const SALT: Salt = Salt(0x6d76_6363_2d6c_6f67);

/// A step that no database would take. The builder is left as it was.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields are explained by their variant")]
pub enum BuildError {
    /// The text is not a `CREATE TABLE` statement, for this reason.
    #[error("not a CREATE TABLE statement: {0}")]
    Sql(String),
    /// A table of this name exists already.
    #[error("table {0:?} exists already")]
    TableExists(String),
    /// No table has this name.
    #[error("there is no table {0:?}")]
    NoSuchTable(String),
    /// An insert met a row.
    #[error("table {table:?} has rowid {rowid} already")]
    #[non_exhaustive]
    RowExists { table: String, rowid: Rowid },
    /// An update or a delete met no row.
    #[error("table {table:?} has no rowid {rowid}")]
    #[non_exhaustive]
    NoSuchRow { table: String, rowid: Rowid },
}

/// Writes a log in memory, as a [`Source`] to test a [`Target`](crate::Target) with.
///
/// As in the engine's log, a transaction holds only its net effect on each row. Values are stored as they are given,
/// one for each stored column, with `Null` for an `INTEGER PRIMARY KEY`, which reads as the rowid. A delete tells
/// its rowid and no other key. The source is a log by itself, so it has no snapshot.
///
/// ```
/// use mvcc_log_cdc::Value;
/// use mvcc_log_replicate::{LogBuilder, ReplicateOptions, SqliteTarget, replicate};
///
/// let mut log = LogBuilder::new();
/// log.create_table("CREATE TABLE notes(id INTEGER PRIMARY KEY, body TEXT)")?;
/// log.insert("notes", 1, &[Value::Null, Value::Text(b"draft")])?.commit();
/// log.update("notes", 1, &[Value::Null, Value::Text(b"final")])?.commit();
///
/// let folder = tempfile::tempdir()?;
/// let mut target = SqliteTarget::new(folder.path().join("replica.db"));
/// assert_eq!(replicate(&log.source(), &mut target, &ReplicateOptions::new(), drop)?.transactions, 2);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone)]
pub struct LogBuilder {
    log: Vec<u8>,
    /// The last frame's checksum, which the next one's continues.
    checksum: u32,
    commits: u64,
    /// By name in lower case.
    tables: HashMap<String, TableId>,
    committed_rows: HashSet<(TableId, Rowid)>,
    /// The open transaction: each row's record, or `None` if it is deleted.
    open: BTreeMap<(TableId, Rowid), Option<Vec<u8>>>,
}

impl Default for LogBuilder {
    fn default() -> Self {
        Self {
            log: LogHeader::new(Version::V2, SALT).encode().into(),
            checksum: Position::start(SALT).checksum,
            commits: 0,
            tables: HashMap::new(),
            committed_rows: HashSet::new(),
            open: BTreeMap::new(),
        }
    }
}

impl LogBuilder {
    /// An empty log.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a table, from its `CREATE TABLE` statement.
    pub fn create_table(&mut self, sql: &str) -> Result<&mut Self, BuildError> {
        let Stmt::CreateTable { tbl_name, .. } = parse_statement(sql).map_err(BuildError::Sql)?
        else {
            return Err(BuildError::Sql("it is another kind".into()));
        };
        let name = tbl_name.name.as_str();
        if self.tables.contains_key(&name.to_ascii_lowercase()) {
            return Err(BuildError::TableExists(name.into()));
        }
        // Until a checkpoint, a table's root page is its negative id. The schema table has -1.
        let number = self.tables.len() as i64 + 2;
        let id = TableId::from_root_page(number).expect("memory ends before the ids do");
        let mut record = Vec::new();
        SchemaRow::new(ObjectKind::Table, name, name, id.get().into(), Some(sql))
            .encode(&mut record);
        self.open.insert((TableId::SCHEMA, Rowid(number)), Some(record));
        self.tables.insert(name.to_ascii_lowercase(), id);
        Ok(self)
    }

    /// Adds a row under a rowid that is free.
    pub fn insert(
        &mut self,
        table: &str,
        rowid: i64,
        values: &[Value<'_>],
    ) -> Result<&mut Self, BuildError> {
        self.change(table, Rowid(rowid), false, Some(values))
    }

    /// Replaces all the values of a row.
    pub fn update(
        &mut self,
        table: &str,
        rowid: i64,
        values: &[Value<'_>],
    ) -> Result<&mut Self, BuildError> {
        self.change(table, Rowid(rowid), true, Some(values))
    }

    /// Removes a row.
    pub fn delete(&mut self, table: &str, rowid: i64) -> Result<&mut Self, BuildError> {
        self.change(table, Rowid(rowid), true, None)
    }

    /// Ends the transaction. One that changes nothing leaves no trace.
    pub fn commit(&mut self) -> &mut Self {
        let (mut payload, mut op_count) = (Vec::new(), 0);
        let mut changes = Vec::from_iter(std::mem::take(&mut self.open));
        // A table has to be defined before its rows.
        changes.sort_by_key(|((table, _), _)| *table != TableId::SCHEMA);
        for ((table, rowid), record) in changes {
            // The log has no update: it has a delete, directly followed by an upsert of the same rowid.
            let delete =
                self.committed_rows.remove(&(table, rowid)).then_some(OpBody::DeleteRow { rowid });
            let upsert = record.as_deref().map(|bytes| {
                self.committed_rows.insert((table, rowid));
                let record = Record::parse(bytes).expect("it was encoded here");
                OpBody::UpsertRow { rowid, record }
            });
            for body in delete.into_iter().chain(upsert) {
                Op::new(table, body).encode(&mut payload);
                op_count += 1;
            }
        }
        if op_count > 0 {
            self.commits += 1;
            let start = self.log.len();
            FrameHeader::plain(CommitTs(self.commits), op_count, payload.len() as u64)
                .encode(&mut self.log);
            self.log.extend(payload);
            self.checksum = checksum(self.checksum, &self.log[start..]);
            self.log.extend(Trailer { checksum: self.checksum }.encode());
        }
        self
    }

    /// The transactions that are committed so far. It can be read once, so take another for each run. A later one
    /// continues an earlier one, which shows whether a target goes on from its position.
    pub fn source(&self) -> Source {
        Source::pipe(Cursor::new(self.log.clone()), "the built log")
    }

    fn change(
        &mut self,
        table: &str,
        rowid: Rowid,
        needs_row: bool,
        values: Option<&[Value<'_>]>,
    ) -> Result<&mut Self, BuildError> {
        let id = self.tables.get(&table.to_ascii_lowercase());
        let key = (*id.ok_or_else(|| BuildError::NoSuchTable(table.into()))?, rowid);
        let exists =
            self.open.get(&key).map_or_else(|| self.committed_rows.contains(&key), Option::is_some);
        match (needs_row, exists) {
            (true, false) => return Err(BuildError::NoSuchRow { table: table.into(), rowid }),
            (false, true) => return Err(BuildError::RowExists { table: table.into(), rowid }),
            _ => {}
        }
        let record = values.map(|values| {
            let mut record = Vec::new();
            Record::encode(values.iter().copied(), &mut record);
            record
        });
        self.open.insert(key, record);
        Ok(self)
    }
}
