//! Prints the row ops of a log: `cargo run -p mvcc-log-reader --example read_log [LOG]`.

use mvcc_log_reader::format::OpBody;
use mvcc_log_reader::{Input, Reader, ReaderOptions};

const SAMPLE: &[u8] = include_bytes!("shop.db-log");

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let input = match std::env::args_os().nth(1) {
        Some(path) => Input::open(path)?,
        None => Input::slice(SAMPLE),
    };
    let mut reader = Reader::new(input, ReaderOptions::new());
    while let Some(transaction) = reader.next_transaction()? {
        let meta: Vec<_> = transaction.meta().collect();
        println!("commit {} {meta:?}", transaction.commit_ts());
        let mut ops = transaction.ops();
        while let Some(op) = ops.next_op()? {
            let target = transaction.target(&op);
            match op.body {
                OpBody::UpsertRow { rowid, record } => {
                    println!("  upsert {target:?} rowid {rowid}, {} values", record.len());
                }
                OpBody::DeleteRow { rowid } => println!("  delete {target:?} rowid {rowid}"),
                _ => {}
            }
        }
    }
    println!("end: {:?}, resume from {:?}", reader.end(), reader.position());
    Ok(())
}
