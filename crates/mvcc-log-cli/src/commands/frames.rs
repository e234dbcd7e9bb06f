//! `inspect --frames`: every frame and op as it is stored, with only the names that its own frame gives.

use std::io::Write;
use std::path::Path;

use anyhow::Result;
use mvcc_log_cdc::reader::format::{LogHeader, Op, OpBody, Record};
use mvcc_log_cdc::reader::{LogEnd, ReadError, Reader, Target, Transaction};
use mvcc_log_cdc::{CdcError, Source, StreamOptions};
use serde_json::json;

use crate::exit::Exit;
use crate::output::{self, Stdout};
use crate::text::{self, count};

pub(super) fn list(source: &Source, options: &StreamOptions, is_json: bool) -> Result<Exit> {
    let mut listing = Listing { out: output::stdout(), is_json, entries: 0, damage: None };
    let listed = listing.all(source, options);
    let closed = listing.close();
    listed.and(closed)?;
    listing.damage.map_or(Ok(Exit::Done), |damage| Err(damage.into()))
}

pub(super) fn describe_header(header: LogHeader) -> String {
    format!("version {}, salt {}", header.version as u8, header.salt)
}

/// As JSON this is one object, `{"frames":[…]}`, written as it goes.
struct Listing {
    out: Stdout,
    is_json: bool,
    entries: u64,
    /// The first corruption.
    damage: Option<CdcError>,
}

impl Listing {
    fn all(&mut self, source: &Source, options: &StreamOptions) -> Result<()> {
        if self.is_json {
            writeln!(self.out, "{{\"frames\":[")?;
        }
        for log in source.logs()? {
            let (path, input) = log?;
            self.log(&path, Reader::new(input, options.reader.clone()))?;
        }
        Ok(())
    }

    fn close(&mut self) -> Result<()> {
        if self.is_json {
            writeln!(self.out, "]}}")?;
        }
        Ok(self.out.flush()?)
    }

    fn log(&mut self, path: &Path, mut reader: Reader<'_>) -> Result<()> {
        let header = reader.header().map_err(|error| CdcError::from_read(path, error))?;
        let described = header.map_or("empty".into(), describe_header);
        self.remark(format!("log {}: {described}", path.display()), None)?;
        loop {
            match reader.next_transaction() {
                Ok(Some(transaction)) => self.frame(path, &transaction)?,
                Ok(None) => break,
                Err(error @ ReadError::Corrupt { offset, cause, .. }) => {
                    let next = reader.skip_damage();
                    let line = format!(
                        "DAMAGE at offset {offset}: {cause}; what follows is beyond the damage"
                    );
                    let entry =
                        json!({ "offset": offset, "damage": cause.to_string(), "end": next });
                    self.remark(line, Some(entry))?;
                    self.damage.get_or_insert(CdcError::from_read(path, error));
                    if next.is_none() {
                        return Ok(());
                    }
                }
                Err(error) => return Err(CdcError::from_read(path, error).into()),
            }
        }
        match reader.end() {
            Some(LogEnd::Torn { offset, len, .. }) => self.remark(
                format!("torn tail of {} at offset {offset}", count(len, "byte")),
                Some(json!({ "offset": offset, "torn": len })),
            ),
            _ => self.remark("clean end".into(), None),
        }
    }

    fn remark(&mut self, line: String, entry: Option<serde_json::Value>) -> Result<()> {
        match entry {
            _ if !self.is_json => writeln!(self.out, "{}", text::escaped(&line))?,
            Some(entry) => {
                self.start_entry()?;
                output::write_json(&mut self.out, &entry)?;
            }
            None => {}
        }
        Ok(())
    }

    fn start_entry(&mut self) -> Result<()> {
        self.entries += 1;
        Ok(self.out.write_all(if self.entries > 1 { b"," } else { b"" })?)
    }

    fn frame(&mut self, path: &Path, transaction: &Transaction<'_>) -> Result<()> {
        let frame = transaction.frame();
        let (offset, end, commit_ts) = (frame.offset, frame.end.offset, transaction.commit_ts());
        if self.is_json {
            self.start_entry()?;
            let meta: serde_json::Map<_, _> =
                transaction.meta().map(|(key, value)| (key.into(), value.into())).collect();
            let objects: serde_json::Map<_, _> =
                transaction.objects().map(|(id, name)| (id.to_string(), name.into())).collect();
            let portable = transaction.is_portable();
            write!(
                self.out,
                r#"{{"offset":{offset},"end":{end},"commit_ts":{commit_ts},"portable":{portable},"meta":"#
            )?;
            output::write_json(&mut self.out, &meta.into())?;
            write!(self.out, r#","objects":"#)?;
            output::write_json(&mut self.out, &objects.into())?;
            write!(self.out, r#","ops":["#)?;
        } else {
            let kind = if transaction.is_portable() { "portable" } else { "plain" };
            let mut line = format!(
                "frame at offset {offset}, {} bytes, {kind}, commit_ts {commit_ts}, {}",
                end - offset,
                count(frame.header.op_count.into(), "op")
            );
            line.extend(transaction.objects().map(|(id, name)| format!(", {id}={name}")));
            line.extend(transaction.meta().map(|(key, value)| format!(", meta {key}={value}")));
            self.remark(line, None)?;
        }
        let (mut ops, mut separator) = (transaction.ops(), "");
        while let Some(op) = ops.next_op().map_err(|error| CdcError::from_read(path, error))? {
            let described = Described::of(transaction, &op);
            if self.is_json {
                self.out.write_all(std::mem::replace(&mut separator, ",").as_bytes())?;
                output::write_json(&mut self.out, &described.json(&op))?;
            } else {
                self.remark(described.line(&op), None)?;
            }
        }
        if self.is_json {
            writeln!(self.out, "]}}")?;
        }
        Ok(())
    }
}

struct Described<'a> {
    kind: &'static str,
    table: Option<&'a str>,
    rowid: Option<i64>,
    /// The row, the index entry, or what a delete tells of its row.
    record: Option<Record<'a>>,
}

impl<'a> Described<'a> {
    fn of(transaction: &Transaction<'a>, op: &Op<'a>) -> Self {
        let (kind, rowid, record) = match op.body {
            OpBody::UpsertRow { rowid, record } => ("upsert", Some(rowid.0), Some(record)),
            OpBody::DeleteRow { rowid } => {
                let identity = op.delete_identity().ok();
                ("delete", Some(rowid.0), identity.and_then(|it| it.key.or(it.old_record)))
            }
            OpBody::UpsertIndex(entry) => ("index upsert", None, Some(entry)),
            OpBody::DeleteIndex(entry) => ("index delete", None, Some(entry)),
            _ => ("header", None, None),
        };
        let table = match transaction.target(op) {
            Target::Table(name) => Some(name),
            Target::Schema => Some("sqlite_schema"),
            _ => None,
        };
        Self { kind, table, rowid, record }
    }

    fn values(&self) -> Option<Vec<String>> {
        self.record.map(|record| record.values().map(text::value).collect())
    }

    fn json(&self, op: &Op<'_>) -> serde_json::Value {
        json!({
            "op": self.kind, "id": op.table.get(), "table": self.table, "rowid": self.rowid,
            "btree_resident": op.btree_resident, "values": self.values(),
        })
    }

    fn line(&self, op: &Op<'_>) -> String {
        let mut line = format!("  {} {}", self.kind, op.table);
        let table = self.table.or(self.rowid.map(|_| "(unresolved)"));
        line.extend(table.map(|table| format!(" {table}")));
        line.extend(self.rowid.map(|rowid| format!(" rowid {rowid}")));
        line.extend(op.btree_resident.then_some(" [b-tree]"));
        line.extend(self.values().map(|values| format!(": {}", values.join(", "))));
        line
    }
}
