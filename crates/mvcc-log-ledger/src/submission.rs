//! What a writer asks the ledger to record.

use std::time::SystemTime;

use crate::binding::Binding;
use crate::json::Json;
use crate::record::Record;
use crate::scope::Scope;

/// One attempt at a commit.
///
/// A retry must repeat the binding, key, digest, durability and the scope's compatibility (its
/// priority). The operation id, the transaction id and the times may change.
///
/// A new record is refused if a field is longer than its limit below, in bytes. A record that is
/// already in the ledger answers whatever its size.
///
/// | Field | Limit |
/// |---|---|
/// | key | 256 |
/// | digest, operation id, transaction id | 160 each |
/// | durability, priority | 64 each |
/// | a shard that the ledger does not know yet | 960 |
/// | a scope that is kept as it is | 4,000 |
#[derive(Clone, Debug)]
#[must_use]
pub struct Submission {
    draft: Record,
    scope: Option<Json>,
}

impl Submission {
    /// A submission made now, with empty operation and transaction ids, durability `"full"` and
    /// priority `foreground`.
    pub fn new(binding: &Binding, key: &str, digest: &str) -> Self {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let draft = Record {
            binding: binding.clone(),
            key: key.to_owned(),
            digest: digest.to_owned(),
            sequence: 0,
            operation_id: String::new(),
            durability: Json::string("full"),
            committed_at: now.as_micros().try_into().unwrap_or(i64::MAX),
            scope: Scope::Compact {
                transaction_id: String::new(),
                priority: "foreground".to_owned(),
                opened_before: 0,
            },
            verbatim_receipt: None,
        };
        Self { draft, scope: None }
    }

    /// Sets the receipt's operation id.
    pub fn operation_id(mut self, operation_id: &str) -> Self {
        operation_id.clone_into(&mut self.draft.operation_id);
        self
    }

    /// Sets the commit time, in microseconds since the Unix epoch.
    pub fn committed_at(mut self, micros: i64) -> Self {
        self.draft.committed_at = micros;
        self
    }

    /// Sets the durability that the commit is made with.
    pub fn durability(mut self, durability: Json) -> Self {
        self.draft.durability = durability;
        self
    }

    /// Sets the transaction scope. One spelled as [`Record::scope_json`] spells the default is
    /// stored as its `transaction_id`, `priority` and `opened_at`; any other is kept as it is.
    pub fn scope(mut self, scope: Json) -> Self {
        self.scope = Some(scope);
        self
    }

    /// The record that a commit would store. Its sequence is not set yet.
    pub(crate) fn to_record(&self) -> Record {
        let mut record = self.draft.clone();
        if let Some(scope) = self.scope.clone() {
            let Record { binding, durability, committed_at, .. } = &self.draft;
            record.scope = Scope::from_json(scope, binding, durability, *committed_at);
        }
        record
    }
}
