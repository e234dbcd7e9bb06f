//! Keeps what the user has added to a replica while the source's tables are renamed, rebuilt and dropped.
//!
//! Before a table goes, its indexes, triggers, columns and foreign keys are set aside in `_mvcc_log_aside`. Each comes
//! back once a table of that name takes it, which may be many transactions later. None is ever discarded: what is
//! still aside at a commit is named with its SQL. The user's views and tables stay where they are.

mod definition;
mod refusals;
mod renames;
mod survey;
mod values;

use mvcc_log_cdc::{ObjectKind, SchemaObject, Transaction, quoted};
use rusqlite::Connection;
use rusqlite::config::DbConfig;

pub(super) use self::definition::Definition;
pub(super) use self::refusals::remedy_for_users_index;
use self::survey::{Addition, Kind, survey};
pub(super) use self::values::Rows;
use self::values::Values;
use super::adapt::{Trial, objection};
use super::objects::{self, drop_object, is_about_the_sql, try_view};
use super::sql::select;
use crate::error::Fault;
use crate::{Event, Remedy};

/// The tables for what is set aside, made only in a replica that the user has added to.
const CREATE: &str = "
    CREATE TABLE IF NOT EXISTS _mvcc_log_aside(
        table_name TEXT NOT NULL COLLATE NOCASE, type TEXT NOT NULL, name TEXT NOT NULL COLLATE NOCASE, sql TEXT NOT NULL,
        cause TEXT, reported TEXT, UNIQUE(table_name, type, name));
    CREATE TABLE IF NOT EXISTS _mvcc_log_aside_values(
        table_name TEXT COLLATE NOCASE, column_name TEXT COLLATE NOCASE, row, value,
        PRIMARY KEY(table_name, column_name, row)) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS _mvcc_log_renamed(name TEXT NOT NULL COLLATE NOCASE, former TEXT NOT NULL COLLATE NOCASE)";

#[derive(Default)]
pub(super) struct Additions {
    /// During a change of the schema: each addition that is in place, as it is and as it is to be.
    in_place: Vec<(Addition, Addition)>,
    /// The user's columns, whose values are kept between changes of the schema.
    watched: Vec<(Addition, Values)>,
    /// The user's views that worked before this batch changed the schema; `None` if it has not.
    working_views: Option<Vec<String>>,
    /// Whether the user has never added anything, which spares each change of the schema two surveys.
    pub(super) never_had_any: bool,
    events: Vec<Event>,
}

impl Additions {
    /// Whether rows carry values of the user's, so that each source transaction has to be written by itself.
    #[inline]
    pub(super) fn has_columns(&self) -> bool {
        !self.watched.is_empty()
    }

    /// Notes the additions before a change of the schema, while the catalog still describes it.
    pub(super) fn begin_change(&mut self, db: &Connection) -> Result<(), Fault> {
        self.survey(db)?;
        if self.working_views.is_none() {
            let additions = self.in_place.iter().map(|(addition, _)| addition);
            let views =
                additions.filter(|addition| addition.kind == Kind::Object(ObjectKind::View));
            let names = views.map(|view| view.name.clone());
            self.working_views = Some(names.filter(|name| try_view(db, name).is_ok()).collect());
        }
        Ok(())
    }

    /// Rewrites the user's SQL for the renames that the transaction is about to make.
    pub(super) fn follow_renames(
        &mut self,
        db: &Connection,
        transaction: &Transaction<'_>,
    ) -> Result<(), Fault> {
        if self.in_place.is_empty() {
            return Ok(());
        }
        let renames = renames::find(db, transaction)?;
        if renames.is_empty() {
            return Ok(());
        }
        let before: Vec<_> = self.in_place.drain(..).map(|(before, _)| before).collect();
        let after = renames::follow(db, &renames, &before)?;
        self.in_place = before.into_iter().zip(after).collect();
        for (before, after) in self.in_place.iter().filter(|(before, after)| before != after) {
            if before.stands_alone() {
                objects::set_sql(db, &before.name, &after.sql)?;
            } else if let Some(place) = before.place
                && !renames.iter().any(|rename| before.is_on(&rename.from))
                && let Some(host) = objects::sql_of(db, &before.table)?
            {
                // Its own table stays as it is, and it refers to one that is renamed.
                let sql = definition::with_part(&host, place, &after.sql);
                objects::set_sql(db, &before.table, &sql)?;
            }
        }
        self.set_aside_where(db, Rows::Same, |before, after| {
            !before.stands_alone() && !before.is_part_of_table() && before != after
        })
    }

    /// Whether the user has an object of their own in the place of one that was left out.
    pub(super) fn has(&self, object: &SchemaObject) -> bool {
        let key = Some(objects::key_of(object));
        self.in_place.iter().any(|(addition, _)| addition.key() == key)
    }

    /// Whether the user has changed this table's own CREATE statement.
    pub(super) fn has_extended(&self, table: &str) -> bool {
        self.in_place
            .iter()
            .any(|(addition, _)| addition.is_part_of_table() && addition.is_on(table))
    }

    /// Sets aside what is attached to a table or view of the source's that is about to be dropped.
    pub(super) fn set_aside(
        &mut self,
        db: &Connection,
        table: &str,
        rows: Rows,
    ) -> Result<(), Fault> {
        self.set_aside_where(db, rows, |addition, _| {
            !addition.stands_alone() && addition.is_on(table)
        })
    }

    /// Sets aside the user's triggers on a table whose definition is replaced in place. Its indexes survive that.
    pub(super) fn set_triggers_aside(&mut self, db: &Connection, table: &str) -> Result<(), Fault> {
        self.set_aside_where(db, Rows::Same, |addition, _| is_trigger_on(addition, table))
    }

    /// Sets the index with this name aside, if it is the user's.
    pub(super) fn set_index_aside(&mut self, db: &Connection, name: &str) -> Result<(), Fault> {
        self.set_aside_where(db, Rows::Same, |addition, _| {
            addition.kind == Kind::Object(ObjectKind::Index) && addition.name == name
        })
    }

    /// Frees the name of an object that is new in the source.
    pub(super) fn make_room(
        &mut self,
        db: &Connection,
        object: &SchemaObject,
    ) -> Result<(), Fault> {
        let is_trigger = |kind| kind == ObjectKind::Trigger;
        let is_in_the_way = |addition: &Addition| {
            addition.key().is_some_and(|(kind, name)| {
                is_trigger(kind) == is_trigger(object.kind())
                    && name.eq_ignore_ascii_case(object.name())
            })
        };
        match self.in_place.iter().find(|(addition, _)| is_in_the_way(addition)) {
            None => Ok(()),
            Some((table, _)) if table.kind == Kind::Object(ObjectKind::Table) => {
                let cause = format!(
                    "its own table {:?} has the name of the source's {}",
                    table.name,
                    object.kind()
                );
                Err(Fault::failed(cause)
                    .at(object.table_name(), None)
                    .advise(Remedy::RenameOrExclude))
            }
            Some(_) => self.set_aside_where(db, Rows::Same, |addition, _| {
                is_in_the_way(addition)
                    || (is_trigger_on(addition, object.name())
                        && object.kind() != ObjectKind::Trigger)
            }),
        }
    }

    fn set_aside_where(
        &mut self,
        db: &Connection,
        rows: Rows,
        is_due: impl Fn(&Addition, &Addition) -> bool,
    ) -> Result<(), Fault> {
        let due: Vec<_> =
            self.in_place.extract_if(.., |(before, after)| is_due(before, after)).collect();
        for (before, after) in due {
            let Addition { kind, name, table, sql, .. } = &after;
            let mut lose =
                |cause| self.events.push(not_kept(kind.as_str(), name, table, sql, cause));
            match before.kind {
                Kind::Clauses => {
                    lose("the source's definition takes its place");
                    continue;
                }
                Kind::Column => {
                    if let Some(values) = Values::of(db, &before.table, &before.name)?
                        && !values.stash(db, &after, rows)?
                    {
                        lose(
                            "its values are lost, as the source made the table anew and no primary key tells its rows",
                        );
                    }
                }
                Kind::ForeignKey => {}
                Kind::Object(kind) => drop_object(db, kind, &before.name)?,
            }
            let put = "INSERT OR REPLACE INTO _mvcc_log_aside(table_name, type, name, sql) VALUES(?, ?, ?, ?)";
            db.execute(put, [table, kind.as_str(), name, sql])?;
        }
        Ok(())
    }

    /// Puts back what fits again after a change of the schema. The catalog has to describe the new schema by then.
    pub(super) fn bring_back(&mut self, db: &Connection) -> Result<(), Fault> {
        self.unwatch(db)?;
        if db.table_exists(None, "_mvcc_log_aside")? {
            // Indexes may be on the user's columns.
            let list = "SELECT rowid, table_name, type, name, sql FROM _mvcc_log_aside ORDER BY type <> 'column', rowid";
            let waiting: Vec<(i64, String, String, String, String)> = select(db, list, [])?;
            for (id, table, kind, name, sql) in waiting {
                match put_back(db, &table, &kind, &name, &sql)? {
                    Ok(()) => db.execute("DELETE FROM _mvcc_log_aside WHERE rowid = ?", [id])?,
                    Err(cause) => db.execute(
                        "UPDATE _mvcc_log_aside SET cause = ? WHERE rowid = ?",
                        (cause, id),
                    )?,
                };
            }
        }
        self.survey(db)?;
        self.watch(db, Rows::Same)
    }

    /// Begins to keep the values of the user's columns that are in place, while their rows are written again.
    pub(super) fn watch(&mut self, db: &Connection, rows: Rows) -> Result<(), Fault> {
        for (column, _) in
            self.in_place.iter().filter(|(addition, _)| addition.kind == Kind::Column)
        {
            if let Some(values) = Values::of(db, &column.table, &column.name)? {
                values.watch(db, self.watched.len(), rows)?;
                self.watched.push((column.clone(), values));
            }
        }
        Ok(())
    }

    /// Forgets the values whose rows have not come back, once a source transaction's rows are written.
    pub(super) fn end_transaction(&mut self, db: &Connection) -> Result<(), Fault> {
        for (Addition { name, table, sql, .. }, values) in &self.watched {
            if let lost @ 1.. = values.forget_unclaimed(db)? {
                let cause = format!(
                    "{lost} of its values are gone, as no row has their primary key any more"
                );
                self.events.push(not_kept("column", name, table, sql, &cause));
            }
        }
        Ok(())
    }

    /// Before a commit, reports once what is still aside, and which views have stopped working.
    pub(super) fn report(&mut self, db: &Connection, events: &mut Vec<Event>) -> Result<(), Fault> {
        events.append(&mut self.events);
        let Some(views) = self.working_views.take() else { return Ok(()) };
        for view in views {
            if let (Err(cause), Some(sql)) = (try_view(db, &view), objects::sql_of(db, &view)?) {
                let cause = format!("it does not work for now ({cause})");
                events.push(not_kept("view", &view, &view, &sql, &cause));
            }
        }
        if db.table_exists(None, "_mvcc_log_aside")? {
            let mark = "UPDATE _mvcc_log_aside SET reported = cause WHERE reported IS NOT cause RETURNING type, name, table_name, sql, cause";
            let marked: Vec<(String, String, String, String, String)> = select(db, mark, [])?;
            for (kind, name, table, sql, cause) in marked {
                let cause = format!("it waits in _mvcc_log_aside until it fits ({cause})");
                events.push(not_kept(&kind, &name, &table, &sql, &cause));
            }
        }
        Ok(())
    }

    /// Drops the triggers that keep the user's values, since they name tables that may be about to change.
    fn unwatch(&mut self, db: &Connection) -> Result<(), Fault> {
        (0..std::mem::take(&mut self.watched).len())
            .try_for_each(|number| Values::unwatch(db, number))
    }

    /// Lists the additions that are in place. The catalog has to describe the schema.
    fn survey(&mut self, db: &Connection) -> Result<(), Fault> {
        self.in_place.clear();
        if self.never_had_any {
            return Ok(());
        }
        self.unwatch(db)?;
        let additions = survey(db)?;
        if !additions.is_empty() {
            db.execute_batch(CREATE)?;
        }
        self.never_had_any = !db.table_exists(None, "_mvcc_log_aside")?;
        self.in_place.extend(additions.into_iter().map(|addition| (addition.clone(), addition)));
        Ok(())
    }
}

fn is_trigger_on(addition: &Addition, table: &str) -> bool {
    addition.kind == Kind::Object(ObjectKind::Trigger) && addition.is_on(table)
}

/// Makes an addition again. The inner error is why it has to stay aside.
fn put_back(
    db: &Connection,
    table: &str,
    kind: &str,
    name: &str,
    sql: &str,
) -> Result<Result<(), String>, Fault> {
    let host = objects::sql_of(db, table)?;
    let statement = match (ObjectKind::parse(kind), host) {
        (Some(ObjectKind::View), _) | (Some(_), Some(_)) => sql.to_owned(),
        (_, None) => return Ok(Err(format!("the source has no table {table:?} now"))),
        (None, Some(_)) if kind == Kind::Column.as_str() => {
            format!("ALTER TABLE {} ADD COLUMN {sql}", quoted(table))
        }
        (None, Some(host)) => {
            let extended = definition::with_constraint(&host, sql);
            return match Trial::new()?.run(&[&extended], |_| Ok(())) {
                Ok(()) => objects::set_sql(db, table, &extended).map(Ok),
                refused => Ok(refused),
            };
        }
    };
    // Otherwise SQLite takes a column that is gone, in double quotes, for a string.
    let quotes_strings = db.db_config(DbConfig::SQLITE_DBCONFIG_DQS_DDL)?;
    db.set_db_config(DbConfig::SQLITE_DBCONFIG_DQS_DDL, quotes_strings && kind != "index")?;
    let made = db.execute(&statement, []);
    db.set_db_config(DbConfig::SQLITE_DBCONFIG_DQS_DDL, quotes_strings)?;
    match made {
        Err(error)
            if is_about_the_sql(&error)
                || error.sqlite_error_code() == Some(rusqlite::ErrorCode::ConstraintViolation) =>
        {
            return Ok(Err(objection(&error)));
        }
        made => made?,
    };
    if kind == Kind::Column.as_str()
        && let Some(values) = Values::of(db, table, name)?
    {
        values.restore(db)?;
    }
    Ok(Ok(()))
}

fn not_kept(kind: &str, name: &str, table: &str, sql: &str, cause: &str) -> Event {
    let what = match kind {
        "view" => format!("view {name:?}"),
        _ if name == table || name == sql => format!("{kind} of table {table:?}"),
        _ => format!("{kind} {name:?} of table {table:?}"),
    };
    Event::NotKept { what, sql: sql.to_owned(), cause: cause.to_owned() }
}
