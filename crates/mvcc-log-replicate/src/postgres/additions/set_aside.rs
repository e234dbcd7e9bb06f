//! The user's objects that had to go with a column or a key. Their SQL waits in a table until it runs again.

use super::Addition;
use crate::error::Fault;
use crate::postgres::link::Link;
use crate::postgres::own_tables::storable;
use crate::{Event, Remedy};

/// The table of waiting objects, made when it is first needed.
const SET_ASIDE: &str = "_mvcc_log_set_aside";

/// Records objects that the caller is about to drop. One that could not be made again stops the run instead.
pub(in crate::postgres) fn record(link: &mut Link, additions: &[Addition]) -> Result<(), Fault> {
    let table = link.qualified(SET_ASIDE);
    for Addition { what, sql, .. } in additions {
        if sql.is_none() {
            let cause =
                format!("your {what} depends on a column or key that the source drops or retypes");
            return Err(Fault::failed(cause).advise("change or drop it, and run again"));
        }
        if !link.has_table(SET_ASIDE)? {
            // We run what it holds, so no grant may let another role write to it.
            link.run(&format!(
                "CREATE TABLE {table}(
                     id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, what text NOT NULL, sql text NOT NULL, cause text,
                     is_reported boolean NOT NULL DEFAULT false);
                 ALTER TABLE {table} ENABLE ROW LEVEL SECURITY; CREATE POLICY reading ON {table} FOR SELECT USING (true)"
            ))?;
        }
        link.execute(&format!("INSERT INTO {table} (what, sql) VALUES ($1, $2)"), &[what, sql])?;
    }
    Ok(())
}

/// Makes again all that can be. One object may need another, so it goes round until none is added.
pub(in crate::postgres) fn restore(link: &mut Link) -> Result<(), Fault> {
    let table = link.qualified(SET_ASIDE);
    let mut has_progressed = link.has_table(SET_ASIDE)?;
    while std::mem::take(&mut has_progressed) {
        let list = format!("SELECT id, what, sql, is_reported FROM {table} ORDER BY id");
        for row in link.query(&list, &[])? {
            let (id, what): (i64, &str) = (row.try_get(0)?, row.try_get(1)?);
            match link.attempt(|link| link.run(row.try_get(2)?))? {
                Ok(()) => {
                    tracing::info!(what, "made an object of the user's again");
                    has_progressed = true;
                }
                // The name is taken: the user has heard of it, and made it anew.
                Err(fault)
                    if fault.remedy() == Some(&Remedy::RenameOrExclude) && row.try_get(3)? => {}
                Err(fault) => {
                    let cause = storable(fault.cause());
                    link.execute(
                        &format!("UPDATE {table} SET cause = $2 WHERE id = $1"),
                        &[&id, &cause],
                    )?;
                    continue;
                }
            }
            link.execute(&format!("DELETE FROM {table} WHERE id = $1"), &[&id])?;
        }
    }
    Ok(())
}

/// Reports the objects that have newly been set aside.
pub(in crate::postgres) fn report(link: &mut Link) -> Result<(), Fault> {
    if !link.has_table(SET_ASIDE)? {
        return Ok(());
    }
    let mark = format!(
        "UPDATE {} SET is_reported = true WHERE NOT is_reported RETURNING what, sql, coalesce(cause, '')",
        link.qualified(SET_ASIDE)
    );
    for row in link.query(&mark, &[])? {
        let cause = format!(
            "it does not fit the replica now ({}), so it is dropped, and waits in {SET_ASIDE} until it does",
            row.try_get::<_, &str>(2)?
        );
        let (what, sql) = (row.try_get(0)?, row.try_get(1)?);
        link.report.events.push(Event::NotKept { what, sql, cause });
    }
    Ok(())
}
