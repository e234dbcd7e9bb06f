//! The least that a job could cost.

use std::io::Read;
use std::time::Instant;

use anyhow::Result;
use mvcc_log_reader::format::{OpBody, TableId, Value};
use rusqlite::Connection;
use rusqlite::types::ValueRef;

const PAGE_LEN: usize = 4096;
const READ_LEN: usize = 256 * 1024;

pub(crate) fn read_and_checksum(log: &str) -> Result<()> {
    let (mut file, mut room, mut sum) =
        (std::fs::File::open(log)?, vec![0; READ_LEN + PAGE_LEN], 0);
    // Some AMD processors copy four times slower to 16 bytes past a page's start, which is where malloc puts this.
    let skipped = room.as_ptr().align_offset(PAGE_LEN);
    let buffer = &mut room[skipped..][..READ_LEN];
    while let length @ 1.. = file.read(buffer)? {
        sum = crc32c::crc32c_append(sum, &buffer[..length]);
    }
    println!("{sum}");
    Ok(())
}

/// The workload's changes as one SQLite transaction, as durable as a replica's. Decoding them is not timed.
pub(crate) fn bare_statements(log: &str, target: &str) -> Result<()> {
    const INSERT: usize = 0;
    const UPDATE: usize = 1;
    const DELETE: usize = 2;
    let log = std::fs::read(log)?;
    let mut changes: Vec<(usize, Vec<ValueRef<'_>>)> = Vec::new();
    for ops in mvcc_log_bench::transactions(&log)? {
        let mut deleted = None;
        for op in ops.iter().filter(|op| op.table != TableId::SCHEMA) {
            match op.body {
                OpBody::DeleteRow { rowid } => deleted = Some(rowid),
                OpBody::UpsertRow { rowid, record } => {
                    let values = std::iter::once(ValueRef::Integer(rowid.0))
                        .chain(record.values().skip(1).map(bindable));
                    changes.push((deleted.take().map_or(INSERT, |_| UPDATE), values.collect()));
                }
                _ => {}
            }
        }
        changes.extend(deleted.map(|rowid| (DELETE, vec![ValueRef::Integer(rowid.0)])));
    }

    let start = Instant::now();
    let db = Connection::open(target)?;
    db.execute_batch(
        "PRAGMA page_size = 8192; PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA cache_size = -8192; BEGIN;
         CREATE TABLE orders(id INTEGER PRIMARY KEY, customer INTEGER, status TEXT, total REAL, note TEXT)",
    )?;
    let mut statements = [
        db.prepare("INSERT INTO orders VALUES(?, ?, ?, ?, ?)")?,
        db.prepare(
            "UPDATE orders SET customer = ?2, status = ?3, total = ?4, note = ?5 WHERE id = ?1",
        )?,
        db.prepare("DELETE FROM orders WHERE id = ?")?,
    ];
    for (kind, values) in &changes {
        statements[*kind].execute(rusqlite::params_from_iter(values))?;
    }
    drop(statements);
    db.execute_batch("COMMIT")?;
    drop(db);
    println!("{}", start.elapsed().as_secs_f64());
    Ok(())
}

fn bindable(value: Value<'_>) -> ValueRef<'_> {
    match value {
        Value::Integer(integer) => ValueRef::Integer(integer),
        Value::Real(real) => ValueRef::Real(real),
        Value::Text(text) => ValueRef::Text(text),
        // The workloads have no blobs.
        _ => ValueRef::Null,
    }
}
