//! The queue between the tailer and the consumer.

use std::collections::VecDeque;
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::{Duration, SystemTime};

use super::promise::Promise;
use super::{FrameRun, PageNews, Tailed};
use crate::{Base, ErrorKind, HistoryError, Position, lock};

/// With this much waiting, the tailer waits too, and may then miss a checkpoint.
const MAX_BYTES: u64 = 256 << 20;
/// What a message costs besides its frames.
const MESSAGE_COST: u64 = 256;
/// A look that is later than its pace by more than this has left commits unwatched.
const TOLERATED_DELAY: Duration = Duration::from_secs(2);

pub(crate) enum Message {
    Frames(FrameRun),
    /// The log was read to its end for the first time.
    CaughtUp,
    /// A checkpoint did not cut the log, and the frames from here on use this base's ids.
    Rebase(Base),
    /// The log was cut and nothing was missed.
    NewGeneration(Base),
    /// A position at the start of the new generation.
    Anchor(Position),
    /// What only a backup is sent: pages, places in the WAL, and damage.
    ForBackup(Tailed),
    /// The messages end here with this error, unless the promise is kept with a fingerprint.
    Unless(Promise, HistoryError),
    /// The last message.
    Failed(HistoryError),
}

impl Message {
    fn cost(&self) -> u64 {
        let len = match self {
            Self::Frames(run) => run.end.offset - run.start.offset,
            Self::ForBackup(
                Tailed::Pages(PageNews::Changed(pages)) | Tailed::PagedGeneration(_, pages),
            ) => (pages.numbers.len() * pages.page_size) as u64,
            _ => 0,
        };
        MESSAGE_COST + len
    }
}

#[derive(Default)]
struct State {
    messages: VecDeque<Message>,
    bytes: u64,
    closed: bool,
    /// For a backup: when the latest step began that found nothing more.
    read_all_at: Option<SystemTime>,
    /// For a backup: how long it is to the next step at most.
    pace: Option<Duration>,
}

#[derive(Default)]
pub(crate) struct Backlog {
    state: Mutex<State>,
    changed: Condvar,
}

impl Backlog {
    /// Waits while the consumer is far behind; `false` once it is gone.
    pub(super) fn wait_for_room(&self) -> bool {
        let is_full = |state: &mut State| state.bytes > MAX_BYTES && !state.closed;
        let waited = self.changed.wait_while(lock(&self.state), is_full);
        !waited.unwrap_or_else(PoisonError::into_inner).closed
    }

    pub(super) fn has_room(&self) -> bool {
        let state = lock(&self.state);
        state.bytes <= MAX_BYTES && !state.closed
    }

    pub(crate) fn push(&self, message: Message) {
        let mut state = lock(&self.state);
        state.bytes += message.cost();
        state.messages.push_back(message);
        drop(state);
        self.changed.notify_all();
    }

    pub(crate) fn tell_backup(&self, news: Tailed) {
        self.push(Message::ForBackup(news));
    }

    pub(super) fn pop(&self, wait: Duration) -> Option<Message> {
        let is_empty = |state: &mut State| state.messages.is_empty();
        let waited = self.changed.wait_timeout_while(lock(&self.state), wait, is_empty);
        let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        let message = state.messages.pop_front()?;
        if state.bytes > MAX_BYTES {
            self.changed.notify_all();
        }
        state.bytes -= message.cost();
        Some(message)
    }

    /// Waits for the tailer to catch up for the first time or to have a lot; `false` if it finds a gap before.
    pub(super) fn wait_for_start(&self) -> bool {
        let verdict = |state: &State| {
            let first = state.messages.iter().find_map(|message| match message {
                Message::CaughtUp => Some(true),
                Message::Failed(error) => Some(error.kind() != ErrorKind::Gap),
                _ => None,
            });
            first.or((state.bytes > MAX_BYTES / 8).then_some(true))
        };
        let waited = self.changed.wait_while(lock(&self.state), |state| verdict(state).is_none());
        verdict(&waited.unwrap_or_else(PoisonError::into_inner)) == Some(true)
    }

    pub(super) fn set_pace(&self, pace: Duration) {
        lock(&self.state).pace = Some(pace);
    }

    pub(super) fn note_read_all(&self, at: SystemTime) {
        lock(&self.state).read_all_at = Some(at);
    }

    pub(super) fn read_all_at(&self) -> Option<SystemTime> {
        lock(&self.state).read_all_at
    }

    /// The [`FrameRun::unwatched_since`] of frames that are seen at this time.
    pub(crate) fn unwatched_since(&self, seen_at: SystemTime) -> Option<SystemTime> {
        let state = lock(&self.state);
        let longest = state.pace?.saturating_add(TOLERATED_DELAY);
        state.read_all_at.filter(|&at| seen_at.duration_since(at).is_ok_and(|gap| gap > longest))
    }

    pub(super) fn is_closed(&self) -> bool {
        lock(&self.state).closed
    }

    pub(super) fn bytes(&self) -> u64 {
        lock(&self.state).bytes
    }

    pub(super) fn close(&self) {
        lock(&self.state).closed = true;
        self.changed.notify_all();
    }
}
