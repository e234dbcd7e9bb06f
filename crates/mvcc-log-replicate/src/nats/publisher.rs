//! Publishes transactions after the stream's tail, as the replicator with the newest epoch.

use async_nats::Subject;
use async_nats::jetstream::stream::Info;
use mvcc_log_cdc::{JsonOptions, Position, Transaction};

use super::bookmark::{Bookmark, Settled};
use super::events;
use super::link::Link;
use super::mark::{self, FORMAT, Mark, Options, Part, StoredPosition, chained};
use super::subjects::Subjects;
use super::tail::{Ending, Tail};
use super::window::{HEADER_OVERHEAD, Window};
use crate::Origin;
use crate::error::Fault;
use crate::target::now;

/// Within a batch, a newer epoch is looked for after so many messages.
const MESSAGES_BETWEEN_CHECKS: u64 = 2048;

/// What became of a transaction.
pub(super) enum Outcome {
    Published,
    /// After a gap event with this reason.
    PublishedAfterGap(String),
    /// The stream ends in part of another transaction, so only a snapshot can follow.
    DoesNotFit,
}

pub(super) struct Publisher {
    link: Link,
    stream: String,
    subjects: Subjects,
    message_limit: usize,
    events: JsonOptions,
    options: Options,
    epoch: u64,
    bookmark: Bookmark,
    /// As it will be once the window is drained.
    tail: Tail,
    window: Window,
    /// Messages that may still be sent before the epoch is checked.
    messages_until_check: u64,
}

impl Publisher {
    pub(super) fn new(
        link: Link,
        info: &Info,
        bookmark: Bookmark,
        tail: Tail,
        events: JsonOptions,
        options: Options,
    ) -> Result<Self, Fault> {
        let stream_limit =
            usize::try_from(info.config.max_message_size).ok().filter(|&limit| limit > 0);
        Ok(Self {
            stream: info.config.name.clone(),
            subjects: Subjects::of(&info.config)?,
            message_limit: stream_limit.unwrap_or(usize::MAX).min(link.max_payload()),
            window: Window::new(info.config.num_replicas > 1),
            epoch: bookmark.epoch,
            messages_until_check: MESSAGES_BETWEEN_CHECKS,
            link,
            events,
            options,
            bookmark,
            tail,
        })
    }

    /// `gap` is why the source gives a snapshot, if it has said.
    pub(super) fn publish(
        &mut self,
        transaction: &Transaction<'_>,
        gap: Option<String>,
    ) -> Result<Outcome, Fault> {
        if let Some(columns) = transaction.hidden_columns() {
            self.options.columns = columns;
        }
        let mut mark = Mark {
            format: FORMAT,
            epoch: self.epoch,
            part: Part::More,
            index: u64::MAX,
            snapshot: transaction.is_snapshot(),
            from: self.tail.position.map(StoredPosition),
            to: StoredPosition(transaction.position()),
            base: u64::MAX,
            digest: u64::MAX,
            options: self.options.clone(),
        };
        let (count, present) = match self.count_events(transaction, &mark) {
            Ok(counts) => counts,
            Err(fault) => return self.window.drain(&self.link).and(Err(fault)),
        };
        let mut outcome = Outcome::Published;
        mark.base = match (self.tail.ending, transaction.is_snapshot()) {
            (Ending::Partial { base, .. }, _) if present > 0 => base,
            (Ending::Whole, false) | (Ending::Gap, true) => self.tail.digest,
            (_, false) => return Ok(Outcome::DoesNotFit),
            (_, true) if self.tail.sequence == 0 => self.tail.digest,
            (ending, true) => {
                let reason = gap.unwrap_or_else(|| reason_for_gap(ending).to_owned());
                let event = format!(r#"{{"op":"gap","reason":{}}}"#, mark::encode(&reason)?);
                let mut gap_mark =
                    Mark { part: Part::Gap, index: 0, base: self.tail.digest, ..mark.clone() };
                self.send(self.subjects.gap(), &mut gap_mark, event.as_bytes())?;
                outcome = Outcome::PublishedAfterGap(reason);
                self.tail.digest
            }
        };
        mark.index = 0;
        events::for_each(transaction, self.events, |kind, event| {
            mark.index += 1;
            mark.part = if mark.index == count { Part::Last } else { Part::More };
            if mark.index <= present {
                Ok(())
            } else {
                self.send(self.subjects.event(kind), &mut mark, event)
            }
        })?;
        (self.tail.ending, self.tail.position) = (Ending::Whole, Some(transaction.position()));
        Ok(outcome)
    }

    /// Counts the events, and those of them that the stream ends in already. A transaction that could not be published
    /// to its end fails here, before any of it is.
    fn count_events(
        &self,
        transaction: &Transaction<'_>,
        longest_mark: &Mark,
    ) -> Result<(u64, u64), Fault> {
        let room =
            self.message_limit.saturating_sub(HEADER_OVERHEAD + mark::encode(longest_mark)?.len());
        let (present, mut digest) = match self.tail.ending {
            Ending::Partial { count, base, snapshot } if snapshot == transaction.is_snapshot() => {
                (count, base)
            }
            _ => (0, 0),
        };
        let mut count = 0;
        events::for_each(transaction, self.events, |kind, event| {
            count += 1;
            if count <= present {
                digest = chained(digest, event);
            } else if event.len() > room {
                return Err(events::too_large(transaction, self.events.format, kind, event, room));
            }
            Ok(())
        })?;
        Ok((count, if present < count && digest == self.tail.digest { present } else { 0 }))
    }

    fn send(&mut self, subject: Subject, mark: &mut Mark, event: &[u8]) -> Result<(), Fault> {
        if self.messages_until_check == 0 {
            self.bookmark = Bookmark::read(&self.link, &self.stream)?;
            self.bookmark.check_held_by(self.epoch)?;
            self.messages_until_check = MESSAGES_BETWEEN_CHECKS;
        }
        self.messages_until_check -= 1;
        mark.digest = chained(self.tail.digest, event);
        (self.tail.sequence, self.tail.digest) = (self.tail.sequence + 1, mark.digest);
        self.window.send(&self.link, self.tail.sequence, subject, mark, event)
    }

    pub(super) fn commit(&mut self, position: Position, origin: &Origin) -> Result<(), Fault> {
        self.window.drain(&self.link)?;
        (self.tail.position, self.messages_until_check) = (Some(position), 0);
        // A checkpoint can move the position while the rest of a transaction is still to come.
        let settled = (self.tail.ending == Ending::Whole).then(|| Settled {
            sequence: self.tail.sequence,
            digest: self.tail.digest,
            position: StoredPosition(position),
            options: self.options.clone(),
        });
        self.bookmark.update(&self.link, &self.stream, |bookmark| {
            bookmark.check_held_by(self.epoch)?;
            bookmark.settled = settled.clone().or(bookmark.settled.take());
            (bookmark.epoch, bookmark.updated_at, bookmark.last_error) =
                (self.epoch, Some(now()), None);
            bookmark.origin = Some(origin.encode());
            Ok(())
        })
    }
}

fn reason_for_gap(ending: Ending) -> &'static str {
    match ending {
        Ending::Partial { .. } => {
            "the stream ends in part of a transaction that the source no longer gives"
        }
        Ending::Unknown => {
            "the stream's last messages are gone or out of order, so nothing tells where it ends"
        }
        Ending::Whole | Ending::Gap => "a new snapshot was asked for",
    }
}
