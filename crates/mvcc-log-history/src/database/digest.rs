//! A digest of a database's contents. It stands in for the log's checksum where the log is empty.

use mvcc_log_format::{ObjectKind, Rowid};
use xxhash_rust::xxh3::Xxh3;

use super::{Base, DatabaseImage, StatusDigest, Walk};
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
    objects.sort_unstable_by_key(|object| order(object));
    objects.into_iter().enumerate().map(|(index, object)| (1 << (index % 64), object))
}

fn order(object: &SchemaEntry) -> (&str, &str) {
    (&object.name, object.kind.as_str())
}

fn has_rows(object: &SchemaEntry) -> bool {
    object.kind == ObjectKind::Table && object.root_page != 0
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Fingerprint {
    pub(crate) digest: u64,
    pub(crate) scope: Scope,
    /// What the file system said of a large file with these contents. While it says the same, they need not be read.
    pub(crate) stamp: Option<StatusDigest>,
}

impl Fingerprint {
    pub(crate) fn is_of_same_contents(&self, other: &Self) -> bool {
        (self.digest, self.scope) == (other.digest, other.scope)
    }
}

impl DatabaseImage {
    /// A digest of the user's objects and rows, whatever pages they are on.
    pub(crate) fn fingerprint(
        &self,
        base: &Base,
        scope: Scope,
    ) -> Result<Fingerprint, HistoryError> {
        Digester::new(self, base, scope).finish()
    }

    /// The fingerprint of the live files, with their stamp. If `known` has that stamp, they are not read.
    /// `None` if `go_on` said no.
    pub(crate) fn live_fingerprint(
        &self,
        base: &Base,
        known: Option<Fingerprint>,
        go_on: impl Fn() -> bool,
    ) -> Result<Option<Fingerprint>, HistoryError> {
        let path = self.is_one_large_file().then_some(&self.path);
        let if_current = |stamp: Option<StatusDigest>| stamp?.if_still_of(path?);
        if if_current(known.and_then(|known| known.stamp)).is_some() {
            return Ok(known);
        }
        let stamp = path.and_then(|path| StatusDigest::at_rest(path));
        let mut digester = Digester::new(self, base, known.map_or(Scope::ALL, |known| known.scope));
        if !digester.read(digester.objects.len(), go_on)? {
            return Ok(None);
        }
        Ok(Some(Fingerprint { stamp: if_current(stamp), ..digester.finish()? }))
    }
}

/// A digest in the making. Whoever reads tables anyway can feed it their rows, and it reads the others itself.
pub struct Digester<'a> {
    image: &'a DatabaseImage,
    walk: Walk<'a>,
    scope: Scope,
    /// The objects that are still to come.
    objects: std::vec::IntoIter<(u64, &'a SchemaEntry)>,
    digest: Xxh3,
}

impl<'a> Digester<'a> {
    pub(crate) fn new(image: &'a DatabaseImage, base: &'a Base, scope: Scope) -> Self {
        let objects = Vec::from_iter(user_objects(base)).into_iter();
        let mut digester = Self { image, walk: image.walk(), scope, objects, digest: Xxh3::new() };
        let header = &base.header;
        add(&mut digester.digest, header.user_version.into(), &header.application_id.to_le_bytes());
        digester
    }

    /// Moves on to a table. If this returns `true`, all its rows have to be [added](Self::add_row) next, in rowid order.
    /// Tables that come in order of name are read only once.
    pub fn enter(&mut self, table: &SchemaEntry) -> Result<bool, HistoryError> {
        let ahead = self.objects.as_slice();
        let found = ahead.binary_search_by_key(&order(table), |(_, object)| order(object));
        let Some(before) = found.ok().filter(|&at| ahead[at].1.rowid == table.rowid) else {
            return Ok(false);
        };
        self.read(before, || true)?;
        Ok(self.next_object()?.is_some())
    }

    /// Takes the next row of the table that was entered.
    #[inline]
    pub fn add_row(&mut self, rowid: Rowid, record: &[u8]) {
        add(&mut self.digest, rowid.0, record);
    }

    /// Reads the objects that are left.
    pub(crate) fn finish(mut self) -> Result<Fingerprint, HistoryError> {
        self.read(self.objects.len(), || true)?;
        Ok(Fingerprint { digest: self.digest.digest(), scope: self.scope, stamp: None })
    }

    /// Digests the next `count` objects with their rows; `false` if `go_on` said no.
    fn read(&mut self, count: usize, go_on: impl Fn() -> bool) -> Result<bool, HistoryError> {
        for _ in 0..count {
            let Some(table) = self.next_object()? else { continue };
            let walked = self.walk.for_each_record(table.root_page, |rowid, record| {
                add(&mut self.digest, rowid.0, record.as_bytes());
                if go_on() { Ok(()) } else { Err(None) }
            });
            if let Err(error) = walked {
                return error
                    .map_or(Ok(false), |error: HistoryError| Err(error.in_table(&table.name)));
            }
        }
        Ok(true)
    }

    /// Takes the next object's definition, and returns the object if its rows belong in the digest.
    fn next_object(&mut self) -> Result<Option<&'a SchemaEntry>, HistoryError> {
        let Some((bit, object)) = self.objects.next() else { return Ok(None) };
        add(&mut self.digest, 0, object.name.as_bytes());
        add(&mut self.digest, 0, object.sql.as_deref().unwrap_or_default().as_bytes());
        let is_covered =
            self.scope.0 & bit != 0 && has_rows(object) && self.image.has_rowids(object)?;
        Ok(is_covered.then_some(object))
    }
}

#[inline]
fn add(digest: &mut Xxh3, number: i64, bytes: &[u8]) {
    digest.update(&number.to_le_bytes());
    digest.update(&(bytes.len() as u64).to_le_bytes());
    digest.update(bytes);
}
