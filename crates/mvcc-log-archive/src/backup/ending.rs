//! A backup's last turns: the pages that are still wanted, the last segment, and the wait for its upload.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use mvcc_log_history::{ErrorKind, HistoryError, Next, lock};

use super::session::Session;
use super::{BackupEvent, BackupMode, BackupReport};
use crate::ArchiveError;

/// Each break starts the comparison of pages again, so after this many the end is given up.
const MAX_BREAKS: u64 = 100;
/// Staged segments are given up on after this long with no upload. They stay for the next run.
const UPLOAD_PATIENCE: Duration = Duration::from_secs(120);
/// A store that loses so many new bases in a row is given up on.
const MAX_HEALS: u32 = 2;
/// So often the last check is tried again if the store does not answer.
const MAX_FAILED_AUDITS: u32 = 5;

#[derive(Default)]
pub(super) struct Ending {
    /// The session's breaks at the first of these turns.
    breaks_before: Option<u64>,
    /// The last segment that the archive has, and since when.
    delivered: Option<(u64, Instant)>,
    /// Set once nothing more is saved.
    report: Option<BackupReport>,
    /// Why the database could not be read to its end.
    unread: Option<HistoryError>,
    heals: u32,
    failed_audits: u32,
}

impl Ending {
    pub(super) fn report(&self) -> Option<BackupReport> {
        self.report
    }

    pub(super) fn turn(
        &mut self,
        session: &mut Session,
        now: Instant,
    ) -> Result<Next, ArchiveError> {
        session.outbox.hurry();
        session.is_ending = true;
        if self.report.is_none() {
            match self.add_pages(session, now) {
                Ok(Some(next)) => return Ok(next),
                Ok(None) => {
                    if !session.options.stop.load(Ordering::Relaxed) {
                        session.check_structure()?;
                    }
                    session.save_last()?
                }
                // What was read before is sound, and still goes to the archive.
                Err(ArchiveError::Source(error)) => {
                    self.unread = Some(error);
                    session.save()?;
                }
                Err(error) => return Err(error),
            }
            self.report = Some(session.report());
        }
        let (saved, delivered) = session.outbox.segments();
        if !session.outbox.is_drained()? || delivered < saved {
            return self.await_upload(session, now);
        }
        self.unread.take().map_or(Ok(()), Err)?;
        let chores = session.outbox.chores.clone();
        let mut upkeep = lock(&chores.upkeep);
        let found = match upkeep.audit_last(now, chores.delivered()) {
            Err(error)
                if error.kind() == ErrorKind::Busy && self.failed_audits < MAX_FAILED_AUDITS =>
            {
                self.failed_audits += 1;
                return Ok(Next::In(Duration::from_secs(1)));
            }
            found => found?,
        };
        match found {
            Some((_, damage)) if self.heals == MAX_HEALS => return Err(damage.into()),
            Some((_, damage)) => {
                (self.report, self.heals) = (None, self.heals + 1);
                return session.heal(damage).map(|()| Next::In(Duration::ZERO));
            }
            None => {}
        }
        upkeep.review_refusal(&chores);
        if chores.has_archive() {
            session.events.extend(upkeep.finish(now).err().map(BackupEvent::Trouble));
        }
        session.review_faults();
        session.faults.first().map_or(Ok(Next::Done), |fault| Err(fault.repeated().into()))
    }

    /// `None` once no more pages are wanted.
    fn add_pages(
        &mut self,
        session: &mut Session,
        now: Instant,
    ) -> Result<Option<Next>, ArchiveError> {
        match self.breaks_before {
            Some(_) => session.catch_up()?,
            None => session.catch_up_fully()?,
        }
        let breaks_before = *self.breaks_before.get_or_insert(session.breaks);
        if session.options.finishes_base {
            session.renew_base()?;
        }
        // An interrupted base is started again later, but without an image nothing newer can be restored.
        let leaves_base =
            session.options.stop.load(Ordering::Relaxed) || !session.options.finishes_base;
        let wants_pages = match leaves_base {
            true => session.options.mode != BackupMode::Once && session.lacks_image(),
            false => session.wants_pages(),
        };
        if !wants_pages {
            return Ok(None);
        }
        if session.breaks > breaks_before + MAX_BREAKS {
            let reason = "checkpoints come too quickly for its pages to be stored";
            let remedy = "run the application under the backup, which holds them";
            return Err(ArchiveError::refused(&session.database, reason, remedy));
        }
        if !session.add_pages(4)? && session.outbox.is_congested() {
            return self.await_upload(session, now).map(Some);
        }
        Ok(Some(Next::In(Duration::ZERO)))
    }

    fn await_upload(&mut self, session: &Session, now: Instant) -> Result<Next, ArchiveError> {
        let (_, delivered) = session.outbox.segments();
        self.delivered.take_if(|&mut (earlier, _)| earlier != delivered);
        let (_, since) = *self.delivered.get_or_insert((delivered, now));
        if let Some(left) = (since + UPLOAD_PATIENCE).checked_duration_since(now) {
            return Ok(Next::In(left));
        }
        let staging = session.outbox.local.location().display();
        let reason = format!("it cannot be reached, so the latest changes are still in {staging}");
        let remedy = "run the backup again to upload them";
        Err(ArchiveError::refused(session.outbox.archive.path(), reason, remedy))
    }
}
