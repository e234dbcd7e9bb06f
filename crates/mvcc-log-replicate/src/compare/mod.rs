//! What the targets share to compare their tables with the source's.

mod expected;

use std::fmt;

use mvcc_log_cdc::{ObjectKind, Rowid};

pub(crate) use self::expected::{Comparable, Expected};

/// How many rowids of each kind a difference lists.
const LISTED_ROWIDS: usize = 20;

/// One way in which a replica is not what the source was. It displays as one line.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Difference(String);

impl Difference {
    pub(crate) const MISSING: &str = "missing in the replica";
    pub(crate) const EXTRA: &str = "only in the replica";
    pub(crate) const REDEFINED: &str = "defined otherwise in the replica";

    pub(crate) fn object(kind: ObjectKind, name: &str, detail: &str) -> Self {
        Self(format!("{kind} {name:?}: {detail}"))
    }
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// The rows of a table that differ in one way: how many, and the first few.
#[derive(Default)]
struct DifferingRows {
    count: usize,
    listed: Vec<String>,
}

impl DifferingRows {
    fn add(&mut self, rowid: Rowid) {
        self.count += 1;
        if self.listed.len() < LISTED_ROWIDS {
            self.listed.push(rowid.to_string());
        }
    }

    /// `None` if there are none.
    fn describe(&self, how: &str) -> Option<String> {
        let Self { count, listed } = self;
        let more = if *count > listed.len() { ", …" } else { "" };
        (*count > 0).then(|| format!("{count} {how} (rowid {}{more})", listed.join(", ")))
    }
}
