//! A digest of a database's contents. It stands in for the log's checksum where the log is empty.

use mvcc_log_format::ObjectKind;
use xxhash_rust::xxh3::Xxh3;

use super::{Base, DatabaseImage};
use crate::{HistoryError, SchemaEntry};

/// The tables whose rows a digest covers. The user's objects, in order of name, share these 64 bits in turn.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Scope(pub(crate) u64);

impl Scope {
    pub(crate) const ALL: Self = Self(u64::MAX);

    /// The smallest scope with the tables that `is_wanted`.
    pub(crate) fn of(base: &Base, is_wanted: impl Fn(&str) -> bool) -> Self {
        let wanted =
            user_objects(base).filter(|(_, object)| has_rows(object) && is_wanted(&object.name));
        Self(wanted.fold(0, |bits, (bit, _)| bits | bit))
    }

    pub(crate) fn tables(self, base: &Base) -> impl Iterator<Item = &SchemaEntry> {
        user_objects(base)
            .filter(move |(bit, object)| self.0 & bit != 0 && has_rows(object))
            .map(|(_, table)| table)
    }
}

/// The user's objects in order of name, each with its bit in a [`Scope`].
fn user_objects(base: &Base) -> impl Iterator<Item = (u64, &SchemaEntry)> {
    let mut objects: Vec<_> = base.schema.iter().filter(|object| !object.is_reserved()).collect();
    objects.sort_unstable_by_key(|object| (&object.name, object.kind.as_str()));
    objects.into_iter().enumerate().map(|(index, object)| (1 << (index % 64), object))
}

fn has_rows(object: &SchemaEntry) -> bool {
    object.kind == ObjectKind::Table && object.root_page != 0
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Fingerprint {
    pub(crate) digest: u64,
    pub(crate) scope: Scope,
}

impl DatabaseImage {
    /// A digest of the user's objects and rows, whatever pages they are on. `None` if `go_on` said no.
    pub(crate) fn fingerprint(
        &self,
        base: &Base,
        scope: Scope,
        go_on: impl Fn() -> bool,
    ) -> Result<Option<Fingerprint>, HistoryError> {
        let (mut digest, mut walk) = (Xxh3::new(), self.walk());
        let mut add = |number: i64, bytes: &[u8]| {
            digest.update(&number.to_le_bytes());
            digest.update(&(bytes.len() as u64).to_le_bytes());
            digest.update(bytes);
        };
        add(base.header.user_version.into(), &base.header.application_id.to_le_bytes());
        for (bit, object) in user_objects(base) {
            add(0, object.name.as_bytes());
            add(0, object.sql.as_deref().unwrap_or_default().as_bytes());
            if scope.0 & bit == 0 || !has_rows(object) || !self.has_rowids(object)? {
                continue;
            }
            let walked = walk.for_each_record(object.root_page, |rowid, record| {
                add(rowid.0, record.as_bytes());
                if go_on() { Ok(()) } else { Err(None) }
            });
            if let Err(error) = walked {
                return error
                    .map_or(Ok(None), |error: HistoryError| Err(error.in_table(&object.name)));
            }
        }
        Ok(Some(Fingerprint { digest: digest.digest(), scope }))
    }
}
