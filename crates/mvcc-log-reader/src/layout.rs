//! The fast check of an ordinary frame in memory. A frame that fails it goes through the full check.

use mvcc_log_format::{FrameHeader, Position, Trailer, checksum};

use crate::Frame;

/// What a log's first frames showed about the rest.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Layout {
    /// What encryption adds to each chunk.
    pub(crate) overhead: usize,
    pub(crate) allows_extended: bool,
    pub(crate) longest_frame: u64,
}

impl Layout {
    /// The header that `bytes` start with and the length of its frame, unless this layout rules the frame out.
    #[inline(always)]
    pub(crate) fn measure(&self, bytes: &[u8]) -> Option<(FrameHeader, usize)> {
        let header = FrameHeader::from_bytes(bytes.first_chunk()?)?;
        let length = header.frame_len(self.overhead);
        let is_allowed = (self.allows_extended || !header.extended) && length <= self.longest_frame;
        Some((header, usize::try_from(length).ok().filter(|_| is_allowed)?))
    }
}

/// The frame whose bytes are `stored`, if its checksum continues that of `at`.
#[inline(always)]
pub(crate) fn sound_frame(header: FrameHeader, stored: &[u8], at: Position) -> Option<Frame> {
    let (covered, trailer) = stored.split_last_chunk()?;
    let end = Position {
        salt: at.salt,
        offset: at.offset + stored.len() as u64,
        checksum: Trailer::parse(trailer)?.checksum,
    };
    (checksum(at.checksum, covered) == end.checksum).then_some(Frame {
        header,
        offset: at.offset,
        end,
    })
}
