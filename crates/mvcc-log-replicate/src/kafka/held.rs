//! Finds the rows that a table's topic leaves its consumers with.
//!
//! After a gap the source no longer knows them, so the topic is read back. It is read twice, so that only a digest of
//! each key has to be in memory.

use std::collections::HashMap;

use mvcc_log_cdc::{HeldRow, Retract};
use rdkafka::{Message, Offset};
use xxhash_rust::xxh3::xxh3_128;

use super::reader::Reader;
use crate::error::Fault;

pub(super) fn for_each(
    reader: &Reader,
    topic: &str,
    has_schemas: bool,
    retract: Retract<'_, Fault>,
) -> Result<(), Fault> {
    let ends = reader.settled_ends(topic)?;
    // Each key's latest record, as transaction number, partition and offset. The number comes first, since a key
    // moves to another partition when the topic gets more of them.
    let mut latest = HashMap::<u128, (u64, i32, i64)>::new();
    for &(partition, end) in &ends {
        reader.read_records(topic, partition, Offset::Beginning, end, |record| {
            let place = (super::writer::number_of(record), partition, record.offset());
            let known = latest.entry(xxh3_128(record.key().unwrap_or_default())).or_default();
            *known = place.max(*known);
            Ok(())
        })?;
    }
    ends.into_iter().try_for_each(|(partition, end)| {
        reader.read_records(topic, partition, Offset::Beginning, end, |record| {
            let key = record.key().unwrap_or_default();
            let is_latest = |it: &&(u64, i32, i64)| (it.1, it.2) == (partition, record.offset());
            let envelope = latest.get(&xxh3_128(key)).filter(is_latest).and(record.payload());
            let row = envelope.and_then(|envelope| HeldRow::of(envelope, has_schemas));
            row.map_or(Ok(()), |row| retract(key, row))
        })
    })
}
