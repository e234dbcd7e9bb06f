//! The replica's own tables: its position and epoch, the tables that it made, and parked values.
//!
//! `_mvcc_log_state` has one row: a [`TargetState`], the [`Mapping`], its format and the source's header values.
//! `_mvcc_log_tables` has each table's name here, its former name, and its name and SQL in the source.

use mvcc_log_cdc::{HeaderValues, Position, Table, TableId, quoted};

use super::formats;
use super::link::Link;
use super::types::Mapping;
use crate::error::Fault;
use crate::target::now;
use crate::{Context, ErrorKind, Heartbeat, Origin, Remedy, Selection, TargetState};

pub(super) const STATE: &str = "_mvcc_log_state";
pub(super) const TABLES: &str = "_mvcc_log_tables";
pub(super) const PARKED: &str = "_mvcc_log_parked";
/// The name of each table that is kept for the user's additions starts with this.
pub(super) const KEPT: &str = "_mvcc_log_kept_";

pub(super) struct Stored {
    pub(super) state: TargetState,
    pub(super) header: HeaderValues,
    pub(super) mapping: Mapping,
    /// Whether it lacks the columns that [`formats::upgrade`] adds.
    pub(super) needs_upgrade: bool,
}

/// The key of the advisory lock that a write transaction holds. It works before any table exists.
pub(super) fn lock_key(link: &Link) -> i64 {
    xxhash_rust::xxh3::xxh3_64(link.qualified(STATE).as_bytes()).cast_signed()
}

pub(super) fn create(link: &mut Link) -> Result<(), Fault> {
    // Even with IF NOT EXISTS, this would need a right on the database that the schema's owner may lack.
    let schema = link.address.schema.clone();
    if !link.exists("SELECT FROM pg_namespace WHERE nspname = $1", &[&schema])? {
        link.run(&format!("CREATE SCHEMA {}", quoted(&schema)))?;
    }
    let [state, tables, parked] = [STATE, TABLES, PARKED].map(|name| link.qualified(name));
    link.run(&format!(
        "CREATE TABLE {state}(
             id integer PRIMARY KEY CHECK (id = 1), format integer NOT NULL, position text NOT NULL,
             selection text NOT NULL, epoch bigint NOT NULL, updated_at bigint NOT NULL, last_error text,
             user_version integer NOT NULL, application_id integer NOT NULL, origin text, mapping text, heartbeat text);
         CREATE TABLE {tables}(
             id bigint GENERATED ALWAYS AS IDENTITY, name text PRIMARY KEY, source_name text NOT NULL, sql text NOT NULL,
             former_name text);
         CREATE TABLE {parked}(
             table_name text, rowid bigint, column_name text, value jsonb NOT NULL,
             PRIMARY KEY (table_name, rowid, column_name))"
))
}

/// `None` for a schema without tables; an error for one with other data.
pub(super) fn read(link: &mut Link) -> Result<Option<Stored>, Fault> {
    let schema = link.address.schema.clone();
    let first_table = "SELECT relname::text FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
                       WHERE nspname = $1 AND relkind IN ('r', 'p') AND NOT EXISTS (
                           SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = c.oid AND deptype = 'e')
                       ORDER BY relname <> $2, relname LIMIT 1";
    let found = link.query(first_table, &[&schema, &STATE])?;
    match found.first().map(|row| row.try_get(0)).transpose()? {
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
    let mapping = rows.first().map(formats::read_mapping).transpose()?.flatten();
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
        state.heartbeat = text("heartbeat").and_then(Heartbeat::parse);
        let mut header = HeaderValues::default();
        header.user_version = row.try_get("user_version").ok()?;
        header.application_id = row.try_get("application_id").ok()?;
        state.origin = text("origin").map_or(Some(None), |text| Origin::parse(text).map(Some))?;
        Some(Stored {
            state,
            header,
            mapping: mapping?,
            needs_upgrade: formats::needs_upgrade(row),
        })
    });
    parsed.map(Some).ok_or_else(|| damaged(format_args!("{STATE} is damaged")))
}

fn damaged(cause: impl std::fmt::Display) -> Fault {
    Fault::new(ErrorKind::Corrupt, cause).advise("drop the schema, and run again")
}

pub(super) fn record(
    link: &mut Link,
    position: &Position,
    context: &Context,
    epoch: u64,
    header: HeaderValues,
) -> Result<(), Fault> {
    let columns = "format, position, selection, epoch, updated_at, last_error, user_version, application_id, origin, mapping";
    let values = "$1, $2, $3, $4, $5, NULL, $6, $7, $8, $9";
    let put = format!(
        "INSERT INTO {} (id, {columns}) VALUES (1, {values}) ON CONFLICT (id) DO UPDATE SET ({columns}) = ({values})",
        link.qualified(STATE)
    );
    let (format, mapping) = (formats::number(&link.mapping), formats::encode(&link.mapping));
    link.execute(
        &put,
        &[
            &format,
            &position.to_string(),
            &context.selection.encode(),
            &epoch.cast_signed(),
            &now().cast_signed(),
            &header.user_version,
            &header.application_id,
            &context.origin.encode(),
            &mapping,
        ],
    )
    .map(drop)
}

pub(super) fn record_epoch(link: &mut Link, epoch: u64) -> Result<(), Fault> {
    let update = format!("UPDATE {} SET epoch = $1", link.qualified(STATE));
    link.execute(&update, &[&epoch.cast_signed()]).map(drop)
}

pub(super) fn record_error(link: &mut Link, message: Option<&str>) -> Result<(), Fault> {
    let update = format!("UPDATE {} SET last_error = $1", link.qualified(STATE));
    link.execute(&update, &[&message.map(storable)]).map(drop)
}

/// Does nothing if another replicator has moved the replica from `position`.
pub(super) fn record_heartbeat(
    link: &mut Link,
    position: Position,
    heartbeat: Option<Heartbeat>,
) -> Result<(), Fault> {
    let state = link.qualified(STATE);
    formats::add_heartbeat(link)?;
    let update =
        format!("UPDATE {state} SET heartbeat = $1, last_error = NULL WHERE position = $2");
    let heartbeat = heartbeat.as_ref().map(Heartbeat::encode);
    link.execute(&update, &[&heartbeat, &position.to_string()]).map(drop)
}

/// The tables that the replica made and the source still has: their names here and in the source.
pub(super) fn tables(link: &mut Link) -> Result<Vec<(String, String)>, Fault> {
    of_each_table(link, "name, source_name")
}

/// Two columns of each table's record, without the tables that are only kept for the user.
fn of_each_table(link: &mut Link, columns: &str) -> Result<Vec<(String, String)>, Fault> {
    let tables = link.qualified(TABLES);
    let select =
        format!("SELECT {columns} FROM {tables} WHERE NOT starts_with(name, '{KEPT}') ORDER BY id");
    link.query(&select, &[])?.iter().map(|row| Ok((row.try_get(0)?, row.try_get(1)?))).collect()
}

/// The columns that a table got from the source. Any others are the user's.
pub(super) fn column_names(link: &mut Link, table: &str) -> Result<Vec<String>, Fault> {
    let select = format!("SELECT sql FROM {} WHERE name = $1", link.qualified(TABLES));
    let Some(row) = link.query(&select, &[&table])?.pop() else { return Ok(Vec::new()) };
    let parsed = parse(table, row.try_get(0)?)?;
    Ok(link.layout(&parsed.into())?.fields.into_iter().map(|field| field.name).collect())
}

/// The source's tables, as the replica has them on record.
pub(super) fn definitions(link: &mut Link) -> Result<Vec<Table>, Fault> {
    of_each_table(link, "source_name, sql")?.iter().map(|(name, sql)| parse(name, sql)).collect()
}

fn parse(table: &str, sql: &str) -> Result<Table, Fault> {
    Table::parse(TableId::SCHEMA, table, sql)
        .map_err(|cause| damaged(format_args!("{TABLES} is damaged at table {table:?}: {cause}")))
}

pub(super) fn forget_parked(link: &mut Link, table: &str) -> Result<(), Fault> {
    let delete = format!("DELETE FROM {} WHERE table_name = $1", link.qualified(PARKED));
    link.execute(&delete, &[&table]).map(drop)
}

/// Text that is kept for a person to read.
pub(super) fn storable(text: &str) -> String {
    text.replace('\0', "\u{fffd}")
}
