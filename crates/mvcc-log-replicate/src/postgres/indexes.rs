//! Copies of the source's indexes. None is unique: the source enforces that, under collations of its own.

use mvcc_log_cdc::{ObjectKind, SchemaObject, parse_statement, quoted};
use turso_parser::ast::{
    ColumnConstraint, CreateTableBody, Expr, Literal, Name, SortedColumn, Stmt, TableConstraint,
};

use super::layout::NAME_LIMIT;
use super::link::Link;
use crate::Event;
use crate::error::Fault;
use crate::net::with_hash;

/// The name of each copy starts with this.
const INDEX: &str = "_mvcc_log_index_";

/// Drops the copies that `objects` no longer call for, and makes those that are missing. Only the objects
/// named in `changed` get a warning if they are left out, since the others have had theirs.
pub(super) fn sync(
    link: &mut Link,
    objects: &[SchemaObject],
    changed: &[String],
) -> Result<(), Fault> {
    let list = format!(
        "SELECT i.relname::text, t.relname::text,
             ARRAY(SELECT attname::text FROM unnest(indkey) WITH ORDINALITY k(number, place)
                   JOIN pg_attribute ON (attrelid, attnum) = (indrelid, number) ORDER BY place)
         FROM pg_index JOIN pg_class i ON i.oid = indexrelid JOIN pg_class t ON t.oid = indrelid
         WHERE i.relnamespace = $1::text::regnamespace AND starts_with(i.relname, '{INDEX}')"
    );
    let mut wanted: Vec<(&SchemaObject, (String, Vec<String>))> = Vec::new();
    let warning = |object: &SchemaObject, cause: &str| {
        let part = (object.kind() == ObjectKind::Table).then(|| "an index for a constraint".into());
        let (kind, name, cause) = (object.kind(), object.name().into(), cause.into());
        changed.contains(&name).then_some(Event::LeftOut { kind, name, part, cause })
    };
    for object in objects.iter().filter(|_| link.mapping.has_indexes) {
        let is_its = |other: &&SchemaObject| other.name().eq_ignore_ascii_case(object.table_name());
        let Some(table) = objects.iter().filter(is_its).find_map(SchemaObject::table) else {
            continue;
        };
        let layout = link.layout(table)?;
        let field = |name: &String| {
            let slot =
                table.columns()?.iter().position(|one| one.name().eq_ignore_ascii_case(name))?;
            Some(layout.stored()[slot].name.clone())
        };
        for columns in indexed_columns(object) {
            match columns.and_then(|names| names.iter().map(field).collect::<Option<Vec<_>>>()) {
                Some(fields) if fields == [layout.key_name()] => {}
                Some(fields) => {
                    let index = (layout.name.clone(), fields);
                    if !wanted.iter().any(|(_, other)| *other == index) {
                        wanted.push((object, index));
                    }
                }
                None => {
                    let cause = "PostgreSQL gets only B-tree indexes on stored columns";
                    link.report.events.extend(warning(object, cause));
                }
            }
        }
    }
    let mut taken = Vec::new();
    for row in link.query(&list, &[&quoted(&link.address.schema)])? {
        let (name, held): (String, _) = (row.try_get(0)?, (row.try_get(1)?, row.try_get(2)?));
        match wanted.iter().position(|(_, index)| *index == held) {
            Some(at) => {
                wanted.remove(at);
                taken.push(name);
            }
            None => link.run(&format!("DROP INDEX {}", link.qualified(&name)))?,
        }
    }
    for (object, (table, columns)) in wanted {
        let columns = columns.iter().map(|name| quoted(name)).collect::<Vec<_>>().join(", ");
        let on = format!("{} ({columns})", link.qualified(&table));
        // A copy keeps its name through a rename, so that name may be taken.
        let mut name =
            with_hash(&format!("{INDEX}{}", object.name().replace('\0', "")), &on, NAME_LIMIT);
        while taken.contains(&name) {
            name = with_hash(INDEX, &name, NAME_LIMIT);
        }
        if let Err(fault) =
            link.attempt(|link| link.run(&format!("CREATE INDEX {} ON {on}", quoted(&name))))?
        {
            link.report.events.extend(warning(object, fault.cause()));
        }
    }
    Ok(())
}

/// The columns of an index, or of each of a table's key and unique constraints; `None` for more than columns.
fn indexed_columns(object: &SchemaObject) -> Vec<Option<Vec<String>>> {
    let names = |listed: &[SortedColumn]| listed.iter().map(|one| column_name(&one.expr)).collect();
    match object.sql().map(parse_statement) {
        Some(Ok(Stmt::CreateIndex { using: None, columns, .. })) => vec![names(&columns)],
        Some(Ok(Stmt::CreateTable {
            body: CreateTableBody::ColumnsAndConstraints { columns, constraints, .. },
            ..
        })) => {
            let of_columns = columns.iter().filter(|column| {
                column.constraints.iter().any(|named| {
                    matches!(
                        named.constraint,
                        ColumnConstraint::PrimaryKey { .. } | ColumnConstraint::Unique(_)
                    )
                })
            });
            let of_table = constraints.iter().filter_map(|named| match &named.constraint {
                TableConstraint::PrimaryKey { columns, .. }
                | TableConstraint::Unique { columns, .. } => Some(names(columns)),
                _ => None,
            });
            of_columns
                .map(|one| Some(vec![one.col_name.as_str().to_owned()]))
                .chain(of_table)
                .collect()
        }
        Some(_) if object.kind() == ObjectKind::Index => vec![None],
        _ => Vec::new(),
    }
}

fn column_name(expression: &Expr) -> Option<String> {
    match expression {
        Expr::Id(name) | Expr::Name(name) => Some(name.as_str().to_owned()),
        Expr::Literal(Literal::String(text)) => Some(Name::from_string(text).as_str().to_owned()),
        Expr::Collate(inner, _) => column_name(inner),
        _ => None,
    }
}
