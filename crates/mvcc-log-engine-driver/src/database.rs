//! Opening a database, and reading it out.

use std::sync::Arc;

use anyhow::Result;
use clap::Args;
use serde_json::{Value as Json, json};
use turso_core::{
    Connection, Database, DatabaseOpts, EncryptionKey, EncryptionOpts, Numeric, OpenOptions,
    PlatformIO, SqliteDialect, Value,
};

const USER_OBJECTS: &str = "SELECT type, name, tbl_name, sql FROM sqlite_schema
    WHERE name NOT GLOB 'sqlite_*' AND name NOT GLOB '__turso_internal_*' AND name NOT GLOB 'turso_sync_*'
    AND name NOT IN ('turso_cdc', 'turso_cdc_version') ORDER BY name";

#[derive(Args)]
pub(crate) struct Files {
    pub(crate) path: String,
    #[arg(long, requires = "key")]
    pub(crate) cipher: Option<String>,
    /// A test key, in hex.
    #[arg(long, requires = "cipher")]
    key: Option<String>,
    /// Let commits go on during checkpoints.
    #[arg(long)]
    passive: bool,
}

impl Files {
    pub(crate) fn key(&self) -> Result<Option<EncryptionKey>> {
        Ok(match &self.key {
            Some(hex) => Some(EncryptionKey::from_hex_string(hex)?),
            None => None,
        })
    }

    /// The database is leaked, as are its connections: closing them could checkpoint the log away.
    pub(crate) fn open(&self) -> Result<Arc<Database>> {
        let experimental =
            DatabaseOpts::new().with_generated_columns(true).with_vacuum(true).with_views(true);
        let experimental = experimental.with_experimental_mvcc_passive_checkpoint(self.passive);
        let mut options = OpenOptions::new(Arc::new(SqliteDialect))
            .db_opts(experimental.with_custom_types(true).with_encryption(self.key.is_some()));
        if let (Some(cipher), Some(key)) = (&self.cipher, &self.key) {
            options =
                options.encryption(EncryptionOpts { cipher: cipher.clone(), hexkey: key.clone() });
        }
        Ok(leaked(Database::open(Arc::new(PlatformIO::new()?), &self.path, options)?))
    }

    pub(crate) fn connect(
        &self,
        database: &Arc<Database>,
        portable: bool,
    ) -> Result<Arc<Connection>> {
        let connection = leaked(database.connect_with_encryption(self.key()?)?);
        connection.set_portable_logical_changes_enabled(portable);
        Ok(connection)
    }

    pub(crate) fn dump(&self) -> Result<()> {
        dump(&self.connect(&self.open()?, false)?)
    }
}

/// Prints the user's objects and rows on one line.
pub(crate) fn dump(connection: &Arc<Connection>) -> Result<()> {
    let schema = query(connection, USER_OBJECTS)?;
    let mut tables = json!({});
    for name in
        schema.iter().filter(|object| object[0] == "table").filter_map(|table| table[1].as_str())
    {
        let select =
            format!("SELECT _rowid_, * FROM \"{}\" ORDER BY _rowid_", name.replace('"', "\"\""));
        tables[name] = query(connection, &select)?.into();
    }
    println!("{}", json!({ "schema": schema, "tables": tables }));
    Ok(())
}

fn leaked<T>(shared: Arc<T>) -> Arc<T> {
    std::mem::forget(shared.clone());
    shared
}

pub(crate) fn query(connection: &Arc<Connection>, sql: &str) -> Result<Vec<Json>> {
    let cell = |value: Value| match value {
        Value::Blob(bytes) => json!({ "blob": hex::encode(bytes) }),
        Value::Text(text) => text.as_str().into(),
        Value::Numeric(Numeric::Float(real)) => json!({ "real": format!("{:?}", f64::from(real)) }),
        Value::Numeric(Numeric::Integer(integer)) => integer.into(),
        Value::Null => Json::Null,
    };
    Ok(connection
        .prepare(sql)?
        .run_collect_rows()?
        .into_iter()
        .map(|row| row.into_iter().map(cell).collect())
        .collect())
}
