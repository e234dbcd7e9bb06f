use mvcc_log_format::TableId;

/// What the writer needs to know about the engine's tables at commit time.
pub trait SchemaContext {
    /// The table with this id, reserved ones included, or `None` if there is none.
    ///
    /// Deleted rows are the rows from before the transaction. So if the transaction changes the table's columns,
    /// the key layout must be the old one. Tables that the commit itself creates, renames or drops are named from
    /// its `sqlite_schema` ops.
    fn table(&self, id: TableId) -> Option<TableInfo<'_>>;
}

/// A table's name and primary key.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct TableInfo<'a> {
    /// The name as `sqlite_schema` has it.
    pub(crate) name: &'a str,
    /// Where the primary key is.
    pub(crate) key: KeyLayout<'a>,
}

impl<'a> TableInfo<'a> {
    /// A table with this name and key.
    pub const fn new(name: &'a str, key: KeyLayout<'a>) -> Self {
        Self { name, key }
    }
}

/// Where a table's primary key is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum KeyLayout<'a> {
    /// There is none, and the rowid alone identifies a row.
    None,
    /// An INTEGER PRIMARY KEY: the key is the rowid, whatever its slot holds.
    RowidAlias,
    /// These slots of the stored record, in declared key order. Virtual columns have no slot.
    Slots(&'a [usize]),
}
