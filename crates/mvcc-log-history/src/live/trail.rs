//! The pages that checkpoints change, and the evidence that none was missed.
//!
//! Every page reaches the database file through the WAL. So whoever takes each commit from the WAL knows the file's
//! contents without reading it. The rules in [`Trail::link`] say when two looks leave no room for a commit between them.

use std::io::Write;
use std::sync::Arc;

use mvcc_log_reader::ReadAt;

use crate::database::{LiveDatabase, Look, WalState};
use crate::spool::Spool;
use crate::{DatabaseImage, HistoryError};

/// More pages than this wait in a temporary file.
const MEMORY_LEN: usize = 8 << 20;

/// The pages of one or more commits to the WAL, as they are stored.
pub struct ChangedPages {
    /// The length of a page.
    pub page_size: usize,
    /// How many pages the database has after them.
    pub page_count: u32,
    /// Their numbers, in ascending order.
    pub numbers: Vec<u32>,
    /// Their bytes, in the same order.
    pub bytes: Arc<dyn ReadAt>,
}

impl ChangedPages {
    /// All that the WAL of `image` holds.
    pub fn in_wal(image: &DatabaseImage) -> Result<Self, HistoryError> {
        copy_pages(image, 0)
    }
}

/// What became of the pages between two looks.
pub enum PageNews {
    /// These changed, and no others.
    Changed(ChangedPages),
    /// Any of them may have changed. From here on the news is complete again.
    Lost,
}

#[derive(Clone)]
pub(crate) struct Trail {
    latest: Look,
    /// The latest WAL that had a commit.
    last_wal: Option<WalState>,
    /// `last_wal` went away before its pages were seen in the file, so only the next WAL can confirm the file.
    is_unconfirmed: bool,
    /// A backup holds the engine before each WAL, so the first new WAL that is seen is the very next one.
    pub(super) awaits_held_wal: bool,
}

#[derive(Clone, Copy)]
enum Link {
    Unchanged,
    /// Unchanged as far as page 1 shows, which every VACUUM changes.
    Unconfirmed,
    /// Only `count` commits are new, and they start at offset `from` of the WAL.
    Commits {
        count: u64,
        from: u64,
    },
    Lost,
}

impl Trail {
    /// A trail from the pages that `look` saw.
    pub(crate) fn from(look: Look) -> Self {
        Self {
            latest: look,
            last_wal: look.committed(),
            is_unconfirmed: false,
            awaits_held_wal: false,
        }
    }

    pub(crate) fn latest(&self) -> Look {
        self.latest
    }

    /// Looks at the database, and says what has happened to its pages since the last look.
    pub(crate) fn advance(
        &mut self,
        database: &mut LiveDatabase,
    ) -> Result<Option<PageNews>, HistoryError> {
        Ok(self.advance_and_read(database, |_| Ok(()))?.map(|(news, ())| news))
    }

    /// Like [`advance`](Self::advance). If there is news, it also runs `read` on the pages that the news leads to.
    pub(super) fn advance_and_read<T>(
        &mut self,
        database: &mut LiveDatabase,
        read: impl Fn(&DatabaseImage) -> Result<T, HistoryError>,
    ) -> Result<Option<(PageNews, T)>, HistoryError> {
        let (look, news) = database.read(|image, look| {
            let news = match self.link(look) {
                Link::Unchanged | Link::Unconfirmed => return Ok(None),
                Link::Commits { from, .. } => PageNews::Changed(copy_pages(image, from)?),
                Link::Lost => PageNews::Lost,
            };
            Ok(Some((news, read(image)?)))
        })?;
        self.pass(look);
        Ok(news)
    }

    /// Whether exactly one commit leads to the latest look from where `earlier` stood.
    pub(super) fn is_one_commit_after(&self, earlier: &Self) -> bool {
        matches!(earlier.link(&self.latest), Link::Commits { count: 1, .. })
    }

    /// Moves on to `look` without its pages.
    pub(super) fn pass(&mut self, look: Look) {
        match self.link(&look) {
            Link::Unchanged => {}
            Link::Unconfirmed => self.is_unconfirmed = true,
            Link::Commits { .. } | Link::Lost => {
                (self.is_unconfirmed, self.awaits_held_wal) = (false, false)
            }
        }
        (self.latest, self.last_wal) = (look, look.committed().or(self.last_wal));
    }

    fn link(&self, now: &Look) -> Link {
        let before = &self.latest;
        let is_file_untouched = before.file == now.file;
        let all_of = |wal: WalState| Link::Commits { count: wal.commit_count, from: 0 };
        match (before.committed(), now.committed()) {
            _ if !now.is_of_same_file(before.file) => Link::Lost,
            (Some(old), Some(new)) if old == new => Link::Unchanged,
            (Some(old), Some(new)) if old.is_same_wal(&new) => {
                match new.commit_count.saturating_sub(old.commit_count) {
                    // A commit whose sync failed can be written over.
                    0 => Link::Lost,
                    count => Link::Commits { count, from: old.commit.map_or(0, |(end, _)| end) },
                }
            }
            (_, Some(new)) if self.awaits_held_wal && !self.is_unconfirmed => all_of(new),
            // The old WAL may have had more commits before it was restarted, as under passive checkpoints.
            (Some(_), Some(_)) => Link::Lost,
            (_, None) if (before.boundary, before.first_page) != (now.boundary, now.first_page) => {
                Link::Lost
            }
            (_, None) if is_file_untouched => Link::Unchanged,
            (Some(_), None) => Link::Unconfirmed,
            (None, None) => Link::Lost,
            (None, Some(new)) => {
                // No other WAL can have come and gone if this one was there while the file was still as we know it.
                let was_seen_in_time =
                    is_file_untouched || before.wal.is_some_and(|old| old.is_same_wal(&new));
                let is_next = self.last_wal.is_some_and(|last| new.succeeds(&last));
                if is_next || (was_seen_in_time && !self.is_unconfirmed) {
                    all_of(new)
                } else {
                    Link::Lost
                }
            }
        }
    }
}

/// The pages that the WAL holds from this offset on.
fn copy_pages(image: &DatabaseImage, wal_offset: u64) -> Result<ChangedPages, HistoryError> {
    let (page_size, numbers) = (image.page_size(), image.wal_pages(wal_offset));
    let (mut page, mut copy) = (vec![0; page_size], Spool::new(MEMORY_LEN));
    for &number in &numbers {
        image.read_run(number, &mut page)?;
        copy.write_all(&page).map_err(Spool::failed)?;
    }
    let bytes = copy.finish().map_err(Spool::failed)?;
    Ok(ChangedPages { page_size, page_count: image.page_count(), numbers, bytes })
}
