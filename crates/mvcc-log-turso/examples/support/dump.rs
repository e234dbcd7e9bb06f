//! Query results and whole databases as JSON.

use std::sync::Arc;

use mvcc_log_format::is_reserved_name;
use mvcc_log_turso::turso_core::{Connection, Numeric, Result, Value};
use serde_json::{Map, Value as Json, json};

/// Each row as an array.
pub(crate) fn rows(connection: &Arc<Connection>, sql: &str) -> Result<Vec<Json>> {
    let cell = |value: Value| match value {
        Value::Blob(bytes) => json!({ "blob": hex::encode(bytes) }),
        Value::Text(text) => text.as_str().into(),
        Value::Numeric(Numeric::Float(real)) => json!({ "real": format!("{:?}", f64::from(real)) }),
        Value::Numeric(Numeric::Integer(integer)) => integer.into(),
        Value::Null => Json::Null,
    };
    let found = connection.prepare(sql)?.run_collect_rows()?;
    Ok(found.into_iter().map(|row| row.into_iter().map(cell).collect()).collect())
}

/// The user's schema rows by name, and each table's rows by rowid, with the rowid first.
pub(crate) fn contents(connection: &Arc<Connection>) -> Result<Json> {
    let (mut schema, mut tables) = (Vec::new(), Map::new());
    for object in
        rows(connection, "SELECT type, name, tbl_name, sql FROM sqlite_schema ORDER BY 2")?
    {
        let Some(name) = object[1].as_str().filter(|name| !is_reserved_name(name)) else {
            continue;
        };
        if object[0] == "table" {
            let query =
                format!(r#"SELECT _rowid_, * FROM "{}" ORDER BY 1"#, name.replace('"', r#""""#));
            tables.insert(name.into(), rows(connection, &query)?.into());
        }
        schema.push(object);
    }
    Ok(json!({ "schema": schema, "tables": tables }))
}
