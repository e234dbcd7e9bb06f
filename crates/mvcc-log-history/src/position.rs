pub(crate) mod text;

use std::cmp::Ordering;
use std::num::NonZeroU32;

use mvcc_log_format::{CommitTs, Position as LogPosition, Salt};

use crate::database::Fingerprint;

/// A transaction boundary in a source's history. Its text form is opaque, and every later release reads it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Position {
    /// The place in the log. An empty log has no salt, and so no place.
    pub(crate) log: Option<LogPosition>,
    /// The database's replay boundary when this generation began. A log by itself does not tell it.
    pub(crate) boundary: Option<CommitTs>,
    /// The highest commit timestamp up to here.
    pub(crate) highest: CommitTs,
    /// A digest of the database's contents, where no frame stands for them.
    pub(crate) fingerprint: Option<Fingerprint>,
    /// An archive's name for the state that a generation starts from. Two timelines can reach the same boundary.
    pub(crate) mark: Option<NonZeroU32>,
}

impl Position {
    /// The highest commit timestamp up to this position.
    pub fn commit_ts(&self) -> CommitTs {
        self.highest
    }

    /// The place in the log, unless the log was empty.
    pub fn log(&self) -> Option<LogPosition> {
        self.log
    }

    /// Whether this position is before, at or after another of the same history.
    ///
    /// `None` if the two do not tell: overlapping writers can leave the same highest commit in different
    /// generations, and a frame may have been overwritten.
    pub fn order(&self, other: &Self) -> Option<Ordering> {
        let same_log = self.log.zip(other.log).filter(|(this, that)| this.salt == that.salt);
        // The database file under one of them holds every commit of the other.
        let builds_on = |later: &Self, earlier: &Self| {
            later.boundary > earlier.boundary && later.boundary >= Some(earlier.highest)
        };
        match same_log {
            Some((this, that)) if this == that && self.highest == other.highest => {
                Some(Ordering::Equal)
            }
            _ if builds_on(self, other) => Some(Ordering::Greater),
            _ if builds_on(other, self) => Some(Ordering::Less),
            Some((this, that)) => {
                Some(this.offset.cmp(&that.offset)).filter(|order| order.is_ne() || this == that)
            }
            // A checkpoint with nothing to do changes the salt, and not the place.
            None => Some(self.highest.cmp(&other.highest))
                .filter(|order| order.is_ne() || (self.is_at_base() && other.is_at_base())),
        }
    }
}

#[doc(hidden)]
impl Position {
    /// The position before a generation's first frame.
    pub fn at_base(boundary: CommitTs, salt: Option<Salt>) -> Self {
        let log = salt.map(LogPosition::start);
        Self { log, boundary: Some(boundary), highest: boundary, fingerprint: None, mark: None }
    }

    /// A position before a generation's first frame, with the archive's name for that state.
    pub fn marked(self, mark: Option<NonZeroU32>) -> Self {
        Self { mark, ..self }
    }

    /// Where its last frame ends, unless it is before a generation's first.
    pub fn frame_end(&self) -> Option<LogPosition> {
        self.log.filter(|&at| at != LogPosition::start(at.salt))
    }

    /// The boundary that its generation began from; a log by itself does not tell it.
    #[inline]
    pub fn boundary(&self) -> Option<CommitTs> {
        self.boundary
    }

    /// Moves past frames that end at `end`, and whose highest commit is `commit_ts`.
    #[inline(always)]
    pub fn advance(&mut self, end: LogPosition, commit_ts: CommitTs) {
        // Field by field, which is measurably faster than a copy of the whole.
        let LogPosition { salt, offset, checksum } = end;
        self.log = Some(LogPosition { salt, offset, checksum });
        self.highest = self.highest.max(commit_ts);
        (self.fingerprint, self.mark) = (None, None);
    }

    /// Stays at its place in a log that a checkpoint has left uncut.
    pub fn rebase(&mut self, boundary: CommitTs) {
        (self.boundary, self.highest) = (Some(boundary), self.highest.max(boundary));
        self.mark = None;
    }

    /// Whether a later run could confirm it: by its frames, or else by the database's contents.
    pub fn is_provable(&self) -> bool {
        self.log.is_some() || self.fingerprint.is_some()
    }

    /// Whether it has a newer file stamp than `older`, which makes it quicker to confirm.
    pub fn renews(&self, older: &Self) -> bool {
        self.fingerprint
            .zip(older.fingerprint)
            .is_some_and(|(this, that)| this.stamp.is_some() && this.stamp != that.stamp)
    }

    /// Whether the source is in the same state here as at `goal`.
    #[inline]
    pub fn stands_at(&self, goal: &Self, single_writer: bool) -> bool {
        // With one writer, a generation's last commit and the base after it are the same state.
        self.order(goal) == Some(Ordering::Equal)
            || (self.log.is_some() && self.log == goal.log)
            || (single_writer && self.is_at_base() && self.highest == goal.highest)
    }

    fn is_at_base(&self) -> bool {
        self.boundary == Some(self.highest)
    }
}

#[cfg(test)]
mod tests {
    use super::Ordering::{Equal, Greater, Less};
    use super::*;

    #[test]
    fn positions_are_ordered_as_far_as_they_tell() {
        let cases = [
            ("within a log, whatever the commits", "a-100-1-5-9-x", "a-200-2-5-9-x", Some(Less)),
            ("with and without the database", "a-100-1-x-9-x", "a-100-1-5-9-x", Some(Equal)),
            ("an overwritten frame", "a-100-1-5-9-x", "a-100-2-5-9-x", None),
            ("a generation's end and the next base", "a-200-2-5-9-x", "x-x-x-9-9-7", Some(Less)),
            ("a snapshot over an uncut log", "a-38-0-9-9-x", "a-200-2-5-9-x", Some(Greater)),
            ("a checkpoint with nothing to do", "a-38-0-9-9-x", "b-38-1-9-9-x", Some(Equal)),
            ("later generations", "a-200-2-5-9-x", "b-100-3-c-e-x", Some(Less)),
            ("logs by themselves", "a-200-2-x-9-x", "b-100-3-x-9-x", None),
        ];
        for (case, first, second, order) in cases {
            let [first, second]: [Position; 2] =
                [first, second].map(|fields| format!("1-{fields}").parse().unwrap());
            assert_eq!(first.order(&second), order, "{case}");
            assert_eq!(second.order(&first), order.map(Ordering::reverse), "{case}");
        }
    }
}
