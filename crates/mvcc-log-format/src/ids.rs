use std::fmt;

use crate::LogHeader;

/// The id under which ops address a table or an index: `-|root page|` in the schema as of that frame.
///
/// A checkpoint assigns real root pages without logging it, so an id means nothing outside its generation of the log.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TableId(pub(crate) i32);

impl TableId {
    /// `sqlite_schema`.
    pub const SCHEMA: Self = Self(-1);
    /// The id of a database header op, which addresses no table.
    pub const NONE: Self = Self(0);

    /// The id with this value, which must be negative.
    pub const fn new(id: i32) -> Option<Self> {
        if id < 0 { Some(Self(id)) } else { None }
    }

    /// The id of the b-tree with this `sqlite_schema.rootpage`. Views and triggers have none.
    pub fn from_root_page(root_page: i64) -> Option<Self> {
        Self::new(i32::try_from(-root_page.checked_abs()?).ok()?)
    }

    /// The value as the log stores it.
    pub const fn get(self) -> i32 {
        self.0
    }
}

/// A row's key in its table's b-tree. Primary keys may hold NULL, so only this identifies a row.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Rowid(pub i64);

/// The engine's commit counter. It has gaps, and concurrent writers put it out of file order.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CommitTs(pub u64);

/// The random number that tells one generation of a log from the next.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Salt(pub u64);

/// A frame boundary in one generation of a log. The checksum is chained, so it stands for all frames before.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Position {
    /// The generation.
    pub salt: Salt,
    /// Where the next frame starts.
    pub offset: u64,
    /// The checksum that the next frame continues.
    pub checksum: u32,
}

impl Position {
    /// The position before a generation's first frame.
    pub fn start(salt: Salt) -> Self {
        let checksum = crate::checksum(0, &salt.0.to_le_bytes());
        Self { salt, offset: LogHeader::LEN as u64, checksum }
    }
}

macro_rules! display_as_number {
    ($($id:ty),*) => {$(
        impl fmt::Display for $id {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    )*};
}
display_as_number!(TableId, Rowid, CommitTs);

impl fmt::Display for Salt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}
