//! A snapshot's fingerprint that is taken while its rows are read, which saves a pass over the database.

use super::Snapshot;
use crate::database::{Digester, Fingerprint, Scope, StatusDigest};
use crate::live::Promiser;
use crate::{HistoryError, Position};

/// A fingerprint that a [`Snapshot`] owes.
pub struct LateFingerprint {
    pub(super) scope: Scope,
    pub(super) stamp: Option<StatusDigest>,
    /// A follower holds the promise too.
    pub(super) promiser: Promiser,
}

impl Snapshot {
    pub(crate) fn fingerprint(&self, scope: Scope) -> Result<Fingerprint, HistoryError> {
        self.image.fingerprint(&self.base, scope)
    }

    /// What to feed the rows to, while the fingerprint is owed.
    pub fn digester(&self) -> Option<Digester<'_>> {
        let owed = self.late.as_ref().filter(|late| late.promiser.promise().get().is_none())?;
        Some(Digester::new(&self.image, &self.base, owed.scope))
    }

    /// Takes the digester back, once the rows have been fed to it.
    pub fn keep_digest(&self, digester: Digester<'_>) -> Result<(), HistoryError> {
        let found = digester.finish()?;
        if let Some(late) = &self.late {
            late.promiser.keep(Some(Fingerprint { stamp: late.stamp, ..found }));
        }
        Ok(())
    }

    /// The snapshot's position with the fingerprint that was owed; `None` if none was.
    pub fn complete(&self, position: Position) -> Result<Option<Position>, HistoryError> {
        if let Some(unfed) = self.digester() {
            self.keep_digest(unfed)?;
        }
        let kept = self.late.as_ref().and_then(|late| *late.promiser.promise().get()?);
        Ok(kept.map(|fingerprint| Position { fingerprint: Some(fingerprint), ..position }))
    }
}
