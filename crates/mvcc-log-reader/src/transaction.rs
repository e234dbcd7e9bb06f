use mvcc_log_format::{CommitTs, DatabaseHeader, Op, OpBody, Position, TableId};

use crate::{Frame, Ops, Reader, TableUse};

/// What an op addresses, as far as its own frame tells.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Target<'a> {
    /// A row of the table that the frame's map gives this name.
    Table(&'a str),
    /// A row of `sqlite_schema`.
    Schema,
    /// An index entry. Indexes are never in the map.
    Index,
    /// The database header.
    Header,
    /// A row of a table that the frame does not name: the frame is plain, the table is reserved, or the engine
    /// left it out.
    Unresolved(TableId),
}

/// One verified frame, lent by its [`Reader`].
#[derive(Clone, Copy)]
pub struct Transaction<'a> {
    pub(crate) reader: &'a Reader<'a>,
    pub(crate) frame: &'a Frame,
}

impl<'a> Transaction<'a> {
    /// The frame's header and place.
    #[inline]
    pub fn frame(&self) -> &'a Frame {
        self.frame
    }

    /// The commit timestamp.
    #[inline]
    pub fn commit_ts(&self) -> CommitTs {
        self.frame.header.commit_ts
    }

    /// The position after this transaction.
    #[inline]
    pub fn position(&self) -> Position {
        self.frame.end
    }

    /// Whether the frame has portable metadata, even if that is empty.
    #[inline]
    pub fn is_portable(&self) -> bool {
        self.reader.metadata.is_portable()
    }

    /// The cipher that sealed the frame. A frame with an empty body shows none by itself.
    pub fn cipher(&self) -> Option<crate::Cipher> {
        self.reader.cipher()
    }

    /// The committing connection's metadata, as keys and values.
    #[inline]
    pub fn meta(&self) -> impl ExactSizeIterator<Item = (&'a str, &'a str)> + Clone + use<'a> {
        self.reader.metadata.meta()
    }

    /// The object map, sorted by id.
    pub fn objects(&self) -> impl ExactSizeIterator<Item = (TableId, &'a str)> + Clone + use<'a> {
        self.reader.metadata.objects()
    }

    /// A number that two frames of one reader share only if they have the same [`meta`](Self::meta) and
    /// [`objects`](Self::objects). Work that depends on those alone need not be repeated for the same number.
    #[inline]
    pub fn metadata_revision(&self) -> u64 {
        self.reader.metadata.revision()
    }

    /// The name that this frame's map gives an id.
    #[inline]
    pub fn name(&self, id: TableId) -> Option<&'a str> {
        self.reader.metadata.name(id)
    }

    /// What one of this transaction's ops addresses.
    #[inline]
    pub fn target(&self, op: &Op<'_>) -> Target<'a> {
        match op.body {
            OpBody::Header(_) => Target::Header,
            OpBody::UpsertIndex(_) | OpBody::DeleteIndex(_) => Target::Index,
            _ if op.table == TableId::SCHEMA => Target::Schema,
            _ => self.name(op.table).map_or(Target::Unresolved(op.table), Target::Table),
        }
    }

    /// The tables with row ops, `sqlite_schema` aside, sorted by id.
    #[inline]
    pub fn tables(&self) -> &'a [TableUse] {
        self.reader.tables()
    }

    /// Whether any op writes or deletes a row of `sqlite_schema`.
    #[inline]
    pub fn has_schema_ops(&self) -> bool {
        self.reader.summary.has_schema_ops
    }

    /// The database header that the transaction sets, if it does.
    #[inline]
    pub fn database_header(&self) -> Option<DatabaseHeader<'a>> {
        DatabaseHeader::parse(self.reader.summary.header.as_ref()?).ok()
    }

    /// A new cursor at the first op.
    #[inline]
    pub fn ops(&self) -> Ops<'a> {
        self.reader.ops()
    }
}
