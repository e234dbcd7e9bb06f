//! Brings a replica that has tables to a snapshot, by way of a scratch replica in temporary tables.
//!
//! The snapshot may be older than the replica. The scratch one then takes the transactions in between too, so that no
//! row goes back in time and loses what the user tied to it. In the end only what differs is written.

use mvcc_log_cdc::SchemaObject;

use super::additions::kept_tables;
use super::link::Link;
use super::merge::{self, Staged};
use super::own_tables::{self, PARKED, TABLES};
use super::shape;
use super::tables::{create_table, drop_table};
use crate::Event;
use crate::error::Fault;

/// From now on the link's tables are those of an empty scratch replica.
pub(super) fn start_scratch(link: &mut Link) -> Result<(), Fault> {
    if link.is_scratch {
        let tables = own_tables::tables(link)?;
        return tables.iter().try_for_each(|(name, _)| drop_table(link, name));
    }
    for name in [TABLES, PARKED] {
        let real = link.qualified(name);
        link.run(&format!("CREATE TABLE pg_temp.{name} (LIKE {real} INCLUDING ALL)"))?;
    }
    link.is_scratch = true;
    Ok(())
}

/// Makes the replica equal to the scratch one, which has these objects, and drops the scratch one.
pub(super) fn merge_scratch(link: &mut Link, objects: &[SchemaObject]) -> Result<(), Fault> {
    let mut wanted = Vec::new();
    for object in objects {
        let Some(table) = object.table() else { continue };
        let layout = link.layout(table)?;
        let stage = link.qualified(&layout.name);
        wanted.push((object, Staged { layout: layout.into(), stage, is_whole: true }));
    }
    link.is_scratch = false;
    let held: Vec<_> = own_tables::tables(link)?.into_iter().map(|(name, _)| name).collect();
    let coming: Vec<_> = wanted.iter().map(|(_, staged)| staged.layout.name.as_str()).collect();
    for name in held.iter().filter(|name| !coming.contains(&name.as_str())) {
        kept_tables::retire(link, name, &coming)?;
    }
    let kept = kept_tables::list(link)?;
    for (object, Staged { layout, stage, .. }) in &wanted {
        let mut prepare = || {
            let waiting = kept.iter().find(|kept| kept.awaited == layout.name);
            match (waiting, held.contains(&layout.name)) {
                (None, false) => return create_table(link, layout, object),
                (Some(kept), false) => kept.revive(link)?,
                (Some(kept), true) if kept.can_displace(link)? => {
                    let displaced = kept.displace(link)?;
                    link.run(&format!("DROP TABLE IF EXISTS {}", link.qualified(&displaced)))?;
                }
                (_, true) => {}
            }
            shape::prepare_merge(link, layout, object, stage)
        };
        prepare().map_err(|fault| fault.in_table(layout.source.name()))?;
    }
    kept_tables::set_foreign_keys_aside(link)?;
    let staged: Vec<_> = wanted.into_iter().map(|(_, staged)| staged).collect();
    let merged = merge::apply(link, &staged)?;
    link.report.events.push(Event::Reconciled {
        written: merged.iter().map(|table| table.updated + table.inserted).sum(),
        deleted: merged.iter().map(|table| table.deleted).sum(),
    });

    let (real, scratch) = (link.qualified(PARKED), format!("pg_temp.{PARKED}"));
    let same = "(held.table_name, held.rowid, held.column_name, held.value::text)
                = (staged.table_name, staged.rowid, staged.column_name, staged.value::text)";
    link.run(&format!(
        "ANALYZE {scratch}; DELETE FROM {real} held WHERE NOT EXISTS (SELECT FROM {scratch} staged WHERE {same})"
    ))?;
    // Only values that the replica had not parked already are reported.
    link.report.parked =
        link.execute(&format!("INSERT INTO {real} TABLE {scratch} ON CONFLICT DO NOTHING"), &[])?;
    link.run(&format!("DROP TABLE {scratch}, pg_temp.{TABLES}"))
}
