//! Who has a lease, for one who waits for it.

use std::time::Duration;

use mvcc_log_history::{HistoryError, lock};

use super::Lease;
use super::notes::{Claims, bucket_and_prefix, claim_name};
use crate::ArchiveError;

/// The next claim is asked for by its name. It may have come and gone, so they are listed this often.
const LISTING_INTERVAL: Duration = Duration::from_secs(15);

/// Who has an archive.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Holder {
    /// It can be taken.
    Nobody,
    /// This process has it, and has not been heard from yet.
    Silent(String),
    /// This process has it, and was heard from within its lease.
    Alive(String),
    /// Another process on this machine backs the very same database up.
    Here,
}

impl Lease {
    /// Writes nothing. What it hears counts towards the silence that taking the lease needs.
    pub(crate) fn holder(&self) -> Result<Holder, ArchiveError> {
        let (mut listed, now) = (lock(&self.listed), self.clock.instant());
        if let Some((at, claims)) = &*listed
            && now < *at + LISTING_INTERVAL
        {
            let next = claim_name(claims.numbers.last().map_or(1, |last| last + 1));
            if !self.store.has(&next).map_err(HistoryError::io(self.store.location()))? {
                match self.holder_of(claims)? {
                    Holder::Nobody => {}
                    holder => return Ok(holder),
                }
            }
        }
        self.holder_of(&listed.insert((now, Claims::read(&*self.store)?)).1)
    }

    fn holder_of(&self, Claims { numbers, latest }: &Claims) -> Result<Holder, ArchiveError> {
        if let Some(released) = latest.as_ref().filter(|claim| claim.is_released) {
            lock(&self.pulses.heard).remove(&released.pulse.1);
        }
        let prefix = bucket_and_prefix(&*self.store).1;
        let is_void = latest.as_ref().is_some_and(|it| it.seat == self.seat || it.prefix != prefix);
        if numbers.is_empty() || is_void {
            return Ok(Holder::Nobody);
        }
        self.listen_to(latest.as_ref())
    }
}
