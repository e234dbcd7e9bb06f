//! Makes Turso's SQL fit for SQLite. SQL that SQLite takes with the same meaning is kept as it is.
//!
//! SQLite itself is the judge: statements are tried in an empty database in memory.

use mvcc_log_cdc::{Column, CustomType, ObjectKind, SchemaObject, Table, Value, parse_statement};
use rusqlite::Connection;
use turso_parser::ast::{
    ColumnConstraint, ColumnDefinition, CreateTableBody, GeneratedColumnType,
    NamedColumnConstraint, NamedTableConstraint, QualifiedName, SortedColumn, Stmt,
    TableConstraint, TableOptions, Type,
};
use turso_parser::token::TokenType;

use super::oldest;
use super::spelling::respelled;
use super::sql::words;
use crate::error::Fault;
use crate::{Event, Remedy};

const STRICT_TYPES: [&str; 6] = ["ANY", "BLOB", "INT", "INTEGER", "REAL", "TEXT"];

pub(super) struct Adapted {
    pub(super) sql: String,
    /// What was left out.
    pub(super) events: Vec<Event>,
}

/// An empty database in which statements are tried and taken back.
pub(super) struct Trial(Connection);

impl Trial {
    pub(super) fn new() -> Result<Self, Fault> {
        Ok(Self(Connection::open_in_memory()?))
    }

    /// Runs the statements, calls `look`, and rolls back. The error is SQLite's objection.
    pub(super) fn run<T>(
        &self,
        statements: &[&str],
        look: impl FnOnce(&Connection) -> rusqlite::Result<T>,
    ) -> Result<T, String> {
        let attempt = || {
            let transaction = self.0.unchecked_transaction()?;
            statements.iter().try_for_each(|sql| transaction.execute(sql, []).map(drop))?;
            look(&transaction)
        };
        attempt().map_err(|error| objection(&error))
    }

    pub(super) fn table(&self, object: &SchemaObject, table: &Table) -> Result<Adapted, Fault> {
        let sql = &respelled(object);
        let unusable = |cause: String| {
            Fault::failed(format_args!("SQLite cannot hold table {:?}: {cause}", object.name()))
                .at(object.name(), None)
                .advise(Remedy::Exclude)
        };
        let Ok(Stmt::CreateTable {
            tbl_name,
            body: CreateTableBody::ColumnsAndConstraints { columns, constraints, options },
            ..
        }) = parse_statement(sql)
        else {
            return Err(unusable("its SQL is not understood".into()));
        };
        if self.judge(sql, table).is_ok() {
            return Ok(Adapted { sql: sql.to_owned(), events: Vec::new() });
        }
        let mut draft = Draft {
            trial: self,
            object,
            table,
            name: tbl_name,
            columns: Vec::new(),
            constraints: Vec::new(),
            options: TableOptions { strict_text: None, ..options.clone() },
            incompatible: Vec::new(),
            events: Vec::new(),
        };
        draft.build(columns, constraints, options).map_err(unusable)?;
        Ok(Adapted { sql: draft.sql(), events: draft.events })
    }

    /// SQLite has to take the statement, and to agree on whether the key is the rowid.
    fn judge(&self, sql: &str, table: &Table) -> Result<(), String> {
        oldest::check(sql)?;
        let computes = "SELECT 1 FROM pragma_table_xinfo(?) WHERE hidden = 3";
        let has_alias = "SELECT EXISTS(SELECT 1 FROM pragma_table_info(?1) WHERE pk)
                         AND NOT EXISTS(SELECT 1 FROM pragma_index_list(?1) WHERE origin = 'pk')";
        let (has_alias, computes): (bool, bool) = self.run(&[sql], |db| {
            let has_alias = db.query_row(has_alias, [table.name()], |row| row.get(0))?;
            Ok((has_alias, db.prepare(computes)?.exists([table.name()])?))
        })?;
        if computes {
            Err("the column gets the values that the source has computed".into())
        } else if has_alias == table.rowid_alias().is_some() {
            Ok(())
        } else {
            Err("SQLite would treat the key otherwise".into())
        }
    }
}

/// The replica's SQL for an index, view or trigger. An index loses the clauses that only Turso has.
pub(super) fn non_table(object: &SchemaObject) -> Adapted {
    let sql = &respelled(object);
    let mut events = Vec::new();
    if let Ok(mut statement) = parse_statement(sql)
        && let Stmt::CreateIndex { columns, .. } = &mut statement
        && drop_null_orders(columns, object, &mut events)
    {
        return Adapted { sql: statement.to_string(), events };
    }
    Adapted { sql: sql.to_owned(), events }
}

/// Whether `sql` creates this very index, view or trigger, in a form that SQLite has too.
pub(super) fn creates(sql: &str, object: &SchemaObject) -> bool {
    let (kind, name) = match parse_statement(sql) {
        Ok(Stmt::CreateIndex { idx_name, using: None, .. }) => (ObjectKind::Index, idx_name),
        Ok(Stmt::CreateView { view_name, temporary: false, .. }) => (ObjectKind::View, view_name),
        Ok(Stmt::CreateTrigger { trigger_name, temporary: false, .. }) => {
            (ObjectKind::Trigger, trigger_name)
        }
        _ => return false,
    };
    kind == object.kind() && name.name.as_str().eq_ignore_ascii_case(object.name())
}

pub(super) fn objection(error: &rusqlite::Error) -> String {
    match error {
        rusqlite::Error::SqlInputError { msg, .. } => msg.clone(),
        other => other.to_string(),
    }
}

pub(super) fn left_out(object: &SchemaObject, part: Option<String>, cause: String) -> Event {
    Event::LeftOut { kind: object.kind(), name: object.name().to_owned(), part, cause }
}

fn drop_null_orders(
    columns: &mut [SortedColumn],
    object: &SchemaObject,
    events: &mut Vec<Event>,
) -> bool {
    let dropped = columns.iter_mut().filter_map(|column| column.nulls.take()).count() > 0;
    if dropped {
        let cause = "SQLite has no such order in an index".into();
        events.push(left_out(object, Some("NULLS FIRST/LAST".into()), cause));
    }
    dropped
}

/// A table that starts from its stored columns and key, and gains each further clause that SQLite takes.
struct Draft<'a> {
    trial: &'a Trial,
    object: &'a SchemaObject,
    table: &'a Table,
    name: QualifiedName,
    /// `None` for a virtual column that is not in yet.
    columns: Vec<Option<ColumnDefinition>>,
    constraints: Vec<NamedTableConstraint>,
    options: TableOptions,
    events: Vec<Event>,
    /// The columns, in lower case, that SQLite would compare or compute with otherwise than Turso.
    incompatible: Vec<String>,
}

impl Draft<'_> {
    fn build(
        &mut self,
        columns: Vec<ColumnDefinition>,
        mut constraints: Vec<NamedTableConstraint>,
        options: TableOptions,
    ) -> Result<(), String> {
        for constraint in &mut constraints {
            if let TableConstraint::PrimaryKey { columns, .. }
            | TableConstraint::Unique { columns, .. } = &mut constraint.constraint
            {
                drop_null_orders(columns, self.object, &mut self.events);
            }
            if let TableConstraint::PrimaryKey { auto_increment, .. } = &mut constraint.constraint {
                self.fix_autoincrement(auto_increment);
            }
        }
        let (keys, constraints): (Vec<_>, Vec<_>) = constraints
            .into_iter()
            .partition(|named| matches!(named.constraint, TableConstraint::PrimaryKey { .. }));
        self.constraints = keys.into_iter().map(without_collations_unknown_to_sqlite).collect();
        let mut cores = Vec::new();
        let mut clauses = Vec::new();
        for mut column in columns {
            let is_core = |named: &NamedColumnConstraint| {
                matches!(
                    named.constraint,
                    ColumnConstraint::PrimaryKey { .. }
                        | ColumnConstraint::Generated {
                            typ: None | Some(GeneratedColumnType::Virtual),
                            ..
                        }
                )
            };
            let others: Vec<_>;
            (column.constraints, others) =
                std::mem::take(&mut column.constraints).into_iter().partition(is_core);
            for named in &mut column.constraints {
                if let ColumnConstraint::PrimaryKey { auto_increment, .. } = &mut named.constraint {
                    self.fix_autoincrement(auto_increment);
                }
            }
            let mut all_stored = self.table.columns().unwrap_or_default().iter();
            let stored = all_stored.find(|stored| stored.name() == column.col_name.as_str());
            let is_opaque = |stored: &Column| {
                stored.has_stored_form() || stored.custom_type() == Some(CustomType::UserDefined)
            };
            let is_localised = |named: &NamedColumnConstraint| matches!(&named.constraint, ColumnConstraint::Collate { collation_name } if !is_known_collation(collation_name.as_str()));
            // Only a STRICT table has custom types, and there every other type is one of SQLite's.
            let is_computed_as_custom = stored.is_none()
                && options.contains_strict()
                && column.col_type.as_ref().is_some_and(|declared| {
                    declared.is_array()
                        || !STRICT_TYPES.iter().any(|name| declared.name.eq_ignore_ascii_case(name))
                });
            if stored.is_some_and(is_opaque)
                || others.iter().any(is_localised)
                || is_computed_as_custom
            {
                self.incompatible.push(column.col_name.as_str().to_ascii_lowercase());
            }
            self.fix_type(&mut column, stored);
            let is_stored = stored.is_some();
            self.columns.push(is_stored.then(|| column.clone()));
            clauses.extend(others.into_iter().map(|clause| (cores.len(), clause)));
            cores.push(column);
        }
        self.trial.judge(&self.sql(), self.table)?;
        self.add_virtual_columns(&cores);
        for (slot, clause) in clauses {
            let Some(column) = &mut self.columns[slot] else { continue };
            let part = format!("{} {clause}", column.col_name);
            let is_check = matches!(clause.constraint, ColumnConstraint::Check { .. });
            column.constraints.push(clause);
            self.keep_or_undo(part, is_check, |draft| {
                draft.columns[slot].as_mut().and_then(|column| column.constraints.pop());
            });
        }
        for constraint in constraints {
            let part = constraint.to_string();
            let is_check = matches!(constraint.constraint, TableConstraint::Check { .. });
            self.constraints.push(constraint);
            self.keep_or_undo(part, is_check, |draft| drop(draft.constraints.pop()));
        }
        self.options = options;
        self.keep_or_undo("STRICT".into(), false, |draft| {
            draft.columns.iter_mut().flatten().for_each(keep_values_without_strict);
            draft.options.strict_text = None;
        });
        Ok(())
    }

    /// A virtual column may use one that stands after it, so go round until no more can be added.
    fn add_virtual_columns(&mut self, cores: &[ColumnDefinition]) {
        let mut objections = Vec::new();
        loop {
            let missing: Vec<usize> =
                (0..cores.len()).filter(|&slot| self.columns[slot].is_none()).collect();
            objections.clear();
            for &slot in &missing {
                self.columns[slot] = Some(cores[slot].clone());
                if let Err(cause) = self.judge(Some(&cores[slot].to_string())) {
                    self.columns[slot] = None;
                    objections.push(left_out(self.object, Some(cores[slot].to_string()), cause));
                }
            }
            if objections.len() == missing.len() {
                return self.events.append(&mut objections);
            }
        }
    }

    /// `expression` is the text of the latest clause, if that computes something from the columns.
    fn judge(&self, expression: Option<&str>) -> Result<(), String> {
        let mut words = words(expression.unwrap_or_default());
        words.retain(|(kind, _)| *kind != TokenType::TK_STRING);
        match words.iter().find(|(_, word)| self.incompatible.contains(word)) {
            Some((_, column)) => {
                Err(format!("SQLite lacks the type or collation of column {column:?}"))
            }
            None => self.trial.judge(&self.sql(), self.table),
        }
    }

    fn keep_or_undo(&mut self, part: String, is_check: bool, undo: impl FnOnce(&mut Self)) {
        if let Err(cause) = self.judge(is_check.then_some(&part)) {
            undo(self);
            self.events.push(left_out(self.object, Some(part), cause));
        }
    }

    fn fix_autoincrement(&mut self, auto_increment: &mut bool) {
        if self.table.rowid_alias().is_none() && std::mem::take(auto_increment) {
            let cause = "SQLite has it only on an INTEGER PRIMARY KEY".into();
            self.events.push(left_out(self.object, Some("AUTOINCREMENT".into()), cause));
        }
    }

    /// SQLite has no custom types or arrays, and its own rule for which spellings of INTEGER make a key the rowid.
    fn fix_type(&mut self, column: &mut ColumnDefinition, stored: Option<&Column>) {
        let Some(declared) = &column.col_type else { return };
        let is_key = matches!((self.table.key(), self.table.columns()), (&[key], Some(columns)) if columns[key].name() == column.col_name.as_str());
        let is_integer =
            declared.name.trim_matches(['"', '\'', '`', '[', ']']).eq_ignore_ascii_case("INTEGER");
        let name = match stored.and_then(type_of_selected_values) {
            _ if is_key && self.table.rowid_alias().is_some() => "INTEGER",
            Some(name) => name,
            None if declared.is_array() => "BLOB",
            None if is_key && is_integer => "INT",
            None => return,
        };
        let plain = Type { name: name.into(), size: None, array_dimensions: 0 };
        if !declared.to_string().eq_ignore_ascii_case(name) {
            let cause = format!("SQLite would read that type otherwise, so it is {name}");
            let part = format!("{} {declared}", column.col_name);
            self.events.push(left_out(self.object, Some(part), cause));
            column.col_type = Some(plain);
        }
    }

    fn sql(&self) -> String {
        let body = CreateTableBody::ColumnsAndConstraints {
            columns: self.columns.iter().flatten().cloned().collect(),
            constraints: self.constraints.clone(),
            options: self.options.clone(),
        };
        Stmt::CreateTable {
            temporary: false,
            if_not_exists: false,
            tbl_name: self.name.clone(),
            body,
        }
        .to_string()
    }
}

/// The type under which a STRICT table keeps the values of a custom type or an array as they are.
fn type_of_selected_values(column: &Column) -> Option<&'static str> {
    let name = match column.custom_type() {
        _ if column.array_dimensions() > 0 => "TEXT",
        Some(CustomType::Bigint | CustomType::Boolean | CustomType::Smallint) => "INT",
        Some(CustomType::Bytea) => "BLOB",
        Some(CustomType::UserDefined) => "ANY",
        Some(_) => "TEXT",
        None => return None,
    };
    // The engine gives older rows the default as it is written, of whatever class.
    match (name, column.value_in_older_rows()) {
        (_, Value::Null)
        | ("TEXT", Value::Text(_))
        | ("INT", Value::Integer(_))
        | ("BLOB", Value::Blob(_)) => Some(name),
        _ => Some("ANY"),
    }
}

/// Outside a STRICT table, ANY would make a number of `'007'`.
pub(super) fn keep_values_without_strict(column: &mut ColumnDefinition) {
    column.col_type.take_if(|declared| declared.name.eq_ignore_ascii_case("ANY"));
}

fn is_known_collation(name: &str) -> bool {
    ["binary", "nocase", "rtrim"].iter().any(|known| name.eq_ignore_ascii_case(known))
}

/// Comparing bytes never makes two keys equal that the source keeps apart.
fn without_collations_unknown_to_sqlite(mut key: NamedTableConstraint) -> NamedTableConstraint {
    if let TableConstraint::PrimaryKey { columns, .. } = &mut key.constraint {
        for column in columns {
            if let turso_parser::ast::Expr::Collate(inner, name) = &*column.expr
                && !is_known_collation(name.as_str())
            {
                column.expr = inner.clone();
            }
        }
    }
    key
}
