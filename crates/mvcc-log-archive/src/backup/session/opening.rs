//! Claims an archive, and sets a recorder up at its end.

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use mvcc_log_history::archive::{Label, Time};
use mvcc_log_history::{HistoryOptions, Opening, lock};

use super::{Changes, Faults, Session};
use crate::backup::outbox::{Destination, Outbox};
use crate::recorder::{BasePolicy, Recorder, Setup};
use crate::{ArchiveError, BackupEvent, BackupMode, BackupOptions};

/// Who waits for a session to open.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Caller {
    /// A run that has nothing to do before, so it waits for a store that is in trouble.
    Start,
    /// A turn, which is tried again. A database that has never had a checkpoint is taken for a new one meanwhile.
    Turn,
}

impl Session {
    /// While a remote store is away, the machine that wrote it last goes on in its staging folder.
    pub(crate) fn open(
        database: &Path,
        to: &mut Destination,
        options: &BackupOptions,
        caller: Caller,
        now: Instant,
        events: &mut Vec<BackupEvent>,
    ) -> Result<Self, ArchiveError> {
        let mut session = Self {
            database: database.to_owned(),
            options: options.clone(),
            reading: HistoryOptions { reader: options.reader.clone(), ..Default::default() },
            now,
            clocks: options.clock.read(),
            events: Vec::new(),
            intake: None,
            outbox: Outbox::open(database, to, options, now)?,
            index: Arc::default(),
            recorder: None,
            tail: None,
            log_path: None,
            absent_at: None,
            has_seen_database: false,
            changes: Changes::None,
            changed_len: 0,
            has_unsaved_pages: false,
            gap: None,
            confirmed_at: Time(0),
            saved_at: None,
            active_at: None,
            breaks: 0,
            checkpoints: 0,
            watched_runs: 0,
            faults: Faults::default(),
            wal_mode: Default::default(),
            is_ending: false,
        };
        let own_end = session.own_end()?;
        let may_go_alone =
            options.mode != BackupMode::Once && !options.is_standby && !session.outbox.was_sealed;
        to.wrote_last = may_go_alone && own_end.is_some();
        if options.mode == BackupMode::Once {
            session.reading.stop = options.stop.clone();
        }
        if caller == Caller::Start && !to.wrote_last {
            to.wait_until(&options.stop);
        }
        let mut connect = || {
            session.outbox.connect(now, |unsent| events.push(BackupEvent::Trouble(unsent)))?;
            session.index = session.outbox.archive.index()?;
            session.resume()
        };
        let connected = options.pulses.unless_down(&**to.archive.store(), now, &mut connect);
        to.stop_waiting();
        let confirmed_at = match connected {
            Err(error) if may_go_alone && error.outage().is_some() => {
                // Some of what was staged may have been sent, or set aside.
                let own_end = session.own_end()?;
                let (opening, setup) = (Opening::take(database, &session.reading), session.setup());
                let is_new = |opening: &Opening| {
                    caller == Caller::Turn
                        && options.mode == BackupMode::AwaitAndFollow
                        && opening.base().boundary.0 == 0
                        && session.index.is_empty()
                        && session.outbox.is_drained().unwrap_or(false)
                };
                let recorder = match (&own_end, &opening) {
                    (Some(label), Ok(opening)) => Recorder::after(label, opening, &setup)?,
                    (None, Ok(opening)) if is_new(opening) => Some(Recorder::new(&setup)),
                    _ => None,
                };
                session.recorder = Some(recorder.ok_or(error)?);
                own_end.and_then(|label| label.head).map(|head| head.confirmed_at)
            }
            connected => connected.map(|()| session.index.confirmed_at())?,
        };
        lock(&session.outbox.chores.upkeep).note_previous_run(confirmed_at.unwrap_or_default());
        Ok(session)
    }

    /// The label of the last segment that this machine has staged or sent.
    fn own_end(&self) -> Result<Option<Label>, ArchiveError> {
        self.outbox.staging.as_ref().map_or(Ok(None), |staging| staging.last_label())
    }

    fn setup(&self) -> Setup {
        Setup {
            out: self.outbox.local.clone(),
            staging: self.outbox.staging.clone(),
            key: self.options.reader.key.clone(),
            policy: BasePolicy {
                percent: self.options.archive.rebase_percent,
                age: self.options.retain.map(|retain| retain / 2),
            },
            clock: self.options.clock.clone(),
        }
    }

    /// Goes on from what the archive had when it was last looked at.
    pub(super) fn resume(&mut self) -> Result<(), ArchiveError> {
        let (recorder, damage) = Recorder::resume(&self.outbox.archive, &self.setup())?;
        (self.recorder, self.tail, self.gap, self.confirmed_at) =
            (Some(recorder), None, None, Time(0));
        (lock(&self.outbox.chores.findings).structure, self.wal_mode.reached) = (None, None);
        damage.map_or(Ok(()), |damage| self.heal(damage))
    }
}
