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

/// What became of the pages between two looks.
pub enum PageNews {
    /// These changed, and no others.
    Changed(ChangedPages),
    /// Any of them may have changed. From here on the news is complete again.
    Lost,
}

pub(crate) struct Trail {
    latest: Look,
    /// The latest WAL that had a commit.
    last_wal: Option<WalState>,
    /// That WAL went away before its pages were seen to be in the file, so only its successor can confirm the file.
    is_unconfirmed: bool,
    /// Page 1 as that WAL had it.
    first_page: Vec<u8>,
}

enum Link {
    Unchanged,
    /// Unchanged as far as page 1 shows, which every VACUUM changes.
    Unconfirmed,
    /// The WAL's commits from this offset on are all that is new.
    CommitsFrom(u64),
    Lost,
}

impl Trail {
    /// A trail from the pages that `look` saw.
    pub(crate) fn from(look: Look) -> Self {
        Self {
            latest: look,
            last_wal: look.committed(),
            is_unconfirmed: false,
            first_page: Vec::new(),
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
        let (look, (link, pages, first_page)) = database.read(|image, look| {
            let mut first_page = vec![0; image.page_size()];
            image.read_run(1, &mut first_page)?;
            let link = self.link(look, &first_page);
            let pages = if let Link::CommitsFrom(offset) = link {
                Some(copy_pages(image, offset)?)
            } else {
                None
            };
            Ok(Some((link, pages, first_page)))
        })?;
        self.latest = look;
        if let Some(wal) = look.committed() {
            (self.last_wal, self.first_page) = (Some(wal), first_page);
        }
        match link {
            Link::Unchanged => {}
            Link::Unconfirmed => self.is_unconfirmed = true,
            Link::CommitsFrom(_) | Link::Lost => self.is_unconfirmed = false,
        }
        Ok(if let Link::Lost = link { Some(PageNews::Lost) } else { pages.map(PageNews::Changed) })
    }

    fn link(&self, now: &Look, first_page: &[u8]) -> Link {
        let before = &self.latest;
        let is_file_untouched = before.file == now.file;
        match (before.committed(), now.committed()) {
            (Some(old), Some(new)) if old == new => Link::Unchanged,
            (Some(old), Some(new)) if old.is_same_wal(&new) => {
                Link::CommitsFrom(old.commit.map_or(0, |(end, _)| end))
            }
            // The old WAL may have had more commits before it was restarted, as under passive checkpoints.
            (Some(_), Some(_)) => Link::Lost,
            (_, None) if before.boundary != now.boundary => Link::Lost,
            (_, None) if is_file_untouched => Link::Unchanged,
            (Some(_), None) if first_page == self.first_page => Link::Unconfirmed,
            (_, None) => Link::Lost,
            (None, Some(new)) => {
                // No other WAL can have come and gone if this one was there while the file was still as we know it.
                let was_seen_in_time =
                    is_file_untouched || before.wal.is_some_and(|old| old.is_same_wal(&new));
                let is_next = self.last_wal.is_some_and(|last| new.succeeds(&last));
                if is_next || (was_seen_in_time && !self.is_unconfirmed) {
                    Link::CommitsFrom(0)
                } else {
                    Link::Lost
                }
            }
        }
    }
}

pub(crate) fn copy_pages(
    image: &DatabaseImage,
    wal_offset: u64,
) -> Result<ChangedPages, HistoryError> {
    let (numbers, mut page, mut copy) =
        (image.wal_pages(wal_offset), vec![0; image.page_size()], Spool::new(MEMORY_LEN));
    for &number in &numbers {
        image.read_run(number, &mut page)?;
        copy.write_all(&page).map_err(Spool::failed)?;
    }
    let bytes = copy.finish().map_err(Spool::failed)?;
    Ok(ChangedPages {
        page_size: image.page_size(),
        page_count: image.page_count(),
        numbers,
        bytes,
    })
}
