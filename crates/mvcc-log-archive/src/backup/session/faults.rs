//! What keeps the newest commit from being restored, and what a session does about it.

use mvcc_log_history::{ErrorKind, FileStamp, HistoryError, lock};

use super::Session;
use crate::backup::chores::Wake;
use crate::lease::Completeness;
use crate::recorder::Recorder;
use crate::{ArchiveError, BackupEvent};

const MEND_DATABASE: &str =
    "stop the application, and restore the last sound state from the archive";

#[derive(Default)]
pub(crate) struct Faults {
    /// An object that is lost or damaged, until a new base has taken its place.
    archive: Option<HistoryError>,
    /// The first segment of the latest such base.
    healing_from: u64,
    /// That base's last segment, once it is saved.
    healed_at: Option<u64>,
    /// An object that the store will not give.
    refusal: Option<HistoryError>,
    /// The structure of the database's pages.
    pages: Option<HistoryError>,
    /// A bad frame, after which there may be commits.
    pub(super) log: Option<HistoryError>,
    /// The problem that was reported last.
    reported: Option<String>,
    /// The decayed page that was reported last.
    reported_page: Option<u32>,
}

impl Faults {
    pub(crate) fn first(&self) -> Option<&HistoryError> {
        self.all().next()
    }

    pub(crate) fn is_only_in_log(&self) -> bool {
        self.log.is_some() && self.all().count() == 1
    }

    fn all(&self) -> impl Iterator<Item = &HistoryError> {
        [&self.log, &self.pages, &self.archive, &self.refusal].into_iter().flatten()
    }

    pub(super) fn is_healing(&self) -> bool {
        self.archive.is_some()
    }
}

impl Session {
    /// Goes on with a base that builds on nothing before it.
    pub(crate) fn heal(&mut self, damage: HistoryError) -> Result<(), ArchiveError> {
        let mut first = 0;
        self.with_recorder(|recorder| {
            recorder.start_afresh().and_then(|()| recorder.end_segment())?;
            first = recorder.last_segment() + 1;
            Ok(())
        })?;
        let remedy = "the backup is storing a new base, after which later commits can be restored";
        (self.tail, self.faults.archive) = (None, Some(damage.with_remedy(remedy)));
        (self.faults.healing_from, self.faults.healed_at) = (first, None);
        self.report_faults();
        Ok(())
    }

    /// Acts on what the upkeep has found, and gives it more to check.
    pub(crate) fn attend_to_findings(&mut self) -> Result<(), ArchiveError> {
        let chores = self.outbox.chores.clone();
        let mut findings = lock(&chores.findings);
        let (structure, damage) = (findings.structure.take(), findings.damage.take());
        drop(findings);
        structure.map_or(Ok(()), |(pass, outcome)| self.note_structure(pass, outcome))?;
        if let Some((_, damage)) = damage.filter(|&(as_of, _)| as_of >= self.faults.healing_from) {
            self.heal(damage).and_then(|()| self.catch_up())?;
        }
        Ok(())
    }

    /// Checks the structure of pages that still lack that, as a backup ends.
    pub(crate) fn check_structure(&mut self) -> Result<(), ArchiveError> {
        let Some(pass) = self.recorder.as_ref().and_then(Recorder::unchecked_pass) else {
            return Ok(());
        };
        let outcome = lock(&self.outbox.chores.upkeep).check_structure(self.now);
        outcome.map_or(Ok(()), |outcome| self.note_structure(pass, outcome))
    }

    fn note_structure(
        &mut self,
        pass: u64,
        outcome: Result<(), HistoryError>,
    ) -> Result<(), ArchiveError> {
        if self.recorder.as_ref().and_then(Recorder::unchecked_pass) != Some(pass) {
            return Ok(());
        }
        self.faults.pages = outcome.err().map(|it| it.with_remedy(MEND_DATABASE));
        if self.faults.pages.is_none() {
            self.with_recorder(Recorder::note_checked)?;
        }
        Ok(())
    }

    /// Brings the faults up to date, and reports those that have come or gone.
    pub(crate) fn review_faults(&mut self) {
        let ((saved, delivered), is_saved) = (self.outbox.segments(), self.save_due_in().is_none());
        self.faults.refusal =
            lock(&self.outbox.chores.findings).refusal.as_ref().map(HistoryError::repeated);
        let Some(recorder) = &self.recorder else { return };
        if self.faults.archive.is_some() && recorder.pages.is_exact() && is_saved {
            let last = *self.faults.healed_at.get_or_insert(saved);
            self.faults.archive.take_if(|_| delivered >= last);
        }
        let (decayed, pass) = (recorder.pages.decayed, recorder.unchecked_pass());
        if let Some(page) = decayed
            && self.faults.reported_page.replace(page) != Some(page)
        {
            let cause = format!(
                "page {page} is no longer as the engine wrote it. The archive has the sound one, and takes no new base meanwhile"
            );
            let remedy = "check the disk, and restore the archive's newest state over the database";
            let damage = HistoryError::new(ErrorKind::Corrupt, &self.database, cause, remedy);
            self.events.push(BackupEvent::Trouble(damage.into()));
        }
        let earlier =
            std::mem::replace(&mut lock(&self.outbox.chores.findings).unchecked_pass, pass);
        if pass.is_some() && pass != earlier {
            self.outbox.wake(Wake::Upkeep);
        }
        self.report_faults();
    }

    fn report_faults(&mut self) {
        let problem = self.faults.first().map(HistoryError::problem);
        if std::mem::replace(&mut self.faults.reported, problem.clone()) != problem {
            let fault = self.faults.first().map(HistoryError::repeated);
            self.events.push(fault.map_or(BackupEvent::Restorable, BackupEvent::Unrestorable));
        }
    }

    /// The stamps of the database and its log. Take them before a look, for [`attest`](Self::attest).
    pub(crate) fn stamps(&self) -> Option<[Option<FileStamp>; 2]> {
        Some([FileStamp::of(&self.database).ok()?, FileStamp::of(self.log_path.as_ref()?).ok()?])
    }

    /// Lets the pulse say that the archive is complete while the files have these stamps, or with `None` stops that.
    pub(crate) fn attest(&self, stamps: Option<[Option<FileStamp>; 2]>) {
        let known = self.recorder.as_ref().filter(|it| it.is_watching()).zip(self.log_path.clone());
        *lock(&self.outbox.witness.completeness) =
            known.zip(stamps).map(|((recorder, log_path), [database, log])| {
                let files = [(self.database.clone(), database), (log_path, log)];
                Completeness { token: recorder.end_token(), files, at: self.clocks }
            });
    }
}
