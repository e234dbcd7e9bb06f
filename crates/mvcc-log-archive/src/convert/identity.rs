//! Keeps each object's table id and schema rowid the same throughout the output.
//!
//! A checkpoint renumbers both without logging it. An archive's generations become one log, so there the later
//! generations' numbers are translated, matching objects by name at each checkpoint. One generation keeps its own.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use mvcc_log_cdc::SchemaObject;
use mvcc_log_format::{FormatError, ObjectKind, Record, Rowid, TableId};
use mvcc_log_history::schema::{Schema, SchemaEntry};

/// A schema row with its record, whose bytes are the source's unless its root page is translated.
struct Written(SchemaEntry, Vec<u8>);

impl AsRef<SchemaEntry> for Written {
    fn as_ref(&self) -> &SchemaEntry {
        &self.0
    }
}

#[derive(Default)]
pub(super) struct Identities {
    base: Option<Arc<[SchemaObject]>>,
    /// `sqlite_schema` as the output has it.
    written: Schema<Written>,
    /// From the source's numbers to the output's.
    rowids: HashMap<Rowid, Rowid>,
    ids: HashMap<TableId, TableId>,
    /// What the current frame has deleted from each of the output's schema rows.
    vacated: HashMap<Rowid, ObjectKind>,
    taken_rowids: HashSet<Rowid>,
    taken_ids: HashSet<TableId>,
}

impl Identities {
    /// Starts a frame.
    pub(super) fn enter(&mut self, base: Option<&Arc<[SchemaObject]>>) -> Result<(), FormatError> {
        self.vacated.clear();
        let Some(base) = base else { return Ok(()) };
        if self.base.as_ref().is_some_and(|known| Arc::ptr_eq(known, base)) {
            return Ok(());
        }
        self.base = Some(base.clone());
        let earlier = std::mem::take(&mut self.written);
        let by_name: HashMap<_, _> = earlier
            .iter()
            .map(|Written(row, _)| {
                ((row.kind == ObjectKind::Trigger, &*row.name), (row.rowid, row.id()))
            })
            .collect();
        (self.rowids, self.ids, self.taken_rowids, self.taken_ids) = Default::default();
        for object in base.iter() {
            let name = (object.kind() == ObjectKind::Trigger, object.name());
            let Some(&(rowid, id)) = by_name.get(&name) else { continue };
            self.rowids.insert(object.rowid(), rowid);
            self.taken_rowids.insert(rowid);
            self.ids.extend(TableId::from_root_page(object.root_page()).zip(id));
            self.taken_ids.extend(id);
        }
        for object in base.iter() {
            self.put(object.rowid(), object.encode(&mut Vec::new()))?;
        }
        Ok(())
    }

    pub(super) fn id(&mut self, id: TableId) -> TableId {
        *self.ids.entry(id).or_insert_with(|| {
            let mut candidates = (i32::MIN..=id.get()).rev().filter_map(TableId::new);
            candidates.find(|&free| self.taken_ids.insert(free)).unwrap_or(id)
        })
    }

    /// Notes a schema row, and returns it as the output has it.
    pub(super) fn put(
        &mut self,
        rowid: Rowid,
        record: Record<'_>,
    ) -> Result<(Rowid, Vec<u8>), FormatError> {
        let mut row = SchemaEntry::parse(rowid, record)?;
        // Turso's sync engine refuses a frame in which a schema row changes type, so the newcomer gets another row.
        let vacated = self.rowids.get(&rowid).and_then(|out| self.vacated.get(out));
        if vacated.is_some_and(|&kind| kind != row.kind) {
            self.rowids.remove(&rowid);
        }
        let rowid = self.rowid(rowid);
        let mut bytes = record.as_bytes().to_vec();
        if let Some(id) = row.id().map(|id| self.id(id)).filter(|&id| Some(id) != row.id()) {
            row.root_page = id.get().into();
            bytes.clear();
            row.encode(&mut bytes);
        }
        self.written.insert(Written(SchemaEntry { rowid, ..row }, bytes.clone()));
        Ok((rowid, bytes))
    }

    /// Forgets a schema row, and returns what it was.
    pub(super) fn remove(&mut self, rowid: Rowid) -> Option<(Rowid, Vec<u8>)> {
        let rowid = self.rowid(rowid);
        let Written(row, record) = self.written.remove(rowid)?;
        self.vacated.insert(rowid, row.kind);
        Some((rowid, record))
    }

    pub(super) fn knows(&mut self, rowid: Rowid) -> bool {
        let rowid = self.rowid(rowid);
        self.written.row(rowid).is_some()
    }

    fn rowid(&mut self, rowid: Rowid) -> Rowid {
        *self.rowids.entry(rowid).or_insert_with(|| {
            let mut candidates = (rowid.0..=i64::MAX).map(Rowid);
            candidates.find(|&free| self.taken_rowids.insert(free)).unwrap_or(rowid)
        })
    }
}
