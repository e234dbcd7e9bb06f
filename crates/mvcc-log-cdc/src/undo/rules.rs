//! What a schema means for the order of statements: unique values, foreign keys and triggers.

use std::collections::HashMap;

use mvcc_log_format::ObjectKind;
use turso_parser::ast::{ColumnConstraint, RefAct, RefArg, Stmt, TriggerCmd, TriggerEvent};

use super::sql::Spelling;
use crate::row::is_same;
use crate::schema::{TableDefinition, listed_name, lower_case, names_in};
use crate::state::digest;
use crate::{CustomType, RowChange, SchemaObject, Table, parse_statement};

/// A unique constraint or index.
pub(super) struct Unique {
    /// The columns that decide it.
    slots: Vec<usize>,
    /// Whether it is on just their values. With an expression or a condition, any two rows may collide.
    is_plain: bool,
}

impl Unique {
    /// The digests of an update's old and new key; `None` if the key has not changed. A key with a NULL has no digest.
    pub(super) fn moves(&self, row: &RowChange<'_>) -> Option<[Option<i64>; 2]> {
        let [old, new] = [row.old_values()?, row.values()?].map(|values| {
            Vec::from_iter(self.slots.iter().filter_map(|&slot| values.clone().nth(slot)))
        });
        let has_moved = old.iter().zip(&new).any(|(&old, &new)| !is_same(old, new));
        has_moved.then(|| [old, new].map(|key| if self.is_plain { digest(key) } else { Some(0) }))
    }
}

/// What undoing has to know of one table.
pub(super) struct TableRules {
    pub(super) spelling: Spelling,
    pub(super) uniques: Vec<Unique>,
}

impl TableRules {
    /// The error says why its rows cannot be put back.
    pub(super) fn new(
        table: &Table,
        objects: &[SchemaObject],
        overwrite: bool,
    ) -> Result<Self, String> {
        let name = table.name();
        let own = objects.iter().filter(|object| object.table_name().eq_ignore_ascii_case(name));
        let statements = own.filter_map(|object| object.sql());
        let definition = statements.clone().find_map(TableDefinition::parse);
        let (Some(stored), Some(definition)) = (table.columns(), definition) else {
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
        let names =
            Vec::from_iter(definition.columns.iter().map(|column| lower_case(&column.col_name)));
        let is_generated = |column: &str| {
            definition.column_constraints().any(|(name, constraint)| {
                matches!(constraint, ColumnConstraint::Generated { .. })
                    && name.as_str().eq_ignore_ascii_case(column)
            })
        };
        // `listed` is `None` for an expression, or for an index with a condition.
        let unique = |listed: Option<Vec<String>>, text: &str| {
            let slots: Option<Vec<_>> =
                listed.and_then(|names| names.iter().map(|name| table.slot_of(name)).collect());
            // A custom type may call values equal that are spelled otherwise.
            let is_built_in = |&slot: &usize| stored[slot].custom_type().is_none();
            if let Some(slots) = slots.filter(|slots| slots.iter().all(is_built_in)) {
                return Unique { slots, is_plain: true };
            }
            let slots = match names_in(text).any(|name| is_generated(&name)) {
                true => (0..stored.len()).collect(),
                false => names_in(text).filter_map(|name| table.slot_of(&name)).collect(),
            };
            Unique { slots, is_plain: false }
        };
        let mut uniques = Vec::from_iter(
            definition.unique_sets().map(|set| unique(set.columns, &set.sql.to_string())),
        );
        for statement in statements.clone().filter_map(|sql| parse_statement(sql).ok()) {
            if let Stmt::CreateIndex { unique: true, columns, where_clause, .. } = &statement {
                let listed: Option<_> =
                    columns.iter().map(|column| listed_name(&column.expr)).collect();
                let listed = listed.filter(|_| where_clause.is_none());
                uniques.push(unique(listed, &statement.to_string()));
            }
        }
        let words = Vec::from_iter(statements.flat_map(names_in));
        let spelling = Spelling::new(table, &names, &words, is_generated, overwrite)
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

pub(super) fn references(objects: &[SchemaObject]) -> Vec<Reference> {
    let changes_child =
        |action: &RefAct| matches!(action, RefAct::Cascade | RefAct::SetNull | RefAct::SetDefault);
    let mut references = Vec::new();
    for object in objects.iter().filter(|object| object.kind() == ObjectKind::Table) {
        let Some(definition) = object.sql().and_then(TableDefinition::parse) else { continue };
        for (_, clause) in definition.foreign_keys() {
            let acts_on = clause.args.iter().filter_map(|argument| match argument {
                RefArg::OnDelete(action) if changes_child(action) => Some(Verb::Delete),
                RefArg::OnUpdate(action) if changes_child(action) => Some(Verb::Update),
                _ => None,
            });
            references.push(Reference {
                child: object.name().to_ascii_lowercase(),
                parent: lower_case(&clause.tbl_name),
                acts_on: acts_on.collect(),
            });
        }
    }
    references
}

/// The length of each table's chain of parents among `tables`. A circle is cut anywhere.
pub(super) fn depths(tables: &[String], references: &[Reference]) -> HashMap<String, usize> {
    let mut depths: HashMap<_, _> = tables.iter().map(|table| (table.clone(), 0)).collect();
    for _ in 1..tables.len() {
        for Reference { child, parent, .. } in references.iter().filter(|it| it.child != it.parent)
        {
            if let Some(&above) = depths.get(parent)
                && let Some(depth) = depths.get_mut(child)
            {
                *depth = (above + 1).min(tables.len()).max(*depth);
            }
        }
    }
    depths
}

/// How much of a trigger writes to virtual tables, as one that keeps a full-text index does.
pub(super) enum VirtualPart {
    Nothing,
    /// The statement for a trigger of the same name that does only that.
    Some(String),
    All,
}

pub(super) fn virtual_part(trigger: &SchemaObject, objects: &[SchemaObject]) -> VirtualPart {
    let Some(Ok(mut statement)) = trigger.sql().map(parse_statement) else {
        return VirtualPart::Nothing;
    };
    let Stmt::CreateTrigger { commands, .. } = &mut statement else { return VirtualPart::Nothing };
    let count = commands.len();
    commands.retain(|command| match command {
        TriggerCmd::Insert { tbl_name, .. }
        | TriggerCmd::Update { tbl_name, .. }
        | TriggerCmd::Delete { tbl_name, .. } => objects
            .iter()
            .any(|it| it.is_virtual_table() && it.name().eq_ignore_ascii_case(tbl_name.as_str())),
        TriggerCmd::Select(_) => false,
    });
    match commands.len() {
        0 => VirtualPart::Nothing,
        kept if kept == count => VirtualPart::All,
        _ => VirtualPart::Some(statement.to_string()),
    }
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

#[cfg(test)]
mod tests {
    use mvcc_log_history::SchemaEntry;

    use super::*;
    use crate::{Rowid, TableId};

    /// The engine prints a default so after `ADD COLUMN u uuid`.
    #[test]
    fn a_default_without_its_parentheses_hides_no_cascade() {
        let sql = "CREATE TABLE child (p INT REFERENCES parent ON DELETE CASCADE, u uuid DEFAULT uuid4_str ()) STRICT";
        let objects = [SchemaObject::from(SchemaEntry {
            rowid: Rowid(1),
            kind: ObjectKind::Table,
            name: "child".into(),
            table_name: "child".into(),
            root_page: 2,
            sql: Some(sql.into()),
        })];
        let found =
            Vec::from_iter(references(&objects).into_iter().map(|it| (it.parent, it.acts_on)));
        assert_eq!(found, [("parent".to_owned(), vec![Verb::Delete])]);
        let table = Table::parse(TableId::SCHEMA, "child", sql).unwrap();
        assert_eq!(TableRules::new(&table, &objects, false).err(), None);
    }
}
