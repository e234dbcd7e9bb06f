//! SQLite's write-ahead log: which pages it holds newer than the database file does.

use std::collections::HashMap;
use std::io::{self, Write};
use std::sync::Arc;

use mvcc_log_reader::ReadAt;

pub(crate) const HEADER_LEN: usize = 32;
pub(crate) const FRAME_HEADER_LEN: usize = 24;
/// The low bit says in which byte order checksums read their words.
const MAGIC: u32 = 0x377f_0682;
const READ_LEN: usize = 256 * 1024;

pub(crate) type Checksum = [u32; 2];

/// The valid header of a WAL.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct WalHeader([u8; HEADER_LEN]);

impl WalHeader {
    pub(crate) fn read(wal: &dyn ReadAt) -> io::Result<Option<Self>> {
        let mut header = Self::default();
        let length = wal.read_fully_at(&mut header.0, 0)?;
        let is_valid = length == HEADER_LEN
            && word(&header.0, 0) & !1 == MAGIC
            && is_page_size(header.page_size())
            && header.sum([0, 0], &header.0[..24]) == header.checksum();
        Ok(is_valid.then_some(header))
    }

    pub(crate) fn page_size(&self) -> usize {
        word(&self.0, 8) as usize
    }

    pub(crate) fn frame_len(&self) -> usize {
        FRAME_HEADER_LEN + self.page_size()
    }

    pub(crate) fn salts(&self) -> u64 {
        u64::from_be_bytes(self.0.as_chunks().0[2])
    }

    pub(crate) fn checksum(&self) -> Checksum {
        [word(&self.0, 24), word(&self.0, 28)]
    }

    /// Each restart adds one to the first salt.
    pub(crate) fn follows(&self, earlier: &Self) -> bool {
        word(&self.0, 16) == word(&earlier.0, 16).wrapping_add(1)
    }

    /// Whether a frame was written under this header, and is not left over from an earlier WAL.
    pub(crate) fn owns(&self, frame: &[u8]) -> bool {
        frame[8..16] == self.0[16..24]
    }

    /// If the frame continues `checksum`, moves that on. Returns its page's number, and for a commit the database's size.
    pub(crate) fn take_frame(&self, frame: &[u8], checksum: &mut Checksum) -> Option<(u32, u32)> {
        let number = Some(word(frame, 0)).filter(|&number| number > 0 && self.owns(frame))?;
        let next = self.sum(self.sum(*checksum, &frame[..8]), &frame[FRAME_HEADER_LEN..]);
        if next != stored_checksum(frame) {
            return None;
        }
        *checksum = next;
        Some((number, word(frame, 4)))
    }

    /// Continues a checksum over `bytes`, in this WAL's byte order.
    fn sum(&self, start: Checksum, bytes: &[u8]) -> Checksum {
        #[inline(always)]
        fn sum(start: Checksum, bytes: &[u8], read: impl Fn([u8; 4]) -> u32) -> Checksum {
            let pairs = bytes.as_chunks::<4>().0.as_chunks::<2>().0;
            pairs.iter().fold(start, |[first, second], &[a, b]| {
                let first = first.wrapping_add(read(a)).wrapping_add(second);
                [first, second.wrapping_add(read(b)).wrapping_add(first)]
            })
        }
        if self.0[3] & 1 == 1 {
            sum(start, bytes, u32::from_be_bytes)
        } else {
            sum(start, bytes, u32::from_le_bytes)
        }
    }
}

/// What tells one state of a WAL from another.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct WalState {
    header: WalHeader,
    /// The end of the last commit, and the checksum there.
    pub(crate) commit: Option<(u64, Checksum)>,
    /// How many commits the WAL has. A checkpoint makes one, and so does VACUUM.
    pub(crate) commit_count: u64,
}

impl WalState {
    /// Whether both are states of one WAL, with no restart between them.
    pub(crate) fn is_same_wal(&self, other: &Self) -> bool {
        self.header == other.header
    }

    /// Whether this is the very next WAL after `earlier`. Each restart adds one to a counter and to the first salt.
    pub(crate) fn succeeds(&self, earlier: &Self) -> bool {
        self.header.follows(&earlier.header)
            && word(&self.header.0, 12) == word(&earlier.header.0, 12).wrapping_add(1)
    }
}

/// The committed frames of a WAL. It is kept between looks, so that a growing WAL is read once.
#[derive(Clone, Default)]
pub(crate) struct WalIndex {
    pub(super) header: WalHeader,
    /// The end of the valid frames, and the checksum there.
    scanned: u64,
    checksum: Checksum,
    uncommitted: Vec<(u32, u64)>,
    /// Where the newest committed copy of each page starts.
    pub(super) pages: Arc<HashMap<u32, u64>>,
    /// The database's size in pages as of the last commit; `None` without one.
    pub(super) page_count: Option<u32>,
    last_commit: (u64, Checksum),
    commit_count: u64,
}

impl WalIndex {
    /// `None` while the WAL has no header.
    pub(super) fn state(&self) -> Option<WalState> {
        (self.scanned > 0).then(|| WalState {
            header: self.header,
            commit: self.page_count.map(|_| self.last_commit),
            commit_count: self.commit_count,
        })
    }

    /// As in SQLite's recovery, the WAL ends at the first frame that is not valid.
    pub(super) fn refresh(&mut self, wal: Option<&dyn ReadAt>) -> io::Result<()> {
        let Some((wal, header)) = wal.zip(wal.map_or(Ok(None), WalHeader::read)?) else {
            *self = Self::default();
            return Ok(());
        };
        if header != self.header || !self.chain_holds(wal)? {
            let checksum = header.checksum();
            *self = Self { header, scanned: HEADER_LEN as u64, checksum, ..Self::default() };
        }
        let frame_len = header.frame_len();
        if wal.size()? < self.scanned + frame_len as u64 {
            return Ok(());
        }
        let mut buffer = vec![0; READ_LEN / frame_len * frame_len];
        loop {
            let length = wal.read_fully_at(&mut buffer, self.scanned)?;
            if !buffer[..length].chunks_exact(frame_len).all(|frame| self.add(frame))
                || length < buffer.len()
            {
                return Ok(());
            }
        }
    }

    /// Whether the last scanned frame is still there. Frames that were never committed can be written over.
    fn chain_holds(&self, wal: &dyn ReadAt) -> io::Result<bool> {
        let Some(last) = self.scanned.checked_sub(self.header.frame_len() as u64) else {
            return Ok(true);
        };
        let mut header = [0; FRAME_HEADER_LEN];
        wal.read_fully_at(&mut header, last)?;
        Ok(stored_checksum(&header) == self.checksum && wal.size()? >= self.scanned)
    }

    fn add(&mut self, frame: &[u8]) -> bool {
        let Some((number, page_count)) = self.header.take_frame(frame, &mut self.checksum) else {
            return false;
        };
        self.uncommitted.push((number, self.scanned + FRAME_HEADER_LEN as u64));
        self.scanned += frame.len() as u64;
        if page_count > 0 {
            Arc::make_mut(&mut self.pages).extend(self.uncommitted.drain(..));
            (self.page_count, self.last_commit) = (Some(page_count), (self.scanned, self.checksum));
            self.commit_count += 1;
        }
        true
    }
}

/// Writes a WAL that has one commit.
pub struct WalWriter<W> {
    out: W,
    header: WalHeader,
    checksum: Checksum,
    numbers: Vec<u32>,
    /// The page that was added last, which waits since its frame may be the commit's.
    last: Vec<u8>,
}

impl<W: Write> WalWriter<W> {
    /// Writes the header.
    pub fn new(mut out: W, page_size: u32, salt: u64) -> io::Result<Self> {
        const VERSION: u32 = 3_007_000;
        let (mut header, start) = (WalHeader::default(), [MAGIC, VERSION, page_size, 0]);
        header.0[..16].copy_from_slice(start.map(u32::to_be_bytes).as_flattened());
        header.0[16..24].copy_from_slice(&salt.to_be_bytes());
        let checksum = header.sum([0, 0], &header.0[..24]);
        header.0[24..].copy_from_slice(checksum.map(u32::to_be_bytes).as_flattened());
        out.write_all(&header.0)?;
        Ok(Self { out, header, checksum, numbers: Vec::new(), last: Vec::new() })
    }

    /// Adds a page.
    pub fn add(&mut self, number: u32, page: &[u8]) -> io::Result<()> {
        self.write_last(0)?;
        self.numbers.push(number);
        page.clone_into(&mut self.last);
        Ok(())
    }

    /// Commits, for a database of so many pages. Returns each page's number and its offset in the WAL.
    pub fn commit(mut self, page_count: u32) -> io::Result<Vec<(u32, u64)>> {
        self.write_last(page_count).and_then(|()| self.out.flush())?;
        let offsets = (HEADER_LEN as u64 + FRAME_HEADER_LEN as u64..)
            .step_by(FRAME_HEADER_LEN + self.last.len());
        Ok(self.numbers.into_iter().zip(offsets).collect())
    }

    fn write_last(&mut self, page_count: u32) -> io::Result<()> {
        let Some(&number) = self.numbers.last() else { return Ok(()) };
        let start = [number, page_count].map(u32::to_be_bytes);
        for part in [start.as_flattened(), &self.last] {
            self.checksum = self.header.sum(self.checksum, part);
        }
        let checksum = self.checksum.map(u32::to_be_bytes);
        let parts =
            [start.as_flattened(), &self.header.0[16..24], checksum.as_flattened(), &self.last];
        parts.into_iter().try_for_each(|part| self.out.write_all(part))
    }
}

pub(crate) fn is_page_size(size: usize) -> bool {
    size.is_power_of_two() && (512..=65_536).contains(&size)
}

/// The checksum in a frame's header.
pub(crate) fn stored_checksum(frame: &[u8]) -> Checksum {
    [word(frame, 16), word(frame, 20)]
}

/// The big-endian word at `at`; 0 past the end.
pub(crate) fn word(bytes: &[u8], at: usize) -> u32 {
    bytes.get(at..).and_then(<[u8]>::first_chunk).map_or(0, |word| u32::from_be_bytes(*word))
}

/// The big-endian 16 bits at `at`; 0 past the end.
#[inline]
pub(crate) fn half_word(bytes: &[u8], at: usize) -> usize {
    bytes.get(at..).and_then(<[u8]>::first_chunk).map_or(0, |half| u16::from_be_bytes(*half).into())
}
