//! Writes a small portable log: `cargo run -p mvcc-log-writer --example write_log [LOG]`.

use std::fs::File;

use mvcc_log_writer::format::{CommitTs, ObjectKind, Record, Rowid, SchemaRow, TableId, Value};
use mvcc_log_writer::{Commit, KeyLayout, LogWriter, SchemaContext, TableInfo, WriterOptions};

const NOTES: TableId = TableId::new(-3).unwrap();

struct Schema;

impl SchemaContext for Schema {
    fn table(&self, id: TableId) -> Option<TableInfo<'_>> {
        (id == NOTES).then(|| TableInfo::new("notes", KeyLayout::RowidAlias))
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let file = match std::env::args_os().nth(1) {
        Some(path) => File::create_new(path)?,
        None => tempfile::tempfile()?,
    };
    let mut log = LogWriter::create(file, WriterOptions::new())?;
    let (mut definition, mut note) = (Vec::new(), Vec::new());
    let sql = "CREATE TABLE notes (id INTEGER PRIMARY KEY, body TEXT)";
    let definition =
        SchemaRow::new(ObjectKind::Table, "notes", "notes", NOTES.get().into(), Some(sql))
            .encode(&mut definition);
    let note = Record::encode([Value::Null, Value::Text(b"buy milk")], &mut note);

    let mut commit = Commit::portable(CommitTs(1));
    commit.set_meta("client", "example");
    commit.upsert_row(TableId::SCHEMA, Rowid(2), definition)?;
    commit.upsert_row(NOTES, Rowid(1), note)?;
    log.commit(&commit, &Schema)?;

    commit.restart(CommitTs(2));
    commit.delete_row(NOTES, Rowid(1), note, &Schema)?;
    let end = log.commit(&commit, &Schema)?;

    println!("wrote two transactions, {} bytes", end.offset);
    Ok(())
}
