//! The object that keeps releases which know only format 2 from harming an archive of format 3.
//!
//! They take a newer segment for damage, and after damage at an archive's end they append a base, and then prune all
//! before it. So the archive ends in a segment of format 2 that opens a generation whose schema is no schema. Their
//! backup has to read that before it writes, and stops. Their readers stop at the newer segment before it.

use std::io;

use mvcc_log_store::Store;

use super::{Begin, Index, Label, LogStart, Numbers, Record, SegmentBuilder, Time};

/// The guard's numbers, which no real segment reaches.
pub(super) const GUARD: Numbers = Numbers { first: 999_999_999_999, last: 999_999_999_999 };
const TEXT: &str =
    "This archive has format 3. Upgrade mvcc-log to read or continue it. Keep this object.";

/// Whether an object of this name is the guard.
pub fn is_guard(name: &str) -> bool {
    name == GUARD.name()
}

/// Stores the guard of the archive with this id, unless there is one.
pub fn place_guard(store: &dyn Store, archive: u64) -> io::Result<()> {
    if store.has(&GUARD.name())? {
        return Ok(());
    }
    let mut builder = SegmentBuilder::default();
    let begin = Begin {
        sequence: GUARD.first,
        time: Time(u64::MAX),
        boundary: 0,
        is_linked: false,
        is_redefined: false,
        log: LogStart::Empty(None),
        opens_base: Some(GUARD.first),
        schema: Some(builder.add(TEXT.as_bytes(), false)?),
        lineage: None,
        fork: None,
        is_unwatched: false,
        is_fresh: false,
        repeats: None,
        is_paged: false,
    };
    builder.records.push(Record::Begin(begin));
    let label = Label { archive, numbers: GUARD, writer: 0, follows: 0, head: None };
    match store.create(&GUARD.name(), &builder.finish_as(2, label)?) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        created => created,
    }
}

impl Index {
    /// Whether the listing had the guard.
    pub fn has_guard(&self) -> bool {
        self.objects.iter().rev().any(|object| is_guard(&object.name))
    }
}
