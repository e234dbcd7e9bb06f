//! A recorded commit and its identity.

use rusqlite::types::ValueRef;

use crate::json::Json;
use crate::receipt;
use crate::scope::Scope;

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

    pub(crate) fn identity<'a>(&'a self, key: &'a str) -> [ValueRef<'a>; 4] {
        [
            self.shard.as_str().into(),
            ValueRef::Integer(self.incarnation.0),
            ValueRef::Integer(self.epoch.0),
            key.into(),
        ]
    }
}

/// A commit as the ledger remembers it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    pub(crate) binding: Binding,
    pub(crate) key: String,
    pub(crate) digest: String,
    pub(crate) sequence: i64,
    pub(crate) operation_id: String,
    pub(crate) durability: Json,
    pub(crate) committed_at: i64,
    pub(crate) scope: Scope,
    /// A valid receipt that was spelled otherwise than [`receipt::rebuild`] spells it.
    pub(crate) verbatim_receipt: Option<String>,
}

impl Record {
    /// Who committed.
    pub fn binding(&self) -> &Binding {
        &self.binding
    }

    /// The idempotency key.
    pub fn key(&self) -> &str {
        &self.key
    }

    /// The request's digest.
    pub fn digest(&self) -> &str {
        &self.digest
    }

    /// The commit's number within its shard and incarnation, from 1.
    pub fn sequence(&self) -> u64 {
        self.sequence.unsigned_abs()
    }

    /// The operation that made the commit.
    pub fn operation_id(&self) -> &str {
        &self.operation_id
    }

    /// The durability that the commit was made with.
    pub fn durability(&self) -> &Json {
        &self.durability
    }

    /// The commit time, in microseconds since the Unix epoch.
    pub fn committed_at(&self) -> i64 {
        self.committed_at
    }

    /// The original receipt, byte for byte.
    pub fn receipt_json(&self) -> String {
        self.verbatim_receipt.clone().unwrap_or_else(|| receipt::rebuild(self))
    }

    /// The original transaction scope, byte for byte.
    pub fn scope_json(&self) -> String {
        self.scope.to_json(&self.binding, &self.durability, self.committed_at)
    }
}
