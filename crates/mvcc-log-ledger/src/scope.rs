//! A transaction scope, stored without the fields that its record has already.

use crate::binding::Binding;
use crate::json::{self, Json, Object};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Scope {
    /// The parts from which the usual spelling is rebuilt.
    Compact {
        transaction_id: String,
        priority: String,
        /// Microseconds before the commit, wrapping: a small number takes fewer bytes than a time.
        opened_before: i64,
    },
    /// Any other scope, as it was given.
    Verbatim(Json),
}

impl Scope {
    /// Compact only if that gives back every byte of `scope`.
    pub(crate) fn from_json(
        scope: Json,
        binding: &Binding,
        durability: &Json,
        committed_at: i64,
    ) -> Self {
        Self::extract(scope.as_str(), committed_at)
            .filter(|compact| compact.to_json(binding, durability, committed_at) == scope.as_str())
            .unwrap_or(Self::Verbatim(scope))
    }

    fn extract(scope: &str, committed_at: i64) -> Option<Self> {
        let scope = Object::parse(scope).ok()?;
        let compatibility = Object::parse(scope.get("compatibility")?).ok()?;
        Some(Self::Compact {
            transaction_id: json::as_string(scope.get("transaction_id")?)?,
            priority: json::as_string(compatibility.get("priority")?)?,
            opened_before: committed_at.wrapping_sub(scope.get("opened_at")?.parse().ok()?),
        })
    }

    pub(crate) fn to_json(
        &self,
        binding: &Binding,
        durability: &Json,
        committed_at: i64,
    ) -> String {
        match self {
            Self::Verbatim(scope) => scope.to_string(),
            Self::Compact { transaction_id, priority, opened_before } => format!(
                concat!(
                    r#"{{"transaction_id":{},"compatibility":{{"binding":{{{}}},"#,
                    r#""durability":{},"priority":{}}},"opened_at":{}}}"#
                ),
                Json::string(transaction_id),
                binding.json_members(),
                durability,
                Json::string(priority),
                committed_at.wrapping_sub(*opened_before),
            ),
        }
    }
}

/// Whether two scopes agree in their `compatibility` member. A scope without one is compared
/// whole, because nothing says which part of it may change on a retry.
pub(crate) fn compatible(left: &str, right: &str) -> bool {
    let compatibility = |scope| Object::parse(scope).ok()?.get("compatibility");
    match (compatibility(left), compatibility(right)) {
        (Some(left), Some(right)) => json::same(left, right),
        _ => json::same(left, right),
    }
}
