//! Gathers frames into chunks.

use mvcc_log_format::{CommitTs, LogHeader, Position, Version};
use mvcc_log_history::FrameRun;
use mvcc_log_history::archive::{CHUNK_LEN, Commits, FrameChunk, Record, Time, encode_time};
use mvcc_log_history::wal_mode::WalPlace;

use super::segments::Segments;
use crate::ArchiveError;

#[derive(Default)]
pub(super) struct FrameBuffer {
    /// The log's header, where in it the bytes start, and whether they were seen beside a WAL.
    start: Option<(LogHeader, u64, bool)>,
    /// See [`FrameChunk::unwatched_since`]. Close the chunk before changing it.
    pub(super) unwatched_since: Option<Time>,
    bytes: Vec<u8>,
    times: Vec<u8>,
    /// See [`FrameChunk::wal`].
    wal: Option<WalPlace>,
    /// The end of the last whole commit, the highest one, and when it was seen.
    commits: Option<(Position, CommitTs, Time)>,
}

impl FrameBuffer {
    pub(super) fn shrink(&mut self) {
        self.bytes.shrink_to_fit();
        self.times.shrink_to_fit();
    }

    pub(super) fn is_empty(&self) -> bool {
        self.start.is_none()
    }

    /// `times` has the ends of commits with the times at which they were seen, the last of them for the run's end.
    pub(super) fn add(
        &mut self,
        run: &FrameRun,
        times: &[(u64, Time)],
        is_compressed: bool,
        out: &mut Segments,
    ) -> Result<(), ArchiveError> {
        let mut offset = run.start.offset;
        while offset < run.end.offset {
            if self.bytes.len() >= CHUNK_LEN {
                self.close(is_compressed, out)?;
            }
            self.wal = run.wal;
            // The header's version can rise in the middle of a log.
            self.start.get_or_insert((run.header, offset, run.is_beside_wal)).0 = run.header;
            let filled = self.bytes.len();
            let length = (run.end.offset - offset).min((CHUNK_LEN - filled) as u64);
            self.bytes.resize(filled + length as usize, 0);
            let read =
                run.bytes.read_fully_at(&mut self.bytes[filled..], offset - run.start.offset);
            if read.map_err(|cause| out.failed(cause))? as u64 != length {
                return Err(out.failed(std::io::ErrorKind::UnexpectedEof.into()));
            }
            offset += length;
        }
        times.iter().for_each(|&(end, time)| encode_time(end, time, &mut self.times));
        let highest = self.commits.map_or(run.highest, |(_, highest, _)| highest.max(run.highest));
        self.commits = times.last().map(|&(_, time)| (run.end, highest, time));
        Ok(())
    }

    pub(super) fn close(
        &mut self,
        is_compressed: bool,
        out: &mut Segments,
    ) -> Result<(), ArchiveError> {
        let Some((header, offset, is_beside_wal)) = self.start.take() else { return Ok(()) };
        let bytes = out.add_blob(&self.bytes, is_compressed)?;
        let mut commits = None;
        if let Some((end, CommitTs(highest), time)) = self.commits.take() {
            let times = out.add_blob(&self.times, true)?;
            commits =
                Some(Commits { end: end.offset, checksum: end.checksum, highest, time, times });
        }
        let chunk = FrameChunk {
            salt: header.salt.0,
            is_portable: header.version != Version::V2,
            is_beside_wal,
            offset,
            bytes,
            commits,
            unwatched_since: self.unwatched_since,
            wal: self.wal,
        };
        self.bytes.clear();
        self.times.clear();
        out.push(Record::Frames(chunk))
    }
}
