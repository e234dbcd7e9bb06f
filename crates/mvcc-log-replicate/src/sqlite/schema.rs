//! Brings the tables from a transaction's schema before to its schema after, mostly without copying any.
//!
//! The engine rewrites every row when it drops or retypes a column, so by now such a table is empty, and is made anew.
//! A table that still has rows has been renamed, extended or reprinted. Its definition is replaced in `sqlite_schema`,
//! as SQLite's own ALTER TABLE does, but with the source's text and with no guess at what the statements were.
//! Only where the reprint has changed how rows or indexes are stored are they copied.

use mvcc_log_cdc::{
    Column, ObjectKind, SchemaChange, SchemaObject, Table, TableId, Transaction, Value, quoted,
};
use rusqlite::Connection;

use super::adapt::{self, Adapted, Trial};
use super::additions::{Additions, Definition, Rows};
use super::objects::{self, Edit, Present, Recorded, create, drop_object, edit_schema, exists};
use super::own_tables::{PREFIX, is_reserved};
use super::rebuild::SavedRows;
use super::rows::to_sqlite;
use super::sql::{has_rows, select, words};
use super::{loose, lowest_real};
use crate::error::Fault;
use crate::{Event, Remedy};

/// The source's tables in the replica, during a change of the schema.
pub(super) struct Tables<'a> {
    pub(super) db: &'a Connection,
    pub(super) trial: Trial,
    pub(super) additions: &'a mut Additions,
    /// The names of tables that have refused a row, and are to be loosened.
    pub(super) to_loosen: &'a [String],
    pub(super) events: &'a mut Vec<Event>,
}

impl Tables<'_> {
    pub(super) fn change(&mut self, transaction: &Transaction<'_>) -> Result<(), Fault> {
        let db = self.db;
        let (mut in_place, mut rebuilt, mut created) = (Vec::new(), Vec::new(), Vec::new());
        for change in transaction.schema_changes() {
            let after = change.after().filter(|new| transaction.keeps(new));
            match (change.before(), after) {
                (Some(old), _) if old.table().is_some() && !exists(db, old)? => {
                    let cause = format!(
                        "the source changes table {:?}, which the replica lacks",
                        old.name()
                    );
                    return Err(Fault::failed(cause).at(old.name(), None).advise(Remedy::Resync));
                }
                (Some(old), Some(new)) if new.table().is_some() => {
                    let adapted = self.adapted(new, objects::is_held_loose(db, old.name())?)?;
                    if !self.additions.has_extended(old.name())
                        && fits_in_place(db, &self.trial, old, new, &adapted.sql)?
                    {
                        self.additions.set_triggers_aside(db, old.name())?;
                        in_place.push((old, new, adapted));
                    } else {
                        self.additions.set_aside(db, old.name(), Rows::Same)?;
                        if has_rows(db, old.name())? {
                            compare_columns(old, new, self.events)?;
                        }
                        let width = columns_of(old).len().min(columns_of(new).len());
                        let saved = SavedRows::take(db, old.name(), width, rebuilt.len())?;
                        rebuilt.push((saved, width, new, adapted));
                    }
                }
                // An index is edited with its table, or else made anew.
                (Some(old), Some(_)) if old.kind() == ObjectKind::Index => {}
                (before, after) => {
                    if let Some(old) = before.filter(|old| !self.additions.has(old)) {
                        self.drop_object(old.kind(), old.name())?;
                    }
                    created.extend(after.filter(|new| new.table().is_some()));
                }
            }
        }
        let arriving = transaction.schema_changes().iter().filter_map(|change| {
            change.after().filter(|new| {
                transaction.keeps(new) && change.before().is_none_or(|old| old.name() != new.name())
            })
        });
        for object in arriving {
            self.additions.make_room(db, object)?;
        }
        let mut edits = Vec::new();
        for (old, new, adapted) in &in_place {
            edits.extend(self.plan_edits(transaction, old, new, &adapted.sql)?);
        }
        self.drop_indexes_altered_alone(transaction, &in_place)?;
        edit_schema(db, &edits)?;
        for (old, new, adapted) in in_place {
            self.events.extend(adapted.events);
            compare_columns(old, new, self.events)?;
            write_defaults(db, columns_of(old).len(), new)?;
        }
        for (saved, width, new, adapted) in rebuilt {
            self.create_as(new, adapted)?;
            let added = columns_of(new)[width..]
                .iter()
                .map(|column| to_sqlite(column.value_in_older_rows()));
            let alias = new.table().and_then(|table| table.rowid_alias());
            saved.restore(db, new.name(), alias, added.collect())?;
        }
        created.into_iter().try_for_each(|object| self.create(object))
    }

    /// Drops an object of the source's, but not what the user has attached to it.
    pub(super) fn drop_object(&mut self, kind: ObjectKind, name: &str) -> Result<(), Fault> {
        if matches!(kind, ObjectKind::Table | ObjectKind::View) {
            self.additions.set_aside(self.db, name, Rows::Copied)?;
        }
        drop_object(self.db, kind, name)
    }

    pub(super) fn create(&mut self, object: &SchemaObject) -> Result<(), Fault> {
        self.create_as(object, self.adapted(object, false)?)
    }

    /// Loosens those of `to_loosen` that are there already, and guards any rowids that are open to VACUUM.
    pub(super) fn loosen(&mut self) -> Result<(), Fault> {
        let recorded = objects::catalog(self.db)?;
        for name in self.to_loosen {
            if let Some(Recorded { sql: Some(source), .. }) =
                recorded.get(&(ObjectKind::Table, name.to_ascii_lowercase()))
                && !objects::is_held_loose(self.db, name)?
            {
                self.remake_loosened(name, source)?;
                self.events.push(loose::event(name));
            }
        }
        objects::unguarded_tables(self.db)?
            .iter()
            .try_for_each(|table| objects::guard_rowids(self.db, table))
    }

    /// Makes a table anew without its constraints, between two source transactions. It keeps its rows, its triggers,
    /// and the indexes that cannot refuse a row.
    fn remake_loosened(&mut self, name: &str, source_sql: &str) -> Result<(), Fault> {
        let db = self.db;
        let Some(held) = objects::sql_of(db, name)? else { return Ok(()) };
        let table = Table::parse(TableId::SCHEMA, name, source_sql).map_err(Fault::failed)?;
        let base = Definition::of(&held, source_sql).base;
        let sql = loose::loosened(&base, table.rowid_alias().is_some());
        self.additions.set_aside(db, name, Rows::Same)?;
        let mut attached = objects::present(db)?;
        attached.retain(|(kind, _), held| {
            *kind != ObjectKind::Table && held.table.eq_ignore_ascii_case(name)
        });
        let saved = SavedRows::take(db, name, table.columns().map_or(0, <[_]>::len), 0)?;
        create(db, ObjectKind::Table, name, &sql)?;
        saved.restore(db, name, table.rowid_alias(), Vec::new())?;
        for ((kind, _), Present { name, sql, .. }) in attached {
            if kind == ObjectKind::Index && loose::can_refuse(&sql) {
                db.execute(
                    "UPDATE _mvcc_log_catalog SET left_out = 1 WHERE type = 'index' AND name = ?",
                    [&name],
                )?;
                let cause = loose::CAUSE.into();
                self.events.push(Event::LeftOut { kind, name, part: None, cause });
            } else {
                create(db, kind, &name, &sql)?;
            }
        }
        Ok(())
    }

    fn adapted(&self, object: &SchemaObject, was_loose: bool) -> Result<Adapted, Fault> {
        let mut adapted = adapted(&self.trial, object)?;
        if was_loose || self.to_loosen.iter().any(|name| name == object.name()) {
            adapted.sql = loosened(&adapted.sql, object);
            adapted.events.push(loose::event(object.name()));
        }
        Ok(adapted)
    }

    fn create_as(&mut self, object: &SchemaObject, adapted: Adapted) -> Result<(), Fault> {
        let name = object.name();
        create(self.db, ObjectKind::Table, name, &adapted.sql).map_err(|fault| {
            fault.during(format_args!("cannot create table {name:?}")).at(name, None)
        })?;
        self.events.extend(adapted.events);
        Ok(())
    }

    /// The edits that give a table and its indexes their new names and SQL. Its triggers are dropped, and so are the
    /// indexes that do not fit the new definition.
    fn plan_edits(
        &mut self,
        transaction: &Transaction<'_>,
        old: &SchemaObject,
        new: &SchemaObject,
        table_sql: &str,
    ) -> Result<Vec<Edit>, Fault> {
        let (db, mut edits) = (self.db, Vec::new());
        let list =
            "SELECT rowid, type, name, sql FROM sqlite_schema WHERE tbl_name = ? COLLATE NOCASE";
        let attached: Vec<(i64, String, String, Option<String>)> = select(db, list, [old.name()])?;
        for (rowid, kind, name, sql) in attached {
            let edit =
                |name: String, sql| Edit { rowid, name, table_name: new.name().to_owned(), sql };
            match (kind.as_str(), sql) {
                ("table", _) => edits.push(edit(new.name().to_owned(), Some(table_sql.to_owned()))),
                ("index", None) => {
                    let number = name.rsplit('_').next().unwrap_or_default();
                    edits.push(edit(format!("sqlite_autoindex_{}_{number}", new.name()), None));
                }
                // The guard of its rowids is made again under the table's new name.
                ("index", Some(_)) if name.starts_with(PREFIX) && old.name() != new.name() => {
                    db.execute_batch(&format!("DROP INDEX {}", quoted(&name)))?;
                }
                ("index", Some(held)) => {
                    let source = transaction
                        .objects()
                        .find(|index| index.kind() == ObjectKind::Index && index.name() == name);
                    // An index of the user's that a rename touches has been set aside.
                    let sql = source.map_or(held, |index| adapt::non_table(index).sql);
                    if self.trial.run(&[table_sql, &sql], |_| Ok(())).is_ok() {
                        edits.push(edit(name, Some(sql)));
                    } else {
                        self.additions.set_index_aside(db, &name)?;
                        drop_object(db, ObjectKind::Index, &name)?;
                    }
                }
                _ => drop_object(db, ObjectKind::Trigger, &name)?,
            }
        }
        Ok(edits)
    }

    /// Drops the altered indexes that [`plan_edits`](Self::plan_edits) does not cover, so that they are made anew.
    fn drop_indexes_altered_alone(
        &self,
        transaction: &Transaction<'_>,
        in_place: &[(&SchemaObject, &SchemaObject, Adapted)],
    ) -> Result<(), Fault> {
        for change in transaction.schema_changes() {
            if let SchemaChange::Alter { old, new } = change
                && old.kind() == ObjectKind::Index
                && !self.additions.has(old)
                && !(old.name() == new.name()
                    && in_place
                        .iter()
                        .any(|(table, ..)| table.name().eq_ignore_ascii_case(old.table_name())))
            {
                drop_object(self.db, ObjectKind::Index, old.name())?;
            }
        }
        Ok(())
    }
}

/// Whether the replica holds an object as `adapted` has it, apart from what the user has added to a table.
pub(super) fn is_held_as(held: &str, object: &SchemaObject, adapted: &str) -> bool {
    let base = object.table().and(object.sql()).map(|source| Definition::of(held, source).base);
    let base = base.as_deref().unwrap_or(held);
    // To add a foreign key, the user has had to write the statement anew.
    let spelling = |sql| words(sql).into_iter().map(|(_, word)| word);
    is_adaptation(base, object, adapted) || (base != held && spelling(base).eq(spelling(adapted)))
}

pub(super) fn is_adaptation(sql: &str, object: &SchemaObject, adapted: &str) -> bool {
    sql == adapted || (loose::is_loose(sql) && sql == loosened(adapted, object))
}

fn loosened(adapted: &str, object: &SchemaObject) -> String {
    loose::loosened(adapted, object.table().is_some_and(|table| table.rowid_alias().is_some()))
}

fn columns_of(object: &SchemaObject) -> &[Column] {
    object.table().and_then(|table| table.columns()).unwrap_or_default()
}

/// The SQL that the replica has for any object of the source's.
pub(super) fn adapted(trial: &Trial, object: &SchemaObject) -> Result<Adapted, Fault> {
    let (Some(table), name) = (object.table(), object.name()) else {
        return Ok(adapt::non_table(object));
    };
    if is_reserved(name) {
        let cause = format!("the name of table {name:?} is kept for the replica's own tables");
        return Err(Fault::failed(cause).at(name, None).advise(Remedy::Exclude));
    }
    trial.table(object, table)
}

/// Whether the table has rows, and they and its indexes are stored just as they would be under `sql`.
fn fits_in_place(
    db: &Connection,
    trial: &Trial,
    old: &SchemaObject,
    new: &SchemaObject,
    sql: &str,
) -> Result<bool, Fault> {
    let storage = |db: &Connection, table: &str| {
        let automatic = "SELECT (SELECT group_concat(iif(c.cid < 0, c.cid, (SELECT count(*) FROM pragma_table_xinfo(?1) t WHERE t.cid < c.cid AND NOT t.hidden)) || c.desc || lower(c.coll))
                                 FROM pragma_index_xinfo(i.name) c)
                         FROM pragma_index_list(?1) i WHERE origin <> 'c' ORDER BY length(name), name";
        let texts = |sql| select::<(String,)>(db, sql, [table]);
        let names = texts("SELECT name FROM pragma_table_xinfo(?) ORDER BY hidden = 2, cid")?;
        let columns = names
            .iter()
            .take(columns_of(old).len())
            .map(|(name,)| db.column_metadata(None, table, name.as_str()));
        let strictness = texts("SELECT format('%d', strict) FROM pragma_table_list(?)")?;
        Ok((texts(automatic)?, strictness, columns.collect::<rusqlite::Result<Vec<_>>>()?))
    };
    // An index may hold a virtual column's values, and nothing here tells whether it still means the same.
    let indexes_virtual = "SELECT 1 FROM pragma_index_list(?1) i, pragma_index_xinfo(i.name) c
                           WHERE i.name NOT GLOB '_mvcc_log_*' AND c.cid IN (SELECT cid FROM pragma_table_xinfo(?1) WHERE hidden = 2)";
    Ok(has_rows(db, old.name())?
        && !db.prepare(indexes_virtual)?.exists([old.name()])?
        && trial.run(&[sql], |db| storage(db, new.name())).ok() == Some(storage(db, old.name())?))
}

/// Checks that a table's remaining rows fit its new definition, and reports the defaults that change under them.
fn compare_columns(
    old: &SchemaObject,
    new: &SchemaObject,
    events: &mut Vec<Event>,
) -> Result<(), Fault> {
    let (before, after) = (columns_of(old), columns_of(new));
    if before.len() > after.len() {
        let cause = format!("table {:?} has rows that its new definition cannot hold", old.name());
        return Err(Fault::failed(cause).at(old.name(), None).advise(Remedy::Resync));
    }
    let changed = before
        .iter()
        .zip(after)
        .filter(|(earlier, column)| earlier.value_in_older_rows() != column.value_in_older_rows());
    events.extend(changed.map(|(_, column)| Event::DefaultChanged {
        table: new.name().to_owned(),
        column: column.name().to_owned(),
    }));
    Ok(())
}

/// The remaining rows store no value from column `first` on. Where SQLite would read a default otherwise than Turso,
/// this writes the value into them.
fn write_defaults(db: &Connection, first: usize, new: &SchemaObject) -> Result<(), Fault> {
    let table = quoted(new.name());
    for column in &columns_of(new)[first..] {
        let (name, value) = (quoted(column.name()), to_sqlite(column.value_in_older_rows()));
        let is_read_alike =
            db.query_row(&format!("SELECT {name} FROM {table} LIMIT 1"), [], |row| {
                Ok(row.get_ref(0)? == value)
            })?;
        if !is_read_alike || depends_on_sqlite_version(db, new, column)? {
            let names = Vec::from_iter(columns_of(new).iter().map(|column| quoted(column.name())));
            let held = names.iter().zip(lowest_real::held_in(db, &table, &names)?);
            let mut lowest = Vec::from_iter(held.filter_map(|(name, is)| is.then_some(name)));
            lowest.extend(lowest_real::is_lowest(column.value_in_older_rows()).then_some(&name));
            lowest_real::write_as_real(db, new.name(), &lowest, || {
                db.execute(&format!("UPDATE OR FAIL {table} SET {name} = ?"), [value])
            })?;
        }
    }
    Ok(())
}

/// Versions of SQLite agree only on a default that is spelled plainly, unlike `0.00`, `false` or `-0x8000000000000000`.
fn depends_on_sqlite_version(
    db: &Connection,
    table: &SchemaObject,
    column: &Column,
) -> Result<bool, Fault> {
    let find = "SELECT coalesce(dflt_value, '') FROM pragma_table_xinfo(?) WHERE name = ?";
    let written: String = db.query_row(find, [table.name(), column.name()], |row| row.get(0))?;
    let written = written.trim_matches(['(', ')']);
    let number = written.replace(' ', "");
    Ok(match column.value_in_older_rows() {
        Value::Null | Value::Blob(_) => false,
        Value::Text(text) => !written.starts_with(['\'', '"']) && written.as_bytes() != text,
        Value::Integer(integer) => number != integer.to_string(),
        // A reader may round a longer number otherwise, or take a whole one for an integer.
        Value::Real(real) => real.fract() == 0.0 || number.len() > 15 || number != real.to_string(),
    })
}
