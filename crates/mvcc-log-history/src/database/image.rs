//! The pages of a database at one moment: the file, with its WAL's committed pages laid over it.

use std::collections::HashMap;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use mvcc_log_crypto::{Cipher, Sealer};
use mvcc_log_format::DatabaseHeader;
use mvcc_log_reader::ReadAt;

use super::header::{SCHEMA_FORMAT, TEXT_ENCODING};
use super::wal::{WalIndex, half_word, is_page_size, word};
use crate::{ErrorKind, HistoryError, HistoryOptions, Remedy};

const ENCRYPTED_MAGIC: &[u8] = b"Turso\0";
/// The read and write version of a database in MVCC mode.
const MVCC_VERSIONS: [u8; 2] = [255, 255];
/// SQLite's least usable page size is 480, and Turso's ciphers take up to 48 bytes of 512.
const MIN_USABLE_LEN: usize = 464;
/// Every database has these in its header.
const PAYLOAD_FRACTIONS: [u8; 3] = [64, 32, 32];
pub(crate) const RESTORE: &str = "restore the database from a backup";
/// Without its WAL, a sound file looks torn during a checkpoint, or after a kill in one.
const FIND_WAL: &str = "restore the database from a backup. But if the application opens it through a symbolic link, its WAL is beside that link, so give the link's path";
const COPY_LEN: usize = 256 * 1024;

/// Whether a file starts like a database, even if its magic is damaged.
pub(crate) fn looks_like_database(start: &[u8]) -> bool {
    has_magic(start) || start.get(21..24) == Some(&PAYLOAD_FRACTIONS)
}

pub(crate) fn page_size_in(header: &[u8]) -> Option<usize> {
    let size = half_word(header, 16);
    Some(if size == 1 { 65_536 } else { size }).filter(|&size| is_page_size(size))
}

fn has_magic(start: &[u8]) -> bool {
    start.starts_with(DatabaseHeader::MAGIC) || start.starts_with(ENCRYPTED_MAGIC)
}

/// A database that nothing is writing to, read through handles that the caller owns.
///
/// This is for code inside the engine's process, where closing any descriptor of a database file drops the engine's
/// lock on it. Everyone else uses [`Source`](crate::Source), which copes with a running engine.
#[derive(Clone)]
pub struct DatabaseImage {
    pub(crate) path: PathBuf,
    file: Arc<dyn ReadAt>,
    wal: Option<Arc<dyn ReadAt>>,
    overlay: Arc<HashMap<u32, u64>>,
    pub(super) has_wal_header: bool,
    pub(super) header: [u8; DatabaseHeader::LEN],
    page_size: usize,
    pub(super) usable_len: usize,
    pub(super) page_count: u32,
    pub(super) sealer: Option<Sealer>,
    pub(super) depth_limit: usize,
    pub(super) row_limit: u64,
    /// What to do about damage.
    remedy: &'static str,
}

impl DatabaseImage {
    /// Reads the header and the WAL. `path` is for messages only.
    pub fn new(
        path: &Path,
        file: Arc<dyn ReadAt>,
        wal: Option<Arc<dyn ReadAt>>,
        options: &HistoryOptions,
    ) -> Result<Self, HistoryError> {
        let mut index = WalIndex::default();
        index.refresh(wal.as_deref()).map_err(HistoryError::io(path))?;
        Self::with_index(path, file, wal, &index, options)
            .map(|image| Self { remedy: RESTORE, ..image })
    }

    pub(super) fn with_index(
        path: &Path,
        file: Arc<dyn ReadAt>,
        wal: Option<Arc<dyn ReadAt>>,
        index: &WalIndex,
        options: &HistoryOptions,
    ) -> Result<Self, HistoryError> {
        let mut image = Self {
            path: path.to_owned(),
            remedy: if wal.is_some() { RESTORE } else { FIND_WAL },
            file,
            wal,
            overlay: index.pages.clone(),
            has_wal_header: index.state().is_some(),
            header: [0; DatabaseHeader::LEN],
            page_size: 0,
            usable_len: 0,
            page_count: 0,
            sealer: None,
            depth_limit: options.btree_depth,
            row_limit: options.reader.limits.op,
        };
        let mut header = [0; DatabaseHeader::LEN];
        image.read_stored(1, &mut header)?;
        image.header = header;
        image.page_size = page_size_in(&header).unwrap_or(0);
        image.usable_len = image.page_size.saturating_sub(header[20].into());
        if !has_magic(&header) || image.usable_len < MIN_USABLE_LEN {
            return Err(image.corrupt(1, "the header has a bad magic or page size"));
        }
        let is_version = |version| matches!(version, 1 | 2 | 255);
        if !header[18..20].iter().copied().all(is_version)
            || header[21..24] != PAYLOAD_FRACTIONS
            || word(&header, SCHEMA_FORMAT) > 4
            || word(&header, TEXT_ENCODING) > 3
        {
            let cause = "the header has a version, a format or an encoding that does not exist";
            return Err(image.corrupt(1, cause));
        }
        if index.page_count.is_some() && index.header.page_size() != image.page_size {
            return Err(image.corrupt(1, "the WAL has another page size"));
        }
        // No more pages than the files hold, whatever they claim.
        let in_file = image.file.size().map_err(HistoryError::io(path))? / image.page_size as u64;
        let held = u32::try_from(in_file + index.pages.len() as u64).unwrap_or(u32::MAX);
        image.page_count = index.page_count.unwrap_or(held).min(held);
        image.sealer = image.unlock(options)?;
        if word(&header, TEXT_ENCODING) > 1 {
            let cause = "its text is UTF-16, in which rows cannot be read";
            return Err(HistoryError::unsupported(path, cause, "export it to a database in UTF-8"));
        }
        Ok(image)
    }

    /// The file that it stands for, for messages.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Whether the database is in MVCC mode, the only one with a log.
    pub fn is_mvcc(&self) -> bool {
        self.header[18..20] == MVCC_VERSIONS
    }

    pub(crate) fn is_by_sqlite(&self) -> Result<bool, HistoryError> {
        let mut first = Vec::new();
        self.read_page(1, &mut first).map(|()| crate::wal_mode::is_by_sqlite(&first))
    }

    pub(crate) fn sealer(&self) -> Option<&Sealer> {
        self.sealer.as_ref()
    }

    /// The length of the database as one file.
    pub fn byte_len(&self) -> u64 {
        u64::from(self.page_count) * self.page_size as u64
    }

    /// The length of a page.
    pub fn page_size(&self) -> usize {
        self.page_size
    }

    /// How many pages the database has.
    pub fn page_count(&self) -> u32 {
        self.page_count
    }

    /// The pages that the WAL holds from this offset of it on, in ascending order.
    pub(crate) fn wal_pages(&self, from: u64) -> Vec<u32> {
        let newer = self
            .overlay
            .iter()
            .filter(|&(&number, &offset)| offset >= from && number <= self.page_count);
        let mut numbers: Vec<u32> = newer.map(|(&number, _)| number).collect();
        numbers.sort_unstable();
        numbers
    }

    /// Whether the WAL has none of its pages, and the file is long enough for a stamp to save much reading.
    pub(crate) fn is_one_large_file(&self) -> bool {
        self.overlay.is_empty() && self.byte_len() > crate::capture::SNAPSHOT_MEMORY
    }

    /// This image with its pages read from `copy`, which needs no WAL.
    pub(crate) fn over(&self, copy: Arc<dyn ReadAt>) -> Self {
        let overlay = Arc::default();
        Self { file: copy, wal: None, overlay, has_wal_header: false, ..self.clone() }
    }

    /// Fills `run` with the pages from `first` on, as they are stored. Encrypted pages stay encrypted.
    pub fn read_run(&self, first: u32, run: &mut [u8]) -> Result<(), HistoryError> {
        if run.len() > self.page_size || !self.overlay.contains_key(&first) {
            let length = self
                .file
                .read_fully_at(run, self.offset(first))
                .map_err(HistoryError::io(&self.path))?;
            run[length..].fill(0);
        }
        let pages = (first..).zip(run.chunks_exact_mut(self.page_size));
        pages
            .filter(|(number, _)| self.overlay.contains_key(number))
            .try_for_each(|(number, page)| self.read_stored(number, page))
    }

    /// Writes the database as one file that needs no WAL. Encrypted pages stay encrypted.
    pub fn copy_to(&self, out: &mut impl Write) -> io::Result<()> {
        let mut buffer = vec![0; COPY_LEN];
        let per_run = (COPY_LEN / self.page_size) as u32;
        for first in (1..=self.page_count).step_by(per_run as usize) {
            let run =
                &mut buffer[..per_run.min(self.page_count - first + 1) as usize * self.page_size];
            self.read_run(first, run).map_err(io::Error::other)?;
            out.write_all(run)?;
        }
        Ok(())
    }

    pub(super) fn require_page(&self, number: u32) -> Result<(), HistoryError> {
        if (1..=self.page_count).contains(&number) {
            return Ok(());
        }
        Err(self.corrupt(number, "it is referred to, but the file has no such page"))
    }

    /// The usable bytes of a page, decrypted, in `page`.
    pub(super) fn read_page(&self, number: u32, page: &mut Vec<u8>) -> Result<(), HistoryError> {
        self.require_page(number)?;
        page.resize(self.page_size, 0);
        self.read_stored(number, page)?;
        if let Some(sealer) = &self.sealer {
            sealer.open_page(page, number).map_err(|cause| self.corrupt(number, cause))?;
        }
        page.truncate(self.usable_len);
        Ok(())
    }

    #[cold]
    pub(super) fn corrupt(&self, page: u32, cause: impl std::fmt::Display) -> HistoryError {
        HistoryError::corrupt_page(&self.path, page, cause, self.remedy)
    }

    fn offset(&self, number: u32) -> u64 {
        u64::from(number - 1) * self.page_size as u64
    }

    fn read_stored(&self, number: u32, out: &mut [u8]) -> Result<(), HistoryError> {
        let read = match (self.overlay.get(&number), &self.wal) {
            (Some(&offset), Some(wal)) => wal.read_fully_at(out, offset),
            _ => self.file.read_fully_at(out, self.offset(number)),
        };
        match read.map_err(HistoryError::io(&self.path))? {
            length if length == out.len() => Ok(()),
            _ => Err(self.corrupt(number, "the file ends within it")),
        }
    }

    fn unlock(&self, options: &HistoryOptions) -> Result<Option<Sealer>, HistoryError> {
        let refuse = |cause, remedy| HistoryError::new(ErrorKind::Key, &self.path, cause, remedy);
        let wrong_cipher = |cause| refuse(cause, Remedy::Other("leave the cipher out"));
        let wrong_key = |cause| refuse(cause, Remedy::Other("check the key"));
        let Some(&[id, ..]) = self.header.strip_prefix(ENCRYPTED_MAGIC) else {
            let Some(named) = options.reader.cipher else { return Ok(None) };
            return Err(wrong_cipher(format!("it is not encrypted, although {named} is expected")));
        };
        let cipher = Cipher::from_id(id)
            .ok_or_else(|| self.corrupt(1, format!("unknown cipher id {id}")))?;
        if let Some(named) = options.reader.cipher.filter(|&named| named != cipher) {
            return Err(wrong_cipher(format!("it is encrypted with {cipher}, not {named}")));
        }
        let Some(key) = &options.reader.key else {
            return Err(refuse(format!("it is encrypted with {cipher}"), Remedy::GiveKey));
        };
        let sealer =
            Sealer::new(cipher, key).map_err(|cause| wrong_key(format!("wrong key: {cause}")))?;
        let mut page = vec![0; self.page_size];
        let mut opens = |number| {
            self.read_stored(number, &mut page).is_ok()
                && sealer.open_page(&mut page, number).is_ok()
        };
        // If page 2 opens, the key is right and page 1 is damaged, which reading it will report.
        if opens(1) || opens(2) {
            return Ok(Some(sealer));
        }
        Err(wrong_key(format!("the key does not open it ({cipher})")))
    }
}
