//! The right to write a remote archive.
//!
//! Claims are numbered objects, each created only if its number is free, so of two takers one fails. A claim holds while
//! its holder's [pulse](pulse) beats. No clock is compared with another's: the holder counts from before it sent a beat,
//! and a newcomer from after it read one. `docs/archive.md` argues the main cases.
//!
//! If a claim is removed, the holder makes a new one at its next listing. Until then the segments' numbers alone keep a
//! second writer out.

mod holder;
mod notes;
mod pulse;
mod watch;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use mvcc_log_history::archive::FORMAT;
use mvcc_log_history::{HistoryError, lock};
use mvcc_log_store::Store;

pub use self::holder::Holder;
pub use self::notes::LONGEST_LEASE;
pub(crate) use self::notes::{
    Beat, LOCK_FILE, Signature, decode, encode, end_token, own_name, printable,
};
use self::notes::{
    Claim, Claims, bucket_and_prefix, claim_name, claim_numbers, length_of, pulse_name,
};
pub use self::pulse::Pulses;
pub(crate) use self::pulse::{Completeness, Pulse, Witness};
use self::pulse::{Home, LastBeat};
pub(crate) use self::watch::known_until;
use crate::claim::ClaimedFolder;
use crate::clock::Clock;
use crate::{ArchiveError, BackupOptions, random};

/// A shorter lease would lapse during an ordinary request.
pub const SHORTEST_LEASE: Duration = Duration::from_secs(1);
const UNKNOWN_HOLDER: &str = "a process whose name cannot be read";

pub(crate) struct Lease {
    store: Arc<dyn Store>,
    pulses: Arc<Pulses>,
    witness: Arc<Witness>,
    clock: Clock,
    length: Duration,
    id: u64,
    pub(crate) seat: u64,
    /// Whether a command has to end before this can lapse.
    fences: bool,
    /// The claims as a newcomer last listed them.
    listed: Mutex<Option<(Instant, Claims)>>,
    held: Mutex<Option<Held>>,
}

struct Held {
    number: u64,
    claim: Claim,
    pulse: Arc<Pulse>,
    /// The pulse's life at the claim; `None` once there is reason to doubt the claim.
    life: Option<u64>,
}

impl Lease {
    /// A lease that is not taken yet.
    pub(crate) fn new(
        store: Arc<dyn Store>,
        seat: u64,
        witness: Arc<Witness>,
        options: &BackupOptions,
    ) -> Self {
        Self {
            store,
            pulses: options.pulses.clone(),
            witness,
            clock: options.clock.clone(),
            length: options.lease.clamp(SHORTEST_LEASE, LONGEST_LEASE),
            id: random(),
            seat,
            fences: options.is_standby,
            listed: Mutex::default(),
            held: Mutex::default(),
        }
    }

    /// Whether nobody else can have taken it.
    pub(crate) fn is_held(&self) -> bool {
        lock(&self.held).as_ref().is_some_and(Held::is_trusted)
    }

    /// Takes it, or takes it again after a silence. Returns whether nobody else has had it since this machine.
    pub(crate) fn take(&self) -> Result<bool, ArchiveError> {
        let Claims { numbers, latest } = Claims::read(&*self.store)?;
        let prefix = bucket_and_prefix(&*self.store).1;
        let number = numbers.last().map_or(1, |last| last + 1);
        let is_own =
            numbers.is_empty() || latest.as_ref().is_some_and(|claim| claim.seat == self.seat);
        if !is_own && latest.as_ref().is_none_or(|claim| claim.prefix == prefix) {
            match self.listen_to(latest.as_ref())? {
                Holder::Alive(name) => {
                    return Err(ArchiveError::taken(self.store.location(), &name));
                }
                Holder::Silent(name) => return Err(self.contested(&name)),
                Holder::Nobody | Holder::Here => {}
            }
        }
        let pulse = self.pulses.in_bucket(&self.store, self.length, &self.clock);
        let life = pulse.join(&self.witness)?;
        pulse.fences.fetch_or(self.fences, std::sync::atomic::Ordering::Relaxed);
        let Home::Store(home) = &pulse.home else { return Err(self.contested(UNKNOWN_HOLDER)) };
        let claim = Claim {
            format: FORMAT,
            id: self.id,
            holder: own_name(),
            seat: self.seat,
            millis: self.length.as_millis() as u64,
            prefix,
            pulse: (bucket_and_prefix(&**home).1, pulse.id),
            is_released: false,
        };
        // From here the claim may be in the store, whatever the answers are, and has to be given up in the end.
        *lock(&self.held) =
            Some(Held { number, claim: claim.clone(), pulse: pulse.clone(), life: None });
        // Old claims are removed, so a number can be free although later ones are taken.
        if !self.create(number, &claim)? || claim_numbers(&*self.store)?.last() != Some(&number) {
            return Err(self.contested("a process that started at the same moment"));
        }
        lock(&self.held).iter_mut().for_each(|held| held.life = Some(life));
        let dead = latest.filter(|old| {
            !old.is_released && old.pulse.0 == claim.prefix && old.pulse.1 != pulse.id
        });
        let dead =
            dead.filter(|old| is_own || self.is_silent(old)).map(|old| pulse_name(old.pulse.1));
        // Old claims and pulses do no harm if they cannot be removed.
        let _ = self.store.delete(&Vec::from_iter(numbers.into_iter().map(claim_name).chain(dead)));
        Ok(is_own)
    }

    /// Makes the backup take the lease again if its claim is gone, as after a bucket's lifecycle rule.
    pub(crate) fn confirm(&self) -> Result<(), HistoryError> {
        let Some(number) = lock(&self.held).as_ref().map(|held| held.number) else { return Ok(()) };
        if !self.store.has(&claim_name(number)).map_err(HistoryError::io(self.store.location()))? {
            if let Some(held) = lock(&self.held).as_mut().filter(|held| held.number == number) {
                held.life = None;
            }
            (self.witness.wake)();
        }
        Ok(())
    }

    /// Lets the next writer in with no wait.
    pub(crate) fn release(&self) {
        let Some(held) = lock(&self.held).take() else { return };
        let release = Claim { is_released: true, ..held.claim.clone() };
        if held.is_trusted() && self.create(held.number + 1, &release).is_ok() {
            let _ = self.store.delete(&[claim_name(held.number)]);
        } else {
            held.pulse.give_up(held.claim.id);
        }
    }

    /// Who else holds it or held it last, if that can be found out.
    pub(crate) fn rival(&self) -> Option<String> {
        let claim = Claims::read(&*self.store).ok()?.latest?;
        (claim.seat != self.seat).then(|| printable(&claim.holder))
    }

    /// Stores a claim; `false` if another claim has that number.
    fn create(&self, number: u64, claim: &Claim) -> Result<bool, ArchiveError> {
        let (name, failed) = (claim_name(number), ArchiveError::io(self.store.location()));
        if self.store.create_if_free(&name, &encode(claim)).map_err(failed)? {
            return Ok(true);
        }
        // The answer to a first try may have been lost.
        Ok(notes::read::<Claim>(&*self.store, &name)?.is_some_and(|(stored, _)| stored == *claim))
    }

    /// Reads the holder's pulse. `Nobody` if it has left, or was silent for its whole lease. `None` is a claim that cannot
    /// be read.
    fn listen_to(&self, claim: Option<&Claim>) -> Result<Holder, ArchiveError> {
        let name = claim.map_or(UNKNOWN_HOLDER.into(), |claim| printable(&claim.holder));
        let (pulse, length) =
            claim.map_or((0, self.length), |it| (it.pulse.1, length_of(it.millis)));
        if claim.is_some_and(|claim| claim.is_released) {
            // One that has left while it was waited for was alive when this backup started.
            let heard = lock(&self.pulses.heard).remove(&pulse);
            let was_awaited = heard.is_some_and(|heard| !heard.was_alive);
            return Ok(if was_awaited { Holder::Alive(name) } else { Holder::Nobody });
        }
        let asked_at = self.clock.instant();
        let beat = claim.map(|claim| claim.beat(&self.store)).transpose()?.flatten();
        if let (Some(claim), Some((beat, _))) = (claim, &beat)
            && beat.given_up.contains(&claim.id)
        {
            return Ok(Holder::Nobody);
        }
        let (count, now) = (beat.as_ref().map(|(beat, _)| beat.count), self.clock.instant());
        let since = beat.and_then(|(_, age)| now.checked_sub(age.min(2 * length))).unwrap_or(now);
        let mut all = lock(&self.pulses.heard);
        let heard = all.entry(pulse).or_insert(LastBeat { count, since, was_alive: false });
        if count > heard.count {
            *heard = LastBeat { count, since, was_alive: true };
        }
        match (asked_at >= heard.since + length, heard.was_alive) {
            (true, _) => Ok(Holder::Nobody),
            (false, true) => Ok(Holder::Alive(name)),
            (false, false) => Ok(Holder::Silent(name)),
        }
    }

    fn is_silent(&self, claim: &Claim) -> bool {
        let heard = lock(&self.pulses.heard).get(&claim.pulse.1).copied();
        heard.is_some_and(|heard| self.clock.instant() >= heard.since + length_of(claim.millis))
    }

    fn contested(&self, holder: &str) -> ArchiveError {
        ArchiveError::Leased { path: self.store.location().to_owned(), holder: holder.into() }
    }
}

/// Stands for a staging folder on this running machine.
pub(crate) fn seat_of(staging: &ClaimedFolder) -> u64 {
    let mut seat = DefaultHasher::new();
    // A copy of the disk has the same folder, and boots under another id.
    let boot = std::fs::read("/proc/sys/kernel/random/boot_id")
        .unwrap_or_else(|_| random().to_le_bytes().into());
    (boot, encode(&staging.stamp_of_lock())).hash(&mut seat);
    seat.finish()
}

impl Held {
    fn is_trusted(&self) -> bool {
        self.life.is_some() && self.pulse.life() == self.life
    }
}
