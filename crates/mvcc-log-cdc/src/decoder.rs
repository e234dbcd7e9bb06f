//! Names a verified frame: applies its schema ops and decides, before any event, what each of its table ids means.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use mvcc_log_format::{TableId, is_reserved_name};
use mvcc_log_history::{BaseTypes, SchemaEntry, TYPES_TABLE, UnseenCheckpoint};
use mvcc_log_reader::{TableUse, Transaction};

use crate::doubt::{Doubt, ambiguous};
use crate::schema::{Catalog, TableEntry, needs_database};
use crate::{
    CdcError, ErrorKind, Notice, SchemaChange, SchemaObject, StreamOptions, Table, TableFilter,
};

/// How many unnamed ids a notice lists.
const LISTED_IDS: usize = 16;
/// Bounds on the cache of single plans, since a log by itself can bring any number of ids, with names of any length.
const REMEMBERED_PLANS: usize = 1024;
const REMEMBERED_NAME_LEN: usize = 256;
/// How many kinds of transaction have their plans kept as a set, and the most tables in such a set.
const KEPT_KINDS: usize = 8;
const KEPT_TABLES: usize = 64;

/// A frame's metadata revision, and whether it is portable.
type FrameKind = (u64, bool);

/// Where the key of a deleted row comes from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum KeySource {
    /// There is no key, it is the rowid, or nothing tells it.
    None,
    Extension,
    /// The frame's delete on this index.
    Index(TableId),
}

/// What one id means in one frame.
#[derive(Debug, Clone)]
pub(crate) struct TablePlan {
    pub(crate) id: TableId,
    /// The name, whether or not the rows are wanted.
    pub(crate) named: Option<Arc<Table>>,
    /// Whether its rows give events.
    pub(crate) wanted: bool,
    pub(crate) keys: KeySource,
    /// The most values that a row may have.
    width: usize,
}

impl TablePlan {
    #[inline(always)]
    fn fits(&self, table: &TableUse) -> bool {
        self.named.is_some() && table.widest_row as usize <= self.width
    }
}

/// A plan, with all that its frame contributed to it.
struct Remembered {
    plan: TablePlan,
    mapped: Option<String>,
    is_portable: bool,
}

pub(crate) struct Decoder {
    pub(crate) path: PathBuf,
    /// The schema that the generation began with.
    base_entries: Option<Arc<[SchemaEntry]>>,
    base_objects: OnceLock<Arc<[SchemaObject]>>,
    pub(crate) catalog: Catalog,
    filter: TableFilter,
    pub(crate) doubt: Doubt,
    /// Counts what a plain frame does not name, instead of failing.
    tolerant: bool,
    /// See [`Generation::is_made`](mvcc_log_history::Generation::is_made).
    pub(crate) is_made: bool,
    pub(crate) as_stored: bool,
    pub(crate) key_memory: usize,
    pub(crate) schema_changes: Vec<SchemaChange>,
    /// The changes of the latest frame that had any, whatever the filter says.
    pub(crate) all_schema_changes: Vec<SchemaChange>,
    /// A plan for each of the frame's tables, in the same order.
    pub(crate) plans: Vec<TablePlan>,
    /// The metadata revision and frame kind that the plans were made for, if the catalog has not changed since.
    planned_for: Option<FrameKind>,
    /// Whole sets of plans of earlier frames. With a few kinds of transaction, these halve the work of planning.
    kept: [(Option<FrameKind>, Vec<TablePlan>); KEPT_KINDS],
    /// How many sets have been kept. The next one replaces the one at this count modulo `KEPT_KINDS`.
    kept_count: usize,
    /// Single plans of earlier frames. With more kinds of transaction than are kept, these halve the work.
    remembered: BTreeMap<TableId, Remembered>,
    warned: HashSet<TableId>,
    unnamed_count: u64,
    unnamed_ids: BTreeSet<TableId>,
}

impl Decoder {
    /// `schema` is what the generation begins with, or `None` for a log by itself. `earlier` read the one before.
    pub(crate) fn new(
        path: &Path,
        schema: Option<Arc<[SchemaEntry]>>,
        types: BaseTypes,
        earlier: Option<&Self>,
        options: &StreamOptions,
    ) -> Result<Self, CdcError> {
        let has_types =
            schema.iter().flat_map(|all| &all[..]).any(|entry| entry.name == TYPES_TABLE);
        let types = match types {
            // Loading an archive's types fetches its pages, which is slow. An earlier decoder has followed them already.
            BaseTypes::Archived(..) if earlier.is_some() || !has_types => Arc::default(),
            types => match types.load() {
                // Columns of unreadable types are refused later, so a stream without them goes on. A store that is
                // only out of reach stays an error, so that a follower tries again.
                Err(error) if !options.as_stored && error.kind() != ErrorKind::Busy => {
                    tracing::warn!("the user-defined types cannot be read: {}", error.problem());
                    Arc::default()
                }
                loaded => loaded?,
            },
        };
        let earlier_catalog = earlier.map(|earlier| &earlier.catalog);
        let catalog = Catalog::new(path, schema.as_deref(), &types, earlier_catalog, options)?;
        Ok(Self {
            path: path.to_owned(),
            catalog,
            base_entries: schema,
            base_objects: OnceLock::new(),
            doubt: Doubt::default(),
            filter: options.filter.clone(),
            tolerant: options.is_survey,
            is_made: false,
            as_stored: options.as_stored,
            key_memory: options.limits.key_memory,
            schema_changes: Vec::new(),
            all_schema_changes: Vec::new(),
            plans: Vec::new(),
            planned_for: None,
            kept: Default::default(),
            kept_count: 0,
            remembered: BTreeMap::new(),
            warned: HashSet::new(),
            unnamed_count: 0,
            unnamed_ids: BTreeSet::new(),
        })
    }

    pub(crate) fn base_schema(&self) -> Option<&Arc<[SchemaObject]>> {
        let entries = self.base_entries.as_ref()?;
        Some(self.base_objects.get_or_init(|| entries.iter().cloned().map(Into::into).collect()))
    }

    /// Says whether the frames from here on may follow a checkpoint that nobody saw.
    pub(crate) fn set_unseen_checkpoint(&mut self, unseen: Option<UnseenCheckpoint>) {
        if unseen.is_some() {
            self.forget_plans();
        }
        self.doubt.unseen = unseen;
    }

    fn forget_plans(&mut self) {
        (self.planned_for, self.kept) = Default::default();
        self.remembered.clear();
    }

    /// Follows a frame's schema ops without looking at its rows.
    #[inline]
    pub(crate) fn pass(&mut self, transaction: &Transaction<'_>) -> Result<(), CdcError> {
        if transaction.has_schema_ops()
            || !self.catalog.superseded.is_empty()
            || !self.schema_changes.is_empty()
            || self.catalog.writes_types(transaction)
        {
            self.change_schema(transaction)
                .map_err(|error| self.doubt.gap_if_in_doubt(error, &self.path))?;
        }
        Ok(())
    }

    /// Gets ready to give the frame's events. After this, nothing in the frame can turn out to be nameless.
    #[inline(always)]
    pub(crate) fn prepare(&mut self, transaction: &Transaction<'_>) -> Result<(), CdcError> {
        self.pass(transaction)?;
        let (tables, context) =
            (transaction.tables(), (transaction.metadata_revision(), transaction.is_portable()));
        if self.planned_for == Some(context) && self.is_ready_for(tables) {
            return Ok(());
        }
        self.prepare_plans(transaction, context)
            .map_err(|error| self.doubt.gap_if_in_doubt(error, &self.path))
    }

    /// Whether the plans name just these tables, and have room for their rows.
    #[inline(always)]
    pub(crate) fn is_ready_for(&self, tables: &[TableUse]) -> bool {
        let suits =
            |(plan, table): (&TablePlan, &TableUse)| plan.id == table.id && plan.fits(table);
        match (&self.plans[..], tables) {
            ([plan], [table]) => suits((plan, table)),
            (plans, _) => plans.len() == tables.len() && plans.iter().zip(tables).all(suits),
        }
    }

    #[inline(never)]
    fn prepare_plans(
        &mut self,
        transaction: &Transaction<'_>,
        context: FrameKind,
    ) -> Result<(), CdcError> {
        let tables = transaction.tables();
        let suits = |kind: Option<FrameKind>, plans: &[TablePlan]| {
            kind == Some(context)
                && plans.len() == tables.len()
                && plans.iter().zip(tables).all(|(plan, table)| plan.id == table.id)
        };
        if !suits(self.planned_for, &self.plans) {
            let found = self.kept.iter().position(|(kind, plans)| suits(*kind, plans));
            if self.plans.len() > KEPT_TABLES {
                (self.planned_for, self.plans) = Default::default();
            }
            self.kept_count += usize::from(found.is_none());
            let (kind, plans) = &mut self.kept[found.unwrap_or(self.kept_count % KEPT_KINDS)];
            *kind = self.planned_for.take();
            std::mem::swap(plans, &mut self.plans);
            if found.is_none() {
                self.plans.clear();
                for table in tables {
                    let plan = self.recall_or_plan(transaction, table.id)?;
                    self.plans.push(plan);
                }
            }
            self.planned_for = Some(context);
        }
        for (index, table) in tables.iter().enumerate() {
            if !self.plans[index].fits(table) {
                self.note_misfit(transaction, index, table)?;
            }
        }
        Ok(())
    }

    /// Gets ready to give the catalog as a snapshot's events. Tables come first, so that each object follows its table.
    pub(crate) fn prepare_snapshot(&mut self) {
        let mut objects: Vec<_> = self.kept_objects().cloned().collect();
        objects.sort_by_key(SchemaObject::kind);
        self.schema_changes = objects.into_iter().map(SchemaChange::Create).collect();
    }

    /// Whether the filter keeps an object.
    pub(crate) fn keeps(&self, object: &SchemaObject) -> bool {
        !object.is_reserved()
            && !object.is_virtual_table()
            && self.filter.keeps(object.table_name())
    }

    pub(crate) fn kept_objects(&self) -> impl Iterator<Item = &SchemaObject> {
        self.catalog.objects.iter().filter(|object| self.keeps(object))
    }

    /// Refuses a kept WITHOUT ROWID table of a database in WAL mode, since its rows would be left out.
    pub(crate) fn require_rowids(&self) -> Result<(), CdcError> {
        if !self.is_made || self.tolerant {
            return Ok(());
        }
        let mut tables = self.kept_objects().filter_map(SchemaObject::table);
        let refused = tables.find(|table| table.is_without_rowid());
        refused.map_or(Ok(()), |table| Err(table.without_rowid_error(&self.path)))
    }

    /// The notices for patterns that match nothing in the whole schema.
    pub(crate) fn idle_patterns(&self) -> Vec<Notice> {
        if !self.catalog.is_complete {
            return Vec::new();
        }
        let keeps_nothing =
            self.filter.included().next().is_some() && self.kept_objects().next().is_none();
        let names: Vec<_> =
            self.catalog.objects.iter().map(SchemaObject::name_for_filter).collect();
        let idle =
            self.filter.unmatched(&names).filter(|&(_, excludes)| excludes || !keeps_nothing);
        let idle = idle.map(|(pattern, excludes)| Notice::PatternUnmatched {
            pattern: pattern.to_owned(),
            excludes,
        });
        keeps_nothing.then_some(Notice::FilterKeepsNothing).into_iter().chain(idle).collect()
    }

    /// The notice for the ops left out since the last call.
    pub(crate) fn take_unnamed(&mut self) -> Option<Notice> {
        let (count, ids) =
            (std::mem::take(&mut self.unnamed_count), std::mem::take(&mut self.unnamed_ids));
        (count > 0).then(|| Notice::UnnamedOps { count, ids: ids.into_iter().rev().collect() })
    }

    #[cold]
    fn change_schema(&mut self, transaction: &Transaction<'_>) -> Result<(), CdcError> {
        self.forget_plans();
        self.schema_changes.clear();
        self.catalog.superseded.clear();
        self.catalog.follow_types(transaction).map_err(CdcError::reading(&self.path))?;
        if !transaction.has_schema_ops() {
            return Ok(());
        }
        let offset = transaction.frame().offset;
        let is_ambiguous = self.doubt.has_ambiguous_edits(transaction, &self.catalog);
        if is_ambiguous.map_err(CdcError::reading(&self.path))? {
            return Err(ambiguous(&self.path, offset));
        }
        let changes = self.catalog.apply(transaction, self.tolerant)?;
        let shows = |object: Option<&SchemaObject>| object.is_some_and(|object| self.keeps(object));
        self.schema_changes = changes
            .iter()
            .filter(|change| shows(change.before()) || shows(change.after()))
            .cloned()
            .collect();
        self.all_schema_changes = changes;
        self.require_rowids()
    }

    fn recall_or_plan(
        &mut self,
        transaction: &Transaction<'_>,
        id: TableId,
    ) -> Result<TablePlan, CdcError> {
        let (mapped, is_portable) = (transaction.name(id), transaction.is_portable());
        if let Some(known) = self.remembered.get(&id)
            && (known.mapped.as_deref(), known.is_portable) == (mapped, is_portable)
        {
            return Ok(known.plan.clone());
        }
        let plan = self.plan(transaction, id)?;
        if self.remembered.len() < REMEMBERED_PLANS
            && mapped.is_none_or(|name| name.len() <= REMEMBERED_NAME_LEN)
        {
            let mapped = mapped.map(str::to_owned);
            self.remembered.insert(id, Remembered { plan: plan.clone(), mapped, is_portable });
        }
        Ok(plan)
    }

    #[inline(never)]
    fn plan(&mut self, transaction: &Transaction<'_>, id: TableId) -> Result<TablePlan, CdcError> {
        let offset = transaction.frame().offset;
        let mapped = transaction.name(id);
        if self.doubt.is_ambiguous(id, &self.catalog)
            && !self.catalog.table(id).is_some_and(|now| is_named(&now, mapped))
        {
            return Err(ambiguous(&self.path, offset));
        }
        let before = self.catalog.superseded.get(&id).cloned();
        let mut plan =
            TablePlan { id, named: None, wanted: false, keys: KeySource::None, width: usize::MAX };
        match (self.catalog.table(id), before, mapped) {
            (Some(now), before, _) => {
                if transaction.is_portable() {
                    self.check_map(offset, &now, mapped);
                }
                plan.wanted = !now.is_reserved && self.filter.keeps(now.table.name());
                plan.keys = key_source(
                    &now,
                    before.as_ref().filter(|_| !self.is_made),
                    transaction.is_portable() && is_named(&now, mapped),
                );
                plan.width = now.table.max_values();
                plan.named = Some(now.table);
            }
            // Deletes that a transaction made before it dropped their table stay in the frame.
            (None, Some(dropped), _) => plan.named = Some(dropped.table),
            (None, None, _) if self.catalog.is_complete => match self.catalog.objects.with_id(id) {
                Some(view) if view.kind() == mvcc_log_format::ObjectKind::View => {
                    plan.named = Some(Arc::new(Table::named(id, view.name())));
                }
                _ => {
                    let alias =
                        mapped.map(|name| format!(" ({name:?} in its map)")).unwrap_or_default();
                    let cause = format!(
                        "has rows of table id {id}{alias}, which the database's schema does not explain"
                    );
                    return Err(CdcError::mismatch(&self.path, offset, cause));
                }
            },
            (None, None, Some(name)) => {
                plan.wanted = !is_reserved_name(name) && self.filter.keeps(name);
                plan.keys = KeySource::Extension;
                plan.named = Some(Arc::new(Table::named(id, name)));
            }
            (None, None, None) if transaction.is_portable() || self.tolerant => {}
            (None, None, None) => {
                let what = format!("has rows of table id {id}");
                return Err(needs_database(&self.path, offset, &what));
            }
        }
        Ok(plan)
    }

    fn check_map(&mut self, offset: u64, entry: &TableEntry, mapped: Option<&str>) {
        let (id, table) = (entry.table.id(), entry.table.name());
        if is_named(entry, mapped)
            || (entry.is_reserved && mapped.is_none())
            || !self.warned.insert(id)
        {
            return;
        }
        self.catalog.notices.push(match mapped {
            Some(mapped) => Notice::MapMisnames {
                offset,
                id,
                table: table.to_owned(),
                mapped: mapped.to_owned(),
            },
            None => Notice::MapOmits { offset, id, table: table.to_owned() },
        });
    }

    /// Counts the rows of a table that has no name, and refuses rows with too many values.
    #[cold]
    fn note_misfit(
        &mut self,
        transaction: &Transaction<'_>,
        index: usize,
        table: &TableUse,
    ) -> Result<(), CdcError> {
        let plan = &self.plans[index];
        let Some(named) = &plan.named else {
            self.unnamed_count += u64::from(table.upserts) + u64::from(table.deletes);
            if self.unnamed_ids.len() < LISTED_IDS {
                self.unnamed_ids.insert(table.id);
            }
            return Ok(());
        };
        let (values, name, columns) = (table.widest_row, named.name(), plan.width);
        let cause = format!(
            "has a row of {values} values for table {name:?}, which has {columns} stored columns"
        );
        Err(CdcError::mismatch(&self.path, transaction.frame().offset, cause).in_table(name))
    }
}

fn is_named(entry: &TableEntry, mapped: Option<&str>) -> bool {
    mapped.is_some_and(|name| name.eq_ignore_ascii_case(entry.table.name()))
}

/// The engine projects a delete's key through the table that it believes in, as that is after the transaction.
/// So the logged key is wrong if it took the table for another, or if a dropped column has moved the key.
fn key_source(now: &TableEntry, before: Option<&TableEntry>, engine_named_it: bool) -> KeySource {
    let table = &now.table;
    let before = before.unwrap_or(now);
    if table.rowid_alias().is_some() || (table.columns().is_some() && table.key().is_empty()) {
        KeySource::None
    } else if engine_named_it && before.table.key() == table.key() {
        KeySource::Extension
    } else {
        before.key_index.map_or(KeySource::None, KeySource::Index)
    }
}
