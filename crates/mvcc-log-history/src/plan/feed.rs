//! What follows when a generation's input ends.

use std::path::Path;
use std::time::Duration;

use mvcc_log_format::CommitTs;
use mvcc_log_reader::{Input, LogEnd, Reader};

use super::place::Place;
use super::{Generation, History};
use crate::database::LiveDatabase;
use crate::live::{Follower, Message};
use crate::{Base, HistoryError, Position};

/// Where more frames come from once a generation's input ends. Give it to [`History::turn`].
pub struct Feed(pub(super) Supply);

pub(super) enum Supply {
    Nothing,
    Archive(Place),
    Live(Follower),
}

/// What a source has after the frames that were read.
pub enum Turn {
    /// The same input has more.
    More,
    /// All that the source held at the start has been read.
    CaughtUp,
    /// A checkpoint left the log uncut. The frames from here on use this base's ids.
    Rebase(Base),
    /// A checkpoint cut the log with nothing missed. This input follows, on this base.
    Cut(Input<'static>, Base),
    /// A position for the start of the present generation, which a later run can confirm.
    Anchor(Position),
    /// The next generation, with nothing missed.
    Next(Box<Generation>),
    /// The present generation anew, with more frames after those that were read.
    Same(Box<Generation>),
    /// Nothing, for now.
    Idle,
    /// Nothing, and the source ends here.
    End,
}

impl Feed {
    /// Whether `reader`, at the end of the log at `path`, has had all the frames that this generation will ever have.
    pub fn is_exhausted(&mut self, path: &Path, reader: &Reader<'_>) -> Result<bool, HistoryError> {
        match &mut self.0 {
            // A torn tail is normal in a live log, but here it is lost history.
            Supply::Archive(place) => {
                place.is_exhausted(path, reader.position(), reader.end() != Some(LogEnd::Clean))
            }
            supply => Ok(matches!(supply, Supply::Nothing)),
        }
    }

    /// Whether the frames come from an archive.
    pub fn is_archive(&self) -> bool {
        matches!(self.0, Supply::Archive(_))
    }
}

impl History {
    /// Whether the live database's boundary is above this one by now.
    pub fn has_checkpointed_since(&self, boundary: CommitTs) -> Result<bool, HistoryError> {
        Ok(!crate::wal_mode::is_in_wal_mode(self.source.path())
            && LiveDatabase::new(self.source.path(), &self.options)?.look()?.boundary > boundary)
    }

    /// Call this when the generation's input has been read to its end. A follower waits up to `wait` for more.
    pub fn turn(&self, feed: &mut Feed, wait: Duration) -> Result<Turn, HistoryError> {
        Ok(match &mut feed.0 {
            Supply::Live(follower) => match follower.receive(wait) {
                Some(Message::Frames(_)) => Turn::More,
                Some(Message::CaughtUp) => Turn::CaughtUp,
                Some(Message::Rebase(base)) => Turn::Rebase(base),
                Some(Message::NewGeneration(base)) => Turn::Cut(follower.new_input(), base),
                Some(Message::Anchor(position)) => Turn::Anchor(position),
                Some(Message::Failed(error)) => return Err(error),
                Some(Message::ForBackup(_) | Message::Unless(..)) | None => Turn::Idle,
            },
            Supply::Archive(place) => self.turn_in_archive(place, wait)?,
            Supply::Nothing => self.turn_at_end()?,
        })
    }

    /// The source has ended, which is an error if a position to stop at was never met.
    pub(super) fn turn_at_end(&self) -> Result<Turn, HistoryError> {
        if self.options.until.is_some() { Err(self.until_is_behind()) } else { Ok(Turn::End) }
    }
}
