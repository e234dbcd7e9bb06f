//! The stored formats of a replica, each of which is read as today's [`Mapping`].
//!
//! | Format | Mapping |
//! |---|---|
//! | 1 | None, which means exact types and no indexes |
//! | 2 | Its native and chosen types are lenient |
//! | 3 | Its native and chosen types are strict, or have a suffix |
//!
//! A replica has the oldest format that can express its mapping, so an older release refuses only what it would misread.
//! Columns were also added to the replica's own tables without a new number, and are added to older ones on demand.

use serde_json::json;
use tokio_postgres::Row;

use super::link::Link;
use super::own_tables::{STATE, TABLES};
use super::types::{ColumnTypes, Mapping};
use crate::error::Fault;

const NEWEST: i32 = 3;

/// The mapping in the state's row; `None` if it is damaged. A newer format is refused.
pub(super) fn read_mapping(state: &Row) -> Result<Option<Mapping>, Fault> {
    let mapping = state.try_get("mapping").map_or(Some(Mapping::default()), parse);
    let is_unknown =
        |format| mapping.as_ref().map_or(format > NEWEST, |known| format != number(known));
    if state.try_get::<_, i32>("format").is_ok_and(is_unknown) {
        Err(Fault::newer_format())
    } else {
        Ok(mapping)
    }
}

/// The format that a replica with this mapping has.
pub(super) fn number(mapping: &Mapping) -> i32 {
    match &mapping.types {
        _ if *mapping == Mapping::default() => 1,
        types if types.may_parse() && !types.is_lenient => 3,
        types if types.chosen().any(|(_, kind)| kind.has_suffix()) => 3,
        _ => 2,
    }
}

/// `None` for exact types without indexes.
pub(super) fn encode(mapping: &Mapping) -> Option<String> {
    let Mapping { types, has_indexes } = mapping;
    let chosen: Vec<_> = types.chosen().map(|(pattern, kind)| (pattern, kind.written())).collect();
    let rules = if types.is_lenient { 1 } else { 2 };
    let stored = json!({ "native": types.is_native, "rules": rules, "types": chosen, "indexes": has_indexes });
    (*mapping != Mapping::default()).then(|| stored.to_string())
}

fn parse(stored: &str) -> Option<Mapping> {
    let fields: serde_json::Value = serde_json::from_str(stored).ok()?;
    let base =
        if fields["native"].as_bool()? { ColumnTypes::native() } else { ColumnTypes::exact() };
    let mut types = fields["types"]
        .as_array()?
        .iter()
        .try_fold(base, |types, pair| types.with(pair[0].as_str()?, pair[1].as_str()?).ok())?;
    types.is_lenient = fields["rules"] != 2 && types.may_parse();
    Some(Mapping { types, has_indexes: fields["indexes"].as_bool()? })
}

/// Whether the state's row lacks the columns that [`upgrade`] adds.
pub(super) fn needs_upgrade(state: &Row) -> bool {
    state.try_get::<_, Option<&str>>("mapping").is_err()
}

/// Adds the columns that the first release did not make.
pub(super) fn upgrade(link: &mut Link) -> Result<(), Fault> {
    let [state, tables] = [STATE, TABLES].map(|name| link.qualified(name));
    link.run(&format!(
        "ALTER TABLE {state} ADD origin text, ADD mapping text, ADD IF NOT EXISTS heartbeat text;
         ALTER TABLE {tables} ADD former_name text"
    ))
}

/// Adds the column for a follower's report, which may be due before any commit has upgraded the replica.
pub(super) fn add_heartbeat(link: &mut Link) -> Result<(), Fault> {
    let state = link.qualified(STATE);
    let has_column =
        "SELECT FROM pg_attribute WHERE attrelid = to_regclass($1) AND attname = 'heartbeat'";
    // Even with IF NOT EXISTS, ALTER TABLE would wait for every reader.
    if !link.exists(has_column, &[&state])? {
        link.run(&format!("ALTER TABLE {state} ADD IF NOT EXISTS heartbeat text"))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_type_is_read_back_as_it_was_stored() {
        let names = "any;int;real;text;blob;bool;numeric;decimal(9, 2);numeric(4);datetime;timestamptz;date;time;\
                     json;uuid;text[];bytea[];numeric(3,1)[];timestamptz[];timestamp:ms;date:cut;timestamptz[]:julian";
        let types = names.split(';').enumerate().fold(ColumnTypes::native(), |all, (at, name)| {
            all.with(&format!("t.c{at}"), name).unwrap()
        });
        let mapping = Mapping { types, has_indexes: true };
        assert_eq!(parse(&encode(&mapping).unwrap()), Some(mapping));
        for name in [
            "money",
            "numeric(0)",
            "numeric(2,3)",
            "time(3)",
            "text[][]",
            "text; DROP",
            "text:ms",
            "date:weeks",
        ] {
            assert!(ColumnTypes::exact().with("t.c", name).is_err(), "{name}");
        }
    }
}
