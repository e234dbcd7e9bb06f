//! Given the engine's inputs, the writer has to give the engine's bytes.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use mvcc_log_cdc::{
    CdcError, ChangeStream, Source, Start, Step, StreamOptions, Table, Transaction,
};
use mvcc_log_format::portable::{Field, find_message};
use mvcc_log_format::{FrameHeader, OpBody, Position, Record, Rowid, TableId, Trailer};
use mvcc_log_testkit::{Case, corpus};
use mvcc_log_writer::{Commit, FrameEncoder, KeyLayout, SchemaContext, TableInfo};

/// What an engine knows at commit time: the tables before the transaction, and their rows.
#[derive(Default)]
struct State {
    tables: HashMap<TableId, Arc<Table>>,
    rows: HashMap<(TableId, Rowid), Vec<u8>>,
}

impl SchemaContext for State {
    fn table(&self, id: TableId) -> Option<TableInfo<'_>> {
        let table = self.tables.get(&id)?;
        Some(TableInfo::new(
            table.name(),
            table.rowid_alias().map_or(KeyLayout::Slots(table.key()), |_| KeyLayout::RowidAlias),
        ))
    }
}

impl State {
    fn load(&mut self, snapshot: &Transaction<'_>) {
        for object in snapshot.base_schema().unwrap().iter() {
            self.rows.insert(
                (TableId::SCHEMA, object.rowid()),
                object.encode(&mut Vec::new()).as_bytes().to_vec(),
            );
        }
        let loaded = snapshot.for_each_row(|row| {
            let record = Record::encode(row.values().unwrap(), &mut Vec::new()).as_bytes().to_vec();
            self.rows.insert((row.table().id(), row.rowid()), record);
            Ok::<_, CdcError>(())
        });
        loaded.unwrap();
    }

    /// Hands over the ops one at a time, without the engine's extensions.
    fn rebuild(&mut self, transaction: &Transaction<'_>, commit: &mut Commit) {
        let frame = transaction.frame().unwrap();
        for used in frame.tables() {
            self.tables
                .entry(used.id)
                .or_insert_with(|| transaction.table(used.id).unwrap().clone());
        }
        let mut ops = frame.ops();
        while let Some(mut op) = ops.next_op().unwrap() {
            op.extension = &[];
            match op.body {
                OpBody::DeleteRow { rowid } => {
                    // The rows of reserved tables in the database file are not at hand, and need no key.
                    let old = self.rows.remove(&(op.table, rowid)).unwrap_or(vec![1]);
                    commit.push_delete(op, Record::parse(&old).unwrap(), self).unwrap();
                }
                body => {
                    commit.push(op).unwrap();
                    if let OpBody::UpsertRow { rowid, record } = body {
                        self.rows.insert((op.table, rowid), record.as_bytes().to_vec());
                    }
                }
            }
        }
    }
}

/// A frame with its object map as a set. With one name or none there is no order to forgive, so it stays whole.
fn up_to_map_order(frame: &[u8]) -> (Vec<u8>, Vec<String>, BTreeSet<String>) {
    let header = FrameHeader::parse(frame).unwrap().unwrap();
    let (head, body) = frame[..frame.len() - Trailer::LEN].split_at(header.header_len());
    let (block, payload) = body.split_at(header.extension_len as usize);
    let mut message = find_message(block, header.extension_records).unwrap().unwrap_or_default();
    let (mut strings, mut ordered, mut map) = (Vec::new(), Vec::new(), BTreeSet::new());
    while let Some(field) = Field::take(&mut message).unwrap() {
        match field {
            Field::String(string) => strings.push(string),
            Field::Object { id, name_ref } => {
                _ = map.insert(format!("{id} {:?}", strings[name_ref as usize]))
            }
            Field::Meta { key_ref, value_ref } => ordered.push(format!(
                "{field:?} {:?}",
                [key_ref, value_ref].map(|at| strings[at as usize])
            )),
            other => ordered.push(format!("{other:?}")),
        }
    }
    (if map.len() > 1 { [head, payload].concat() } else { frame.to_vec() }, ordered, map)
}

/// How many frames were compared, and the numbers of those that differ, for ops given singly and as a payload.
fn compare(case: &Case) -> (usize, [Vec<usize>; 2]) {
    let mut options = StreamOptions::new().starting(Start::Snapshot);
    options.replays_log = true;
    let log = case.log_bytes();
    let mut stream = ChangeStream::open(&Source::open(case.db()).unwrap(), options).unwrap();
    let (mut state, mut encoder, mut at) =
        (State::default(), FrameEncoder::new(None), None::<Position>);
    let (mut count, mut differing) = (0, [Vec::new(), Vec::new()]);
    while let Some(step) = stream.next_step().unwrap() {
        let Step::Transaction(transaction) = step else { continue };
        if let Some(frame) = transaction.frame() {
            let stored = &log[frame.frame().offset as usize..frame.position().offset as usize];
            let header = frame.frame().header;
            let [mut singly, mut serialized] = [(); 2].map(|()| {
                let mut commit = if header.extended {
                    Commit::portable(header.commit_ts)
                } else {
                    Commit::plain(header.commit_ts)
                };
                frame.meta().for_each(|(key, value)| commit.set_meta(key, value));
                commit
            });
            state.rebuild(&transaction, &mut singly);
            let payload = &stored
                [header.header_len() + header.extension_len as usize..stored.len() - Trailer::LEN];
            serialized.extend_serialized(payload, header.op_count).unwrap();
            for (commit, differing) in [singly, serialized].iter().zip(&mut differing) {
                let ours = encoder.encode(commit, &state, at.unwrap()).unwrap();
                differing.extend(
                    (up_to_map_order(ours.bytes) != up_to_map_order(stored)).then_some(count),
                );
            }
            count += 1;
        } else {
            state.load(&transaction);
        }
        at = transaction.position().log();
        state.tables = transaction
            .objects()
            .filter_map(|object| object.table())
            .map(|table| (table.id(), table.clone()))
            .collect();
    }
    (count, differing)
}

#[test]
fn every_unencrypted_frame_is_the_engines_except_where_the_engine_is_wrong() {
    let mut total = 0;
    for case in corpus().into_iter().filter(|case| case.key().is_none()) {
        let expected: [&[usize]; 2] = match case.to_string().as_str() {
            // The engine leaves the table out of the map.
            "unmapped/portable" => [&[0, 1], &[0, 1]],
            // It gives no key for deletes from a table that the transaction drops.
            "recreate/portable" => [&[5], &[]],
            // It projects the key through the columns after the drop.
            "shifted/portable" => [&[2], &[]],
            _ => [&[], &[]],
        };
        let (count, differing) = compare(&case);
        assert_eq!(differing, expected, "{case}");
        total += count;
    }
    assert!(total > 200, "{total}");
}
