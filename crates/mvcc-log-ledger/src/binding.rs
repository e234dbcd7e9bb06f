//! Who is writing: a shard, its incarnation and an epoch.

use rusqlite::types::ValueRef;

use crate::json::Json;

/// One life of a shard. Each incarnation has its own epochs and commit sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Incarnation(pub i64);

/// A writer's term of authority. A higher epoch fences every lower one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Epoch(pub i64);

/// Who is writing. With an idempotency key, it identifies a record.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Binding {
    /// The shard. Two spellings of one JSON value are two shards.
    pub shard: Json,
    /// The shard's incarnation.
    pub incarnation: Incarnation,
    /// The writer's authority epoch.
    pub epoch: Epoch,
}

impl Binding {
    /// A binding whose epoch was granted elsewhere; see also
    /// [`Ledger::take_epoch`](crate::Ledger::take_epoch).
    pub fn new(shard: Json, incarnation: Incarnation, epoch: Epoch) -> Self {
        Self { shard, incarnation, epoch }
    }

    /// The members that a receipt and a scope both spell out.
    pub(crate) fn json_members(&self) -> String {
        let Self { shard, incarnation: Incarnation(incarnation), epoch: Epoch(epoch) } = self;
        format!(r#""shard_id":{shard},"incarnation":{incarnation},"authority_epoch":{epoch}"#)
    }

    /// The values that name the record with this key.
    pub(crate) fn identity<'a>(&'a self, key: &'a str) -> [ValueRef<'a>; 4] {
        [
            self.shard.as_str().into(),
            ValueRef::Integer(self.incarnation.0),
            ValueRef::Integer(self.epoch.0),
            key.into(),
        ]
    }
}
