//! Publishes transactions after the stream's tail, as the replicator with the newest epoch.

use async_nats::Subject;
use async_nats::jetstream::stream::Info;
use mvcc_log_cdc::{JsonEncoder, Position, Transaction};

use super::bookmark::{Bookmark, Settled};
use super::events::{Events, too_large};
use super::link::Link;
use super::mark::{Mark, Options, Part, StoredPosition, chained};
use super::subjects::Subjects;
use super::tail::{Ending, Tail};
use super::window::{HEADER_OVERHEAD, Window};
use crate::Origin;
use crate::error::Fault;
use crate::net::stream::{FORMAT, encode, gap_event};
use crate::target::now;

/// Within a batch, a newer epoch is looked for after so many messages.
const MESSAGES_BETWEEN_CHECKS: u64 = 2048;

/// What became of a transaction.
pub(super) enum Outcome {
    Published,
    /// Published after a gap event with this reason.
    PublishedAfterGap(String),
    /// The stream ends in part of another transaction, so only a snapshot can follow.
    DoesNotFit,
}

pub(super) struct Publisher {
    link: Link,
    stream: String,
    subjects: Subjects,
    message_limit: usize,
    /// Whether the server adds delete markers to the stream.
    has_markers: bool,
    database: String,
    options: Options,
    epoch: u64,
    bookmark: Bookmark,
    /// The tail as it will be once the window is drained.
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
        database: String,
        options: Options,
    ) -> Result<Self, Fault> {
        let stream_limit =
            usize::try_from(info.config.max_message_size).ok().filter(|&limit| limit > 0);
        Ok(Self {
            stream: info.config.name.clone(),
            subjects: Subjects::of(&info.config)?,
            message_limit: stream_limit.unwrap_or(usize::MAX).min(link.max_payload()),
            window: Window::new(info.config.num_replicas > 1),
            has_markers: link.has_markers(&info.config.name)?,
            epoch: bookmark.epoch,
            messages_until_check: MESSAGES_BETWEEN_CHECKS,
            link,
            database,
            options,
            bookmark,
            tail,
        })
    }

    /// `gap` is the source's reason for a snapshot, if it gave one.
    pub(super) fn publish(
        &mut self,
        transaction: &Transaction<'_>,
        gap: Option<String>,
    ) -> Result<Outcome, Fault> {
        if let Some(columns) = transaction.hidden_columns() {
            self.options.columns = columns;
        }
        let mut json = self.options.events();
        json.truncates = true;
        let encoder = JsonEncoder::new(json).of_database(&self.database);
        // The rest of a transaction is written as its start was, or a later run could not match its digest.
        let stamp = match self.tail.ending {
            _ if !self.options.debezium => None,
            Ending::Partial { .. } => self.tail.stamp.clone(),
            _ => Some(encoder.stamp(transaction)?),
        };
        // The numbers are at their longest for now, so that `count_events` leaves enough room for any mark.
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
            stamp,
        };
        let replaced_tables = self.replaced_tables(transaction)?;
        let mut events = Events { transaction, encoder, replaced_tables };
        let mut counts = self.count_events(&mut events, &mark);
        if self.options.debezium
            && matches!((self.tail.ending, &counts), (Ending::Partial { .. }, Ok((_, 0))))
        {
            // The stream ends in part of another transaction, so this one gets a stamp of its own.
            mark.stamp = Some(events.encoder.stamp(transaction)?);
            counts = self.count_events(&mut events, &mark).map(|(count, _)| (count, 0));
        }
        let (count, present) = match counts {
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
                let mut gap_mark =
                    Mark { part: Part::Gap, index: 0, base: self.tail.digest, ..mark.clone() };
                self.send(self.subjects.gap(), &mut gap_mark, gap_event(&reason).as_bytes())?;
                outcome = Outcome::PublishedAfterGap(reason);
                self.tail.digest
            }
        };
        mark.index = 0;
        let stamp = mark.stamp.clone();
        events.for_each(stamp.as_ref(), |kind, event| {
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

    /// The tables that have rows in the stream, if this is a snapshot in Debezium's envelope that replaces them.
    fn replaced_tables(
        &mut self,
        transaction: &Transaction<'_>,
    ) -> Result<Option<Vec<String>>, Fault> {
        let is_first = self.tail.sequence == 0
            || (matches!(self.tail.ending, Ending::Partial { base: 0, snapshot: true, .. })
                && self.tail.unfinished_snapshot == Some(transaction.position()));
        if is_first || !(transaction.is_snapshot() && self.options.debezium) {
            return Ok(None);
        }
        self.window.drain(&self.link)?;
        let subjects = self.link.subjects(&self.stream, &self.subjects.rows())?;
        Ok(Some(subjects.iter().filter_map(|subject| self.subjects.table_of(subject)).collect()))
    }

    /// Counts the events, and those of them that the stream ends in already. A transaction that could not be published
    /// to its end fails here, before any of it is.
    fn count_events(
        &self,
        events: &mut Events<'_, '_>,
        longest_mark: &Mark,
    ) -> Result<(u64, u64), Fault> {
        let transaction = events.transaction;
        let room = self.message_limit.saturating_sub(HEADER_OVERHEAD + encode(longest_mark)?.len());
        let (present, mut digest) = match self.tail.ending {
            Ending::Partial { count, base, snapshot } if snapshot == transaction.is_snapshot() => {
                (count, base)
            }
            _ => (0, 0),
        };
        let mut count = 0;
        events.for_each(longest_mark.stamp.as_ref(), |kind, event| {
            count += 1;
            if count <= present {
                digest = chained(digest, event);
            } else if event.len() > room {
                let format = self.options.events().format;
                return Err(too_large(transaction, format, kind, event, room));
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
        if self.bookmark.is_quiet {
            self.end_quiet()?;
        }
        self.messages_until_check -= 1;
        mark.digest = chained(self.tail.digest, event);
        (self.tail.sequence, self.tail.digest) = (self.tail.sequence + 1, mark.digest);
        self.window.send(&self.link, self.tail.sequence, subject, mark, event)
    }

    /// Records that our messages may follow, and that all since the bookmark were only delete markers.
    fn end_quiet(&mut self) -> Result<(), Fault> {
        let info = self.link.info(&self.stream)?;
        if info.is_none_or(|info| info.state.last_sequence != self.tail.sequence) {
            return Err(Fault::moved());
        }
        self.bookmark.update(&self.link, &self.stream, |bookmark| {
            bookmark.check_held_by(self.epoch)?;
            if let Some(settled) =
                bookmark.settled.as_mut().filter(|settled| settled.digest == self.tail.digest)
            {
                settled.sequence = self.tail.sequence;
            }
            bookmark.is_quiet = false;
            Ok(())
        })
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
            bookmark.is_quiet = self.has_markers && settled.is_some();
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
