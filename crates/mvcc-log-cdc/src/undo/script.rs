//! Puts the statements in an order that no constraint refuses, and keeps triggers and cascades from acting again.

use std::collections::BTreeSet;

use mvcc_log_format::ObjectKind;

use super::UndoWarning;
use super::net::{Net, row_index};
use super::rules::{self, Reference, TableRules, Verb, VirtualPart, virtual_part};
use super::sql::{is_unprintable, on_one_line};
use crate::old_rows::RowIndex;
use crate::{CdcError, Remedy, RowAction, RowChange, SchemaObject, Source, quoted};

/// Stands for the rowid where several rows have a key's digest.
const SEVERAL: u64 = i64::MIN as u64;

/// One of the undone tables.
struct Touched {
    /// In lower case.
    name: String,
    rules: TableRules,
    /// The number of its first unique constraint among those of all tables.
    first_unique: u64,
    verbs: BTreeSet<Verb>,
    /// Whether a row is deleted for good, or a unique value changes.
    loses_keys: bool,
    /// Whether a row is deleted only to be inserted again.
    reinserts: bool,
}

pub(super) struct Script<'a> {
    net: Net,
    /// In the order of the net's tables.
    tables: Vec<Touched>,
    /// For each unique constraint, the keys that the updates moved rows to, and the rowid that has each.
    taken: RowIndex,
    /// The schema right after the commits, and the latest one.
    schemas: [&'a [SchemaObject]; 2],
    overwrite: bool,
}

impl Touched {
    /// The statements that reverse a change. Where another row may have taken an update's old unique value, as in a
    /// swap, its row goes first and comes back last.
    fn verbs(
        &self,
        row: &RowChange<'_>,
        taken: &mut RowIndex,
    ) -> Result<&'static [Verb], CdcError> {
        let is_other = |holder| holder == SEVERAL || holder != row.rowid().0 as u64;
        for (number, unique) in (self.first_unique..).zip(&self.rules.uniques) {
            if let Some([Some(old), _]) = unique.moves(row)
                && taken.get((number, old))?.is_some_and(is_other)
            {
                return Ok(&[Verb::Delete, Verb::Insert]);
            }
        }
        Ok(match row.action() {
            RowAction::Update if self.rules.spelling.settings(row).is_empty() => &[],
            RowAction::Update => &[Verb::Update],
            RowAction::Delete => &[Verb::Insert],
            RowAction::Insert | RowAction::Read => &[Verb::Delete],
        })
    }
}

impl<'a> Script<'a> {
    pub(super) fn new(
        source: &Source,
        mut net: Net,
        schemas: [&'a [SchemaObject]; 2],
        overwrite: bool,
    ) -> Result<Self, CdcError> {
        let (mut tables, mut taken, mut first_unique) = (Vec::new(), row_index(), 0);
        for (number, table) in net.tables.clone().iter().enumerate() {
            let rules = TableRules::new(table, schemas[0], overwrite).map_err(|cause| {
                let remedy = match source.has_snapshot() {
                    true => Remedy::RestoreBefore,
                    false => "give the database file".into(),
                };
                CdcError::unsupported(source.path(), cause, remedy).in_table(table.name())
            })?;
            let mut loses_keys = false;
            net.for_each(number, |row, _| {
                loses_keys |= row.action() == RowAction::Insert;
                for (number, unique) in (first_unique..).zip(&rules.uniques) {
                    let Some([_, Some(new)]) = unique.moves(row) else { continue };
                    loses_keys = true;
                    if taken.replace((number, new), row.rowid().0 as u64)?.is_some() {
                        taken.replace((number, new), SEVERAL)?;
                    }
                }
                Ok::<_, CdcError>(())
            })?;
            let (name, verbs, reinserts) =
                (table.name().to_ascii_lowercase(), BTreeSet::new(), false);
            let mut touched = Touched { name, rules, first_unique, verbs, loses_keys, reinserts };
            net.for_each(number, |row, _| {
                let verbs = touched.verbs(row, &mut taken)?;
                touched.verbs.extend(verbs);
                touched.reinserts |= verbs.len() > 1;
                Ok::<_, CdcError>(())
            })?;
            // An insert that replaces a row deletes it, with all that a delete sets off.
            if overwrite && touched.verbs.contains(&Verb::Insert) {
                touched.verbs.insert(Verb::Delete);
                touched.loses_keys = true;
            }
            first_unique += touched.rules.uniques.len() as u64;
            tables.push(touched);
        }
        Ok(Self { net, tables, taken, schemas, overwrite })
    }

    fn table(&self, name: &str) -> Option<&Touched> {
        self.tables.iter().find(|touched| touched.name.eq_ignore_ascii_case(name))
    }

    /// Whether foreign keys must be off, since statements on the parent would change a child, or be refused in any order.
    fn needs_keys_off(&self, reference: &Reference) -> bool {
        self.table(&reference.parent).is_some_and(|parent| {
            let acts = |verb: &Verb| parent.verbs.contains(verb) && parent.loses_keys;
            let is_own_parent = reference.child == reference.parent && !parent.verbs.is_empty();
            reference.acts_on.iter().any(acts) || parent.reinserts || is_own_parent
        })
    }

    /// The triggers of each table on which one would fire. They go together, so that their order stays.
    fn triggers<'o>(&self, objects: &'o [SchemaObject]) -> Vec<&'o SchemaObject> {
        let triggers = objects.iter().filter(|object| object.kind() == ObjectKind::Trigger);
        // No statement puts a virtual table back, so its own triggers have to.
        let triggers = triggers.filter(|it| !matches!(virtual_part(it, objects), VirtualPart::All));
        let fires = |trigger: &&SchemaObject| {
            let verbs = self.table(trigger.table_name()).map(|table| &table.verbs);
            verbs.is_some_and(|verbs| {
                rules::fires_on(trigger).map_or(!verbs.is_empty(), |verb| verbs.contains(&verb))
            })
        };
        let table_of = |trigger: &SchemaObject| trigger.table_name().to_ascii_lowercase();
        let firing = BTreeSet::from_iter(triggers.clone().filter(fires).map(table_of));
        triggers.filter(|trigger| firing.contains(&table_of(trigger))).collect()
    }

    /// Whether a trigger on one of the undone tables writes to a virtual table.
    fn keeps_virtual_tables(&self) -> bool {
        let objects = self.schemas[1];
        let mut own = objects.iter().filter(|it| self.table(it.table_name()).is_some());
        own.any(|it| !matches!(virtual_part(it, objects), VirtualPart::Nothing))
    }

    pub(super) fn write<E: From<CdcError>>(
        mut self,
        mut out: impl FnMut(&str) -> Result<(), E>,
    ) -> Result<Vec<UndoWarning>, E> {
        let mut spans_lines = false;
        let mut emit = |statement: &str| {
            spans_lines |= statement.contains(is_unprintable);
            out(statement)
        };
        let references = Vec::from_iter(self.schemas.into_iter().flat_map(rules::references));
        let keys_off = references.iter().any(|reference| self.needs_keys_off(reference));
        let present = self.triggers(self.schemas[1]);
        // A database that was restored to the end of the commits has the triggers of that time.
        let dropped = self.triggers(self.schemas[0]).into_iter().chain(present.iter().copied());
        let dropped = BTreeSet::from_iter(dropped.map(SchemaObject::name));
        if keys_off {
            emit("PRAGMA foreign_keys = OFF;")?;
        }
        emit("BEGIN;")?;
        let drop_trigger = |name| format!("DROP TRIGGER IF EXISTS {};", quoted(name));
        dropped.into_iter().try_for_each(|name| emit(&drop_trigger(name)))?;
        // A trigger that does other things too is replaced by its part for virtual tables meanwhile.
        let mut replaced = Vec::new();
        for trigger in &present {
            if let VirtualPart::Some(sql) = virtual_part(trigger, self.schemas[1]) {
                emit(&on_one_line(&sql))?;
                replaced.push(trigger.name());
            }
        }
        // Without this pragma, SQLite fires no trigger for a row that is replaced.
        let needs_recursion = self.overwrite && self.keeps_virtual_tables();
        if needs_recursion {
            emit("PRAGMA recursive_triggers = ON;")?;
        }
        self.write_rows(&references, &mut emit)?;
        if needs_recursion {
            emit("PRAGMA recursive_triggers = OFF;")?;
        }
        replaced.into_iter().try_for_each(|name| emit(&drop_trigger(name)))?;
        for sql in present.iter().filter_map(|trigger| trigger.sql()) {
            emit(&on_one_line(sql))?;
        }
        emit("COMMIT;")?;
        if keys_off {
            emit("PRAGMA foreign_keys = ON;")?;
        }
        let may_orphan =
            |it: &&Reference| keys_off && self.table(&it.parent).is_some_and(|it| it.loses_keys);
        let orphaned = BTreeSet::from_iter(
            references.iter().filter(may_orphan).map(|it| (&it.child, &it.parent)),
        );
        let mut warnings = Vec::new();
        for (child, parent) in orphaned {
            warnings.push(UndoWarning::Orphans { child: child.clone(), parent: parent.clone() });
        }
        warnings.extend(spans_lines.then_some(UndoWarning::SpansLines));
        let is_idle = self.tables.iter().all(|table| table.verbs.is_empty());
        warnings.extend(is_idle.then_some(UndoWarning::NothingToUndo));
        Ok(warnings)
    }

    /// Children are deleted first, and parents inserted first.
    fn write_rows<E: From<CdcError>>(
        &mut self,
        references: &[Reference],
        emit: &mut impl FnMut(&str) -> Result<(), E>,
    ) -> Result<(), E> {
        let names = Vec::from_iter(self.tables.iter().map(|table| table.name.clone()));
        let (depths, mut order) =
            (rules::depths(&names, references), Vec::from_iter(0..names.len()));
        order.sort_by_key(|&number| depths[&names[number]]);
        let deletes = order.iter().rev().map(|&number| (Verb::Delete, number));
        let others = [Verb::Update, Verb::Insert]
            .into_iter()
            .flat_map(|verb| order.iter().map(move |&number| (verb, number)));
        for (verb, number) in deletes.chain(others) {
            let (table, taken) = (&self.tables[number], &mut self.taken);
            if !table.verbs.contains(&verb) {
                continue;
            }
            let (spelling, mut has_movable) = (&table.rules.spelling, false);
            self.net.for_each(number, |row, stored| match (verb, table.verbs(row, taken)?) {
                (_, verbs) if !verbs.contains(&verb) => Ok(()),
                (Verb::Delete, verbs) => {
                    if let Some(check) = spelling.require(row).filter(|_| verbs.len() > 1) {
                        emit(&check)?;
                    }
                    emit(&spelling.delete(row, stored))
                }
                (Verb::Update, _) => emit(&spelling.update(row, stored)),
                (Verb::Insert, _) if spelling.may_move(row) => {
                    has_movable = true;
                    Ok(())
                }
                (Verb::Insert, _) => emit(&spelling.insert(row)),
            })?;
            // These come last, so that a new rowid is never one that another row needs.
            if has_movable {
                self.net.for_each(number, |row, _| match spelling.may_move(row) {
                    true => emit(&spelling.insert(row)),
                    false => Ok(()),
                })?;
            }
        }
        Ok(())
    }
}
