//! Reads how the stream ends, which decides what may be published next.

use async_nats::jetstream::stream::{Info, State};
use mvcc_log_cdc::{Position, Stamp};

use super::bookmark::{Bookmark, Settled};
use super::link::Link;
use super::mark::{Mark, Options, Part, chained};
use super::window::MAX_MESSAGES;
use crate::error::Fault;

/// The header of the message that the server adds when the last one of a subject has expired.
const MARKER_HEADER: &str = "Nats-Marker-Reason";

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Ending {
    /// Between transactions.
    #[default]
    Whole,
    /// After `count` events of a transaction, which began at digest `base`.
    Partial { count: u64, base: u64, snapshot: bool },
    /// In a gap event.
    Gap,
    /// In messages that are gone, or that do not follow from each other.
    Unknown,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(super) struct Tail {
    pub(super) sequence: u64,
    pub(super) digest: u64,
    pub(super) ending: Ending,
    /// The position after the last whole transaction.
    pub(super) position: Option<Position>,
    pub(super) options: Option<Options>,
    /// The last message's stamp.
    pub(super) stamp: Option<Stamp>,
    /// The position of the snapshot that it ends in part of.
    pub(super) unfinished_snapshot: Option<Position>,
}

impl Tail {
    /// Returns the tail, and the highest epoch that has written.
    pub(super) fn read(
        link: &Link,
        info: &Info,
        bookmark: &Bookmark,
    ) -> Result<(Self, u64), Fault> {
        let State { first_sequence: first, last_sequence: last, .. } = info.state;
        let settled = bookmark.settled.as_ref().filter(|settled| settled.sequence <= last);
        // When a publish fails because another message took its number, those in flight behind it may still be
        // stored. That can only be within one window of the end.
        let unsettled = settled.map_or(1, |settled| (settled.sequence + 1).min(last));
        let start = unsettled.max(last.saturating_sub(MAX_MESSAGES as u64)).max(first).max(1);
        let mut digest =
            settled.filter(|settled| settled.sequence + 1 == start).map(|settled| settled.digest);
        let (mut last_mark, mut is_broken, mut epoch) = (None, false, bookmark.epoch);
        // Whether anything after the bookmark is ours or may have been.
        let mut has_unsettled =
            settled.is_none_or(|settled| start > settled.sequence + 1 && !bookmark.is_quiet);
        for sequence in start..=last {
            let is_unsettled = settled.is_none_or(|settled| sequence > settled.sequence);
            let Some(message) = link.message(&info.config.name, sequence)? else {
                if !(is_unsettled && bookmark.is_quiet) {
                    (last_mark, is_broken) = (None, true);
                    has_unsettled |= is_unsettled;
                }
                continue;
            };
            if message.headers.get(MARKER_HEADER).is_some() {
                continue;
            }
            let mark = Mark::of(&message)?.ok_or_else(|| foreign(message.sequence))?;
            let follows =
                digest.is_none_or(|digest| chained(digest, &message.payload) == mark.digest);
            is_broken = mark.part != Part::Gap && (is_broken || !follows);
            (digest, epoch) = (Some(mark.digest), epoch.max(mark.epoch));
            (last_mark, has_unsettled) = (Some(mark), has_unsettled || is_unsettled);
        }
        let at_bookmark = |ending| Self {
            sequence: last,
            digest: settled.map_or(0, |settled| settled.digest),
            ending,
            position: settled.map(|settled| settled.position.0),
            options: settled.map(|settled| settled.options.clone()),
            stamp: None,
            unfinished_snapshot: None,
        };
        let is_current = |settled: &Settled| {
            !has_unsettled && last_mark.as_ref().is_none_or(|mark| mark.digest == settled.digest)
        };
        let tail = if last == 0 || settled.is_some_and(is_current) {
            at_bookmark(Ending::Whole)
        } else {
            last_mark
                .filter(|_| !is_broken)
                .map_or_else(|| at_bookmark(Ending::Unknown), |mark| Self::after(last, mark))
        };
        Ok((tail, epoch))
    }

    fn after(sequence: u64, mark: Mark) -> Self {
        let (ending, position) = match mark.part {
            Part::Last => (Ending::Whole, Some(mark.to)),
            Part::More => (
                Ending::Partial { count: mark.index, base: mark.base, snapshot: mark.snapshot },
                mark.from,
            ),
            Part::Gap => (Ending::Gap, mark.from),
        };
        Self {
            sequence,
            digest: mark.digest,
            ending,
            position: position.map(|stored| stored.0),
            options: Some(mark.options),
            stamp: mark.stamp,
            unfinished_snapshot: (mark.snapshot && mark.part == Part::More).then_some(mark.to.0),
        }
    }

    pub(super) fn needs_snapshot(&self) -> bool {
        !matches!(self.ending, Ending::Whole | Ending::Partial { snapshot: false, .. })
    }
}

fn foreign(sequence: u64) -> Fault {
    Fault::refused(format_args!(
        "it holds other data (message {sequence} is not from mvcc-log), so it is left as it is"
    ))
    .advise("choose another stream, or delete that message")
}
