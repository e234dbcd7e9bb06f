//! What a schema means for the order of statements: unique values, foreign keys and triggers.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use mvcc_log_format::{ObjectKind, Value};
use turso_parser::ast::{
    ColumnConstraint, CreateTableBody, ForeignKeyClause, RefAct, RefArg, SortedColumn, Stmt,
    TableConstraint, TriggerEvent,
};

use super::sql::{Spelling, is_same};
use crate::schema::{listed_name, names_in};
use crate::{CustomType, RowChange, SchemaObject, Table, parse_statement};

/// A unique constraint or index.
pub(super) struct Unique {
    /// The columns that decide it.
    slots: Vec<usize>,
    /// Whether it is on just their values. With an expression or a condition, any two rows may collide.
    is_plain: bool,
}

impl Unique {
    /// Digests of an update's old and new key, unless that is the same. Keys that any collation calls equal have one digest.
    pub(super) fn moves(&self, row: &RowChange<'_>) -> Option<[Option<i64>; 2]> {
        let [old, new] = [row.old_values()?, row.values()?].map(|values| {
            Vec::from_iter(self.slots.iter().filter_map(|&slot| values.clone().nth(slot)))
        });
        let has_moved = old.iter().zip(&new).any(|(&old, &new)| !is_same(old, new));
        has_moved.then(|| [old, new].map(|key| if self.is_plain { digest(&key) } else { Some(0) }))
    }
}

/// `None` with a NULL, which collides with nothing.
fn digest(key: &[Value<'_>]) -> Option<i64> {
    let mut hasher = DefaultHasher::new();
    for value in key {
        match *value {
            Value::Null => return None,
            Value::Integer(integer) => (integer as f64).to_bits().hash(&mut hasher),
            Value::Real(real) => (real + 0.0).to_bits().hash(&mut hasher),
            Value::Text(bytes) => {
                String::from_utf8_lossy(bytes).trim_end().to_lowercase().hash(&mut hasher)
            }
            Value::Blob(bytes) => bytes.hash(&mut hasher),
        }
    }
    Some(hasher.finish() as i64)
}

/// What undoing has to know of one table.
pub(super) struct TableRules {
    pub(super) spelling: Spelling,
    pub(super) uniques: Vec<Unique>,
}

impl TableRules {
    /// The error says why its rows cannot be put back.
    pub(super) fn new(table: &Table, objects: &[&SchemaObject]) -> Result<Self, String> {
        let name = table.name();
        let own = objects.iter().filter(|object| object.table_name().eq_ignore_ascii_case(name));
        let statements: Vec<_> =
            own.filter_map(|object| parse_statement(object.sql()?).ok()).collect();
        let definition = statements.iter().find_map(|statement| match statement {
            Stmt::CreateTable {
                body: CreateTableBody::ColumnsAndConstraints { columns, constraints, .. },
                ..
            } => Some((columns, constraints)),
            _ => None,
        });
        let (Some(stored), Some((columns, constraints))) = (table.columns(), definition) else {
            return Err(format!("the columns of table {name:?} are unknown"));
        };
        if let Some(column) =
            stored.iter().find(|column| column.custom_type() == Some(CustomType::UserDefined))
        {
            return Err(format!(
                "column {:?} of table {name:?} has a user-defined type, whose values may not be stored again as they were",
                column.name()
            ));
        }
        let names: Vec<_> =
            columns.iter().map(|column| column.col_name.as_str().to_ascii_lowercase()).collect();
        let has = |at: usize, is_it: fn(&ColumnConstraint) -> bool| {
            columns[at].constraints.iter().any(|named| is_it(&named.constraint))
        };
        let is_generated = |column: &str| {
            let at = names.iter().position(|name| name.eq_ignore_ascii_case(column));
            at.is_some_and(|at| {
                has(at, |constraint| matches!(constraint, ColumnConstraint::Generated { .. }))
            })
        };
        let slot =
            |name: &str| stored.iter().position(|column| column.name().eq_ignore_ascii_case(name));
        let unique = |listed: Vec<Option<String>>, text: &str, is_partial: bool| {
            let slots: Option<Vec<_>> = listed.iter().map(|name| slot(name.as_ref()?)).collect();
            // A custom type may call values equal that are spelled otherwise.
            match slots.filter(|slots| {
                !is_partial && slots.iter().all(|&slot| stored[slot].custom_type().is_none())
            }) {
                Some(slots) => Unique { slots, is_plain: true },
                None if names_in(text).any(|name| is_generated(&name)) => {
                    Unique { slots: (0..stored.len()).collect(), is_plain: false }
                }
                None => Unique {
                    slots: names_in(text).filter_map(|name| slot(&name)).collect(),
                    is_plain: false,
                },
            }
        };
        let listed = |columns: &[SortedColumn]| {
            columns.iter().map(|column| listed_name(&column.expr)).collect()
        };
        let mut uniques = Vec::new();
        for (at, column) in columns.iter().enumerate() {
            if has(at, |constraint| {
                matches!(
                    constraint,
                    ColumnConstraint::PrimaryKey { .. } | ColumnConstraint::Unique(_)
                )
            }) {
                uniques.push(unique(
                    vec![Some(names[at].clone())],
                    &column.col_name.to_string(),
                    false,
                ));
            }
        }
        for named in constraints {
            if let TableConstraint::PrimaryKey { columns, .. }
            | TableConstraint::Unique { columns, .. } = &named.constraint
            {
                uniques.push(unique(listed(columns), &named.to_string(), false));
            }
        }
        for statement in &statements {
            if let Stmt::CreateIndex { unique: true, columns, where_clause, .. } = statement {
                uniques.push(unique(
                    listed(columns),
                    &statement.to_string(),
                    where_clause.is_some(),
                ));
            }
        }
        let spelling = Spelling::new(table, &names, is_generated)
            .ok_or_else(|| format!("the columns of table {name:?} have every name of its rowid"))?;
        Ok(Self { spelling, uniques })
    }
}

/// A kind of statement.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Verb {
    Delete,
    Update,
    Insert,
}

/// A foreign key, between tables whose names are in lower case.
pub(super) struct Reference {
    pub(super) child: String,
    pub(super) parent: String,
    /// The statements on the parent that change the child.
    pub(super) acts_on: Vec<Verb>,
}

pub(super) fn references(objects: &[&SchemaObject]) -> Vec<Reference> {
    let mut references = Vec::new();
    for object in objects.iter().filter(|object| object.kind() == ObjectKind::Table) {
        let Some(Ok(Stmt::CreateTable {
            body: CreateTableBody::ColumnsAndConstraints { columns, constraints, .. },
            ..
        })) = object.sql().map(parse_statement)
        else {
            continue;
        };
        let of_columns =
            columns.iter().flat_map(|column| &column.constraints).filter_map(|named| match &named
                .constraint
            {
                ColumnConstraint::ForeignKey { clause, .. } => Some(clause),
                _ => None,
            });
        let of_table = constraints.iter().filter_map(|named| match &named.constraint {
            TableConstraint::ForeignKey { clause, .. } => Some(clause),
            _ => None,
        });
        references.extend(of_columns.chain(of_table).map(
            |ForeignKeyClause { tbl_name, args, .. }| {
                let acts_on = args.iter().filter_map(|argument| match argument {
                    RefArg::OnDelete(RefAct::Cascade | RefAct::SetNull | RefAct::SetDefault) => {
                        Some(Verb::Delete)
                    }
                    RefArg::OnUpdate(RefAct::Cascade | RefAct::SetNull | RefAct::SetDefault) => {
                        Some(Verb::Update)
                    }
                    _ => None,
                });
                Reference {
                    child: object.name().to_ascii_lowercase(),
                    parent: tbl_name.as_str().to_ascii_lowercase(),
                    acts_on: acts_on.collect(),
                }
            },
        ));
    }
    references
}

/// The length of each table's chain of parents among `tables`. A circle is cut anywhere.
pub(super) fn depths(tables: &[String], references: &[Reference]) -> HashMap<String, usize> {
    let mut depths: HashMap<_, _> = tables.iter().map(|table| (table.clone(), 0)).collect();
    for _ in 1..tables.len() {
        for Reference { child, parent, .. } in
            references.iter().filter(|reference| reference.child != reference.parent)
        {
            if let (Some(below), Some(depth)) =
                (depths.get(parent).map(|above| above + 1), depths.get_mut(child))
            {
                *depth = below.clamp(*depth, tables.len().max(*depth));
            }
        }
    }
    depths
}

/// The kind of statement that fires a trigger.
pub(super) fn fires_on(trigger: &SchemaObject) -> Option<Verb> {
    let Stmt::CreateTrigger { event, .. } = parse_statement(trigger.sql()?).ok()? else {
        return None;
    };
    Some(match event {
        TriggerEvent::Delete => Verb::Delete,
        TriggerEvent::Insert => Verb::Insert,
        _ => Verb::Update,
    })
}
