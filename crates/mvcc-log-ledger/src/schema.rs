//! A ledger's tables: their names, their creation, and the switch from the wide shape.

use std::fmt;

use rusqlite::Connection;

use crate::error::{Error, Obstacle, Result};
use crate::shape::{self, Columns, Shape, WIDE_COLUMNS, WIDE_MARKER, WIDE_SUFFIX};
use crate::sql;

/// A table of the main database. It displays as SQL.
#[derive(Clone, Debug)]
pub(crate) struct Table {
    pub(crate) name: String,
    sql: String,
}

impl Table {
    fn new(name: String) -> Self {
        Self { sql: sql::in_main(&name), name }
    }

    fn exists(&self, db: &Connection) -> Result<bool> {
        Ok(db.table_exists(Some("main"), &self.name)?)
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.sql)
    }
}

/// The names of one ledger's tables. `docs/ledger.md` says what each holds.
#[derive(Clone, Debug)]
pub(crate) struct Tables {
    pub(crate) records: Table,
    pub(crate) shards: Table,
    pub(crate) checkpoints: Table,
    pub(crate) verbatim: Table,
    /// Lists the tables, triggers and indexes that came with a wide ledger.
    legacy: Table,
    /// The wide table, from the switch until it is empty.
    pub(crate) wide: Table,
}

/// Where the rows are. It is read anew by every operation: another connection may have migrated,
/// or the caller may have rolled a switch back.
pub(crate) struct Layout {
    pub(crate) has_narrow: bool,
    pub(crate) wide: Option<Table>,
    pub(crate) legacy_checkpoints: Vec<Table>,
}

impl Layout {
    pub(crate) fn shape(&self) -> Shape {
        match (self.has_narrow, &self.wide) {
            (false, _) => Shape::Wide,
            (true, Some(_)) => Shape::Mixed,
            (true, None) => Shape::Narrow,
        }
    }
}

impl Tables {
    pub(crate) fn new(name: &str) -> Self {
        let table = |suffix| Table::new(format!("{name}{suffix}"));
        Self {
            records: table(""),
            shards: table("_shards"),
            checkpoints: table("_checkpoints"),
            verbatim: table("_verbatim"),
            legacy: table("_legacy"),
            wide: table(WIDE_SUFFIX),
        }
    }

    pub(crate) fn narrow(&self) -> [&Table; 5] {
        [&self.records, &self.shards, &self.checkpoints, &self.verbatim, &self.legacy]
    }

    fn shard_index(&self) -> String {
        format!("{}_by_json", self.shards.name)
    }

    pub(crate) fn layout(&self, db: &Connection) -> Result<Layout> {
        // A read makes SQLite refresh the in-memory schema that the tests below consult.
        sql::exists(db, "SELECT 1 FROM main.sqlite_schema LIMIT 1", [])?;
        if db.column_exists(Some("main"), self.records.name.as_str(), WIDE_MARKER)? {
            let checkpoints = shape::legacy_checkpoint_tables(db, &self.records.name)?;
            return Ok(Layout {
                has_narrow: false,
                wide: Some(self.records.clone()),
                legacy_checkpoints: checkpoints.into_iter().map(Table::new).collect(),
            });
        }
        let require = |table: &Table| match table.exists(db)? {
            true => Ok(()),
            false => Err(Error::Damaged(format!("the ledger's table {:?} is gone", table.name))),
        };
        self.narrow().into_iter().try_for_each(require)?;

        let mut layout = Layout { has_narrow: true, wide: None, legacy_checkpoints: Vec::new() };
        let query = format!("SELECT kind = 'wide', name FROM {} WHERE sql IS NULL", self.legacy);
        for (is_wide, name) in sql::collect(db, &query, [], |row| row.try_into())? {
            let table = Table::new(name);
            if is_wide {
                require(&table)?;
                layout.wide = Some(table);
            } else if table.exists(db)? {
                layout.legacy_checkpoints.push(table);
            }
        }
        Ok(layout)
    }

    pub(crate) fn create(&self, db: &Connection) -> Result<()> {
        self.require_free_names(db)?;
        self.create_tables(db)
    }

    fn require_free_names(&self, db: &Connection) -> Result<()> {
        let Self { shards, checkpoints, verbatim, legacy, wide, .. } = self;
        let index = self.shard_index();
        let tables = [shards, checkpoints, verbatim, legacy, wide].map(|table| &table.name);
        for name in tables.into_iter().chain([&index]) {
            if is_taken(db, name)? {
                return Err(Error::unusable(&self.records.name, Obstacle::NameTaken(name.clone())));
            }
        }
        Ok(())
    }

    fn create_tables(&self, db: &Connection) -> Result<()> {
        let Self { records, shards, checkpoints, verbatim, legacy, .. } = self;
        let (index, indexed) = (sql::in_main(&self.shard_index()), sql::quote(&shards.name));
        // The records share no column name with the wide shape, so that SQL written for that fails.
        // Not STRICT, which would close the whole file to older versions of SQLite.
        Ok(db.execute_batch(&format!(
            "CREATE TABLE {records}(
                shard INTEGER NOT NULL, shard_incarnation INTEGER NOT NULL,
                epoch INTEGER NOT NULL, key TEXT NOT NULL, digest TEXT NOT NULL,
                sequence INTEGER NOT NULL CHECK (typeof(sequence) = 'integer' AND sequence > 0),
                operation TEXT NOT NULL, durability TEXT NOT NULL, committed_at INTEGER NOT NULL,
                transaction_id TEXT, priority TEXT, opened_before INTEGER, verbatim INTEGER,
                PRIMARY KEY (shard, shard_incarnation, epoch, key)) WITHOUT ROWID;
            CREATE TABLE {shards}(id INTEGER PRIMARY KEY, json TEXT NOT NULL);
            CREATE UNIQUE INDEX {index} ON {indexed}(json);
            CREATE TABLE {checkpoints}(
                shard INTEGER NOT NULL, incarnation INTEGER NOT NULL, epoch INTEGER NOT NULL,
                sequence INTEGER NOT NULL CHECK (typeof(sequence) = 'integer' AND sequence >= 0),
                PRIMARY KEY (shard, incarnation)) WITHOUT ROWID;
            CREATE TABLE {verbatim}(id INTEGER PRIMARY KEY, receipt TEXT, scope TEXT);
            CREATE TABLE {legacy}(kind TEXT NOT NULL, name TEXT NOT NULL, sql TEXT);"
        ))?)
    }

    /// Sets the wide table aside and gives its name to an empty narrow one. No row is touched.
    pub(crate) fn switch_to_narrow(&self, db: &Connection, before: &Layout) -> Result<()> {
        let Self { records, legacy, wide, .. } = self;
        self.require_lossless_move(db)?;
        self.require_free_names(db)?;
        let attached: Vec<(String, String, String)> = sql::collect(
            db,
            "SELECT type, name, sql FROM main.sqlite_schema
             WHERE tbl_name = ?1 COLLATE NOCASE AND type IN ('index', 'trigger') AND sql NOT NULL",
            [&records.name],
            |row| row.try_into(),
        )?;
        // Moving a row is no deletion, so no trigger may fire. Indexes go with the emptied table.
        for (_, trigger, _) in attached.iter().filter(|(kind, ..)| kind == "trigger") {
            db.execute_batch(&format!("DROP TRIGGER {}", sql::in_main(trigger)))?;
        }

        // Without this pragma, the rename would point the user's views at the wide table, and they
        // would silently lose rows as those move.
        const PRAGMA: &str = "legacy_alter_table";
        let setting: bool = db.pragma_query_value(None, PRAGMA, |row| row.get(0))?;
        db.pragma_update(None, PRAGMA, true)?;
        let renamed = db
            .execute_batch(&format!("ALTER TABLE {records} RENAME TO {}", sql::quote(&wide.name)));
        db.pragma_update(None, PRAGMA, setting)?;
        renamed?;

        self.create_tables(db)?;
        let mut inherit = db.prepare(&format!("INSERT INTO {legacy} VALUES (?1, ?2, ?3)"))?;
        inherit.execute(("wide", &wide.name, None::<&str>))?;
        for table in &before.legacy_checkpoints {
            inherit.execute(("checkpoint", &table.name, None::<&str>))?;
        }
        for object in attached {
            inherit.execute(object)?;
        }
        Ok(())
    }

    fn require_lossless_move(&self, db: &Connection) -> Result<()> {
        let name = &self.records.name;
        let columns = Columns::of(db, name)?.all;
        if let Some(extra) = columns.iter().find(|name| !WIDE_COLUMNS.contains(&name.as_str())) {
            return Err(Error::unusable(name, Obstacle::ExtraColumn(extra.clone())));
        }
        let children: Vec<String> = sql::collect(
            db,
            "SELECT child.name
             FROM main.sqlite_schema child, pragma_foreign_key_list(child.name, 'main') reference
             WHERE child.type = 'table' AND child.rootpage > 0
               AND reference.\"table\" = ?1 COLLATE NOCASE",
            [name],
            |row| row.get(0),
        )?;
        match children.first() {
            Some(child) => Err(Error::unusable(name, Obstacle::ReferencedBy(child.clone()))),
            None => Ok(()),
        }
    }

    pub(crate) fn drop_wide_if_empty(&self, db: &Connection) -> Result<()> {
        let Self { wide, legacy, .. } = self;
        if !sql::exists(db, &format!("SELECT 1 FROM {wide}"), [])? {
            db.execute_batch(&format!(
                "DROP TABLE {wide}; DELETE FROM {legacy} WHERE kind = 'wide'"
            ))?;
        }
        Ok(())
    }

    /// The definitions of the triggers and indexes that the wide table had at the switch.
    pub(crate) fn retired_objects(&self, db: &Connection) -> Result<Vec<String>> {
        let query = format!("SELECT sql FROM {} WHERE sql NOT NULL", self.legacy);
        sql::collect(db, &query, [], |row| row.get(0))
    }
}

/// Whether a table, view or index has this name.
pub(crate) fn is_taken(db: &Connection, name: &str) -> Result<bool> {
    let query =
        "SELECT 1 FROM main.sqlite_schema WHERE name = ?1 COLLATE NOCASE AND type != 'trigger'";
    sql::exists(db, query, [name])
}
