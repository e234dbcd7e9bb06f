//! The queue between the tailer and the consumer.

use std::collections::VecDeque;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::mirror::Segment;
use crate::{Base, HistoryError, Position};

/// With this much waiting, the tailer waits too, and may then miss a checkpoint.
const MAX_BYTES: u64 = 256 << 20;
/// What a message costs besides its frames.
const MESSAGE_COST: u64 = 256;

pub(crate) enum Message {
    Frames(Segment),
    /// The log was read to its end for the first time.
    CaughtUp,
    /// A checkpoint did not cut the log, and the frames from here on use this base's ids.
    Rebase(Base),
    /// The log was cut and nothing was missed.
    NewGeneration(Base),
    /// A position at the start of the new generation.
    Anchor(Position),
    /// The last message.
    Failed(HistoryError),
}

impl Message {
    fn cost(&self) -> u64 {
        MESSAGE_COST + if let Self::Frames(segment) = self { segment.frames.len } else { 0 }
    }
}

#[derive(Default)]
struct State {
    messages: VecDeque<Message>,
    bytes: u64,
    closed: bool,
}

#[derive(Default)]
pub(super) struct Backlog {
    state: Mutex<State>,
    changed: Condvar,
}

impl Backlog {
    pub(super) fn push(&self, message: Message) {
        let is_full = |state: &mut State| state.bytes > MAX_BYTES && !state.closed;
        let mut state =
            self.changed.wait_while(self.lock(), is_full).unwrap_or_else(PoisonError::into_inner);
        state.bytes += message.cost();
        state.messages.push_back(message);
        drop(state);
        self.changed.notify_all();
    }

    pub(super) fn pop(&self, wait: Duration) -> Option<Message> {
        let waited =
            self.changed.wait_timeout_while(self.lock(), wait, |state| state.messages.is_empty());
        let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        let message = state.messages.pop_front()?;
        if state.bytes > MAX_BYTES {
            self.changed.notify_all();
        }
        state.bytes -= message.cost();
        Some(message)
    }

    pub(super) fn bytes(&self) -> u64 {
        self.lock().bytes
    }

    pub(super) fn close(&self) {
        self.lock().closed = true;
        self.changed.notify_all();
    }

    pub(super) fn is_closed(&self) -> bool {
        self.lock().closed
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
