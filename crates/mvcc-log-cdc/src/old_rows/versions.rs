//! The last version of each row that the frames so far have written.

use mvcc_log_history::Direction;

use super::index::{RowIndex, RowKey};
use super::scratch::Scratch;
use crate::CdcError;

const INDEX_MEMORY: usize = 8 << 20;
const RECORD_MEMORY: usize = 16 << 20;
/// Old versions are dropped once the store is this large, and twice as large as after the last compaction.
const COMPACTED_FROM: u64 = if cfg!(test) { 1 << 10 } else { 256 << 20 };
/// What a row costs besides its record.
const ENTRY_COST: u64 = 48;
const DELETED: u64 = u64::MAX;

/// What the frames say of a row.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Version {
    Untouched,
    Deleted,
    /// Its record, to be given to [`Versions::read`].
    At(u64),
}

pub(super) struct Versions {
    index: RowIndex,
    records: Scratch,
    entry_count: u64,
    compacted_len: u64,
}

impl Versions {
    pub(super) fn new() -> Self {
        Self::within(INDEX_MEMORY, RECORD_MEMORY)
    }

    fn within(for_index: usize, for_records: usize) -> Self {
        let (index, records) = (RowIndex::new(for_index), Scratch::new(for_records));
        Self { index, records, entry_count: 0, compacted_len: 0 }
    }

    #[inline]
    pub(super) fn put(&mut self, key: RowKey, record: &[u8]) -> Result<(), CdcError> {
        let at = self.records.push(record)?;
        self.entry_count += u64::from(self.index.replace(key, at)?.is_none());
        Ok(())
    }

    /// Like [`put`](Self::put), for a row that is `old` now. Most updates fit in its place, and leave the index as it is.
    #[inline]
    pub(super) fn update(
        &mut self,
        key: RowKey,
        old: Version,
        record: &[u8],
    ) -> Result<(), CdcError> {
        match old {
            Version::At(at) if self.records.overwrite(at, record)? => Ok(()),
            _ => self.put(key, record),
        }
    }

    #[inline]
    pub(super) fn delete(&mut self, key: RowKey) -> Result<(), CdcError> {
        self.entry_count += u64::from(self.index.replace(key, DELETED)?.is_none());
        Ok(())
    }

    #[inline]
    pub(super) fn get(&mut self, key: RowKey) -> Result<Version, CdcError> {
        Ok(match self.index.get(key)? {
            None => Version::Untouched,
            Some(DELETED) => Version::Deleted,
            Some(at) => Version::At(at),
        })
    }

    /// The first row from the key's on that the frames have written or deleted.
    #[inline]
    pub(super) fn nearest(
        &mut self,
        from: RowKey,
        direction: Direction,
    ) -> Result<Option<(i64, Version)>, CdcError> {
        let version = |at| if at == DELETED { Version::Deleted } else { Version::At(at) };
        Ok(self.index.nearest(from, direction)?.map(|((_, rowid), at)| (rowid, version(at))))
    }

    #[inline]
    pub(super) fn read(&mut self, at: u64, out: &mut Vec<u8>) -> Result<(), CdcError> {
        self.records.get(at, out).map(drop)
    }

    pub(super) fn shrink_if_spilled(&mut self) -> Result<(), CdcError> {
        if self.len() > (INDEX_MEMORY + RECORD_MEMORY) as u64 {
            self.index.shrink()?;
            self.records.shrink()?;
        }
        Ok(())
    }

    fn len(&self) -> u64 {
        self.records.len() + self.entry_count * ENTRY_COST
    }

    #[inline]
    pub(super) fn is_due_for_compaction(&self) -> bool {
        self.len() > COMPACTED_FROM.max(2 * self.compacted_len)
    }

    /// Keeps only the last versions, in the tables that are still there. So a follower's file does not grow for ever.
    pub(super) fn compact(&mut self, is_there: impl Fn(u64) -> bool) -> Result<(), CdcError> {
        // The old and the new store are both in memory for a while, so the old one shrinks first.
        self.index.shrink()?;
        self.records.shrink()?;
        let Self { mut index, mut records, .. } = std::mem::replace(self, Self::new());
        let mut record = Vec::new();
        index.for_each(|key, at| {
            if at == DELETED || !is_there(key.0) {
                return Ok(());
            }
            records.get(at, &mut record)?;
            self.put(key, &record)
        })?;
        self.compacted_len = self.len();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_update_of_any_length_leaves_other_rows_alone() {
        let (mut random, mut versions) =
            (fastrand::Rng::with_seed(3), Versions::within(1 << 14, 1 << 13));
        let (mut model, mut found) = (vec![None; 50], Vec::new());
        for step in 0..5000 {
            let rowid = random.usize(..model.len());
            let old = versions.get((0, rowid as i64)).unwrap();
            let held = match old {
                Version::At(at) => versions.read(at, &mut found).map(|()| Some(&found)).unwrap(),
                _ => None,
            };
            assert_eq!(held, model[rowid].as_ref());
            let record = vec![step as u8; [random.usize(..40), random.usize(..6000)][step % 2]];
            versions.update((0, rowid as i64), old, &record).unwrap();
            model[rowid] = Some(record);
        }
    }

    #[test]
    fn compaction_keeps_last_versions_and_nothing_else() {
        let mut versions = Versions::within(1 << 14, 1 << 20);
        for (round, rowid) in (0..80).flat_map(|round| (0..500).map(move |rowid| (round, rowid))) {
            versions
                .put((rowid as u64 % 2, rowid), format!("{rowid} in round {round}").as_bytes())
                .unwrap();
        }
        versions.delete((0, 2)).unwrap();
        let before = versions.len();
        assert!(versions.is_due_for_compaction());
        versions.compact(|table| table == 0).unwrap();
        assert!(versions.len() < before / 10 && !versions.is_due_for_compaction());
        assert_eq!(versions.get((1, 1)).unwrap(), Version::Untouched);
        assert_eq!(versions.get((0, 2)).unwrap(), Version::Untouched);
        for rowid in (4..500).step_by(2) {
            let Version::At(at) = versions.get((0, rowid)).unwrap() else {
                panic!("{rowid} is lost")
            };
            let mut record = Vec::new();
            versions.read(at, &mut record).unwrap();
            assert_eq!(record, format!("{rowid} in round 79").as_bytes());
        }
    }
}
