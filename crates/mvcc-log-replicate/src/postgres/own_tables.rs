//! The replica's own tables: its position and epoch, the tables that it made, and parked values.

use mvcc_log_cdc::{HeaderValues, Position};

use super::layout::quoted;
use super::link::Link;
use crate::error::Fault;
use crate::target::now;
use crate::{ErrorKind, Remedy, Selection, TargetState};

const STATE: &str = "_mvcc_log_state";
pub(super) const TABLES: &str = "_mvcc_log_tables";
pub(super) const PARKED: &str = "_mvcc_log_parked";
const FORMAT: i32 = 1;

/// The key of the advisory lock that a write transaction holds. It works before any table exists.
pub(super) fn lock_key(link: &Link) -> i64 {
    xxhash_rust::xxh3::xxh3_64(link.qualified(STATE).as_bytes()).cast_signed()
}

pub(super) fn create(link: &mut Link) -> Result<(), Fault> {
    // Even with IF NOT EXISTS, this would need a right on the database that the schema's owner may lack.
    let schema = link.address.schema.clone();
    if link.execute("SELECT FROM pg_namespace WHERE nspname = $1", &[&schema])? == 0 {
        link.run(&format!("CREATE SCHEMA {}", quoted(&schema)))?;
    }
    let [state, tables, parked] = [STATE, TABLES, PARKED].map(|name| link.qualified(name));
    link.run(&format!(
        "CREATE TABLE {state}(
             id integer PRIMARY KEY CHECK (id = 1), format integer NOT NULL, position text NOT NULL,
             selection text NOT NULL, epoch bigint NOT NULL, updated_at bigint NOT NULL, last_error text,
             user_version integer NOT NULL, application_id integer NOT NULL);
         CREATE TABLE {tables}(
             id bigint GENERATED ALWAYS AS IDENTITY, name text PRIMARY KEY, source_name text NOT NULL, sql text NOT NULL);
         CREATE TABLE {parked}(
             table_name text, rowid bigint, column_name text, value jsonb NOT NULL,
             PRIMARY KEY (table_name, rowid, column_name))"
    ))
}

/// `None` for a schema without tables; an error for one with other data.
pub(super) fn read(link: &mut Link) -> Result<Option<(TargetState, HeaderValues)>, Fault> {
    let schema = link.address.schema.clone();
    let first_table = "SELECT relname::text FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
                       WHERE nspname = $1 AND relkind IN ('r', 'p') AND NOT EXISTS (
                           SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = c.oid AND deptype = 'e')
                       ORDER BY relname <> $2, relname LIMIT 1";
    match link
        .query(first_table, &[&schema, &STATE])?
        .first()
        .map(|row| row.try_get(0))
        .transpose()?
    {
        None => return Ok(None),
        Some(STATE) => {}
        Some(other) => {
            return Err(Fault::refused(format_args!(
                "it holds other data (table {other:?}) and is no replica, so it is left as it is"
            ))
            .advise(Remedy::OtherSchema));
        }
    }
    let rows = link.query(&format!("SELECT * FROM {}", link.qualified(STATE)), &[])?;
    if rows
        .first()
        .is_some_and(|row| row.try_get("format").is_ok_and(|format: i32| format != FORMAT))
    {
        return Err(Fault::newer_format());
    }
    let parsed = rows.first().and_then(|row| {
        let text = |name| row.try_get::<_, &str>(name).ok();
        let number = |name| u64::try_from(row.try_get::<_, i64>(name).ok()?).ok();
        let mut state = TargetState::new(
            text("position")?.parse().ok()?,
            Selection::parse(text("selection")?)?,
            number("epoch")?,
        );
        (state.updated_at, state.last_error) =
            (number("updated_at"), text("last_error").map(Into::into));
        let mut header = HeaderValues::default();
        header.user_version = row.try_get("user_version").ok()?;
        header.application_id = row.try_get("application_id").ok()?;
        Some((state, header))
    });
    let damaged = || {
        Fault::new(ErrorKind::Corrupt, format_args!("{STATE} is damaged"))
            .advise("drop the schema, and run again")
    };
    parsed.map(Some).ok_or_else(damaged)
}

pub(super) fn record(
    link: &mut Link,
    position: &Position,
    selection: &Selection,
    epoch: u64,
    header: HeaderValues,
) -> Result<(), Fault> {
    let put = format!(
        "INSERT INTO {} VALUES (1, {FORMAT}, $1, $2, $3, $4, NULL, $5, $6) ON CONFLICT (id) DO UPDATE
         SET (position, selection, epoch, updated_at, last_error, user_version, application_id) = ($1, $2, $3, $4, NULL, $5, $6)",
        link.qualified(STATE)
    );
    let (position, selection) = (position.to_string(), selection.encode());
    let (epoch, now) = (epoch.cast_signed(), now().cast_signed());
    link.execute(
        &put,
        &[&position, &selection, &epoch, &now, &header.user_version, &header.application_id],
    )
    .map(drop)
}

pub(super) fn record_epoch(link: &mut Link, epoch: u64) -> Result<(), Fault> {
    link.execute(
        &format!("UPDATE {} SET epoch = $1", link.qualified(STATE)),
        &[&epoch.cast_signed()],
    )
    .map(drop)
}

pub(super) fn record_error(link: &mut Link, message: Option<&str>) -> Result<(), Fault> {
    link.execute(
        &format!("UPDATE {} SET last_error = $1", link.qualified(STATE)),
        &[&message.map(storable)],
    )
    .map(drop)
}

/// The tables that the replica made: their names here and in the source.
pub(super) fn tables(link: &mut Link) -> Result<Vec<(String, String)>, Fault> {
    let rows = link.query(
        &format!("SELECT name, source_name FROM {} ORDER BY id", link.qualified(TABLES)),
        &[],
    )?;
    rows.iter().map(|row| Ok((row.try_get(0)?, row.try_get(1)?))).collect()
}

/// Text that is kept for a person to read.
pub(super) fn storable(text: &str) -> String {
    text.replace('\0', "\u{fffd}")
}
