//! Migrates a copy of a wide store and holds every receipt and scope against the original.
//!
//! `cargo run --release -p mvcc-log-ledger --example round_trip -- FILE`

use std::error::Error;
use std::ops::ControlFlow;
use std::time::Instant;

use mvcc_log_ledger::{Binding, Epoch, Incarnation, Json, Ledger, check, migrate};
use rusqlite::{Connection, OpenFlags};

fn main() -> Result<(), Box<dyn Error>> {
    let original = std::env::args_os().nth(1).ok_or("usage: round_trip FILE")?;
    let folder = tempfile::tempdir()?;
    let copy = folder.path().join("copy.db");
    std::fs::copy(&original, &copy)?;

    println!("before: {}", serde_json::to_string(&check(&copy, None)?)?);
    let start = Instant::now();
    let report = migrate(&copy, None, &Default::default(), |_| ControlFlow::Continue(()))?;
    println!("moved {} rows in {:.1?}", report.moved, start.elapsed());
    let after = check(&copy, None)?;
    println!("after: {}", serde_json::to_string(&after)?);
    println!("in use: {} bytes", after.file_bytes - after.free_bytes);

    let narrow = Connection::open(&copy)?;
    let ledger = Ledger::find(&narrow, None)?;
    let wide = Connection::open_with_flags(&original, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
    let mut select = wide.prepare(&format!(
        "SELECT shard_json, incarnation, authority_epoch, idempotency_key, original_receipt_json,
            transaction_scope_json FROM \"{}\"",
        ledger.name().replace('"', "\"\"")
    ))?;
    let mut compared = 0_u64;
    for row in select.query_map([], |row| row.try_into())? {
        let (shard, incarnation, epoch, key, receipt, scope): (
            String,
            _,
            _,
            String,
            String,
            String,
        ) = row?;
        let binding = Binding::new(Json::parse(&shard)?, Incarnation(incarnation), Epoch(epoch));
        let record = ledger.get(&narrow, &binding, &key)?.ok_or(format!("{key:?} is lost"))?;
        if record.receipt_json() != receipt || record.scope_json() != scope {
            return Err(format!("{key:?} came back changed").into());
        }
        compared += 1;
    }
    println!("{compared} receipts and scopes came back byte for byte");
    Ok(())
}
