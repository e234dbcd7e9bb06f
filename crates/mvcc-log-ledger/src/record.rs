//! A recorded commit.

use crate::binding::Binding;
use crate::json::Json;
use crate::scope::Scope;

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
    /// A valid receipt whose spelling differs from [`Self::rebuilt_receipt`].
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
        self.verbatim_receipt.clone().unwrap_or_else(|| self.rebuilt_receipt())
    }

    /// The receipt in its usual spelling, which needs nothing but the record's fields.
    pub(crate) fn rebuilt_receipt(&self) -> String {
        format!(
            concat!(
                r#"{{"operation_id":{},"idempotency":{{"key":{},"command_digest":{}}},"#,
                r#"{},"commit_sequence":{},"committed_at":{}}}"#
            ),
            Json::string(&self.operation_id),
            Json::string(&self.key),
            Json::string(&self.digest),
            self.binding.json_members(),
            self.sequence,
            self.committed_at,
        )
    }

    /// The original transaction scope, byte for byte.
    pub fn scope_json(&self) -> String {
        self.scope.to_json(&self.binding, &self.durability, self.committed_at)
    }
}
