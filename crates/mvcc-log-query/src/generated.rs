//! Works out a row's virtual columns, by storing it in a table that has the same ones.

use mvcc_log_cdc::{Value, quoted};
use rusqlite::{Connection, params_from_iter};

use crate::shape::{Origin, Shape};
use crate::{from_sqlite, open_sqlite, to_sqlite};

pub(crate) struct Generator {
    sqlite: Connection,
    insert: String,
    select: String,
}

impl Generator {
    pub(crate) fn new(shape: &Shape) -> rusqlite::Result<Self> {
        let (mut declarations, mut places) = (Vec::new(), Vec::new());
        for field in &shape.fields {
            declarations.push(match &field.origin {
                Origin::Generated(expression) => format!("{} AS ({expression})", field.declaration),
                Origin::Stored(_) => {
                    places.push("?");
                    field.declaration.clone()
                }
            });
        }
        let (sqlite, name) = (open_sqlite()?, quoted(shape.table.name()));
        sqlite.execute(&format!("CREATE TABLE {name}({})", declarations.join(", ")), [])?;
        let insert = format!("INSERT INTO {name} VALUES({})", places.join(", "));
        Ok(Self { sqlite, insert, select: format!("SELECT * FROM {name}") })
    }

    /// Gives `take` the value of the field at `index`, in the row with these stored values.
    pub(crate) fn with_value(
        &self,
        stored: &[Value<'_>],
        index: usize,
        take: impl FnOnce(Value<'_>) -> rusqlite::Result<()>,
    ) -> rusqlite::Result<()> {
        // Dropping it takes the row back.
        let transaction = self.sqlite.unchecked_transaction()?;
        let values = params_from_iter(stored.iter().map(|&value| to_sqlite(value)));
        transaction.prepare_cached(&self.insert)?.execute(values)?;
        let mut select = transaction.prepare_cached(&self.select)?;
        select.query_row([], |row| take(from_sqlite(row.get_ref(index)?)))
    }
}
