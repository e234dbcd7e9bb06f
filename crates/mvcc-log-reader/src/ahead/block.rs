//! Verifies the frames that start in one block of a file, knowing nothing of the blocks before it.

use std::sync::Arc;

use memchr::memmem;
use mvcc_log_crypto::Sealer;
use mvcc_log_format::{CommitTs, FrameHeader, Position, Salt, Trailer};

use crate::layout::{Layout, sound_frame};
use crate::metadata::Metadata;
use crate::summary::Summary;
use crate::{Frame, ReadAt, TableUse, unlock};

/// A trailer's magic, and the start of either frame magic.
const BETWEEN_FRAMES: &[u8] = b"MVTEMV";
const CHECKSUM_LEN: usize = size_of::<u32>();
/// Read beyond a block, so that its last frame mostly needs no read of its own.
const SLACK: usize = 1024;
const SHORT_FRAME: usize = 64;

/// A stretch of a log, cut into blocks of equal length.
pub(super) struct Blocks {
    pub(super) file: Arc<dyn ReadAt>,
    pub(super) salt: Salt,
    pub(super) layout: Layout,
    pub(super) sealer: Option<Sealer>,
    pub(super) metadata_limit: u64,
    /// Where block 0 starts, which is after a frame.
    pub(super) origin: u64,
    pub(super) block_len: u64,
    pub(super) count: u64,
}

/// A frame that passed every check, provided that the log's chain leads to its `seed`. These go from one core's cache
/// to another's, so they are narrow: no frame here is long, and offsets count from the start of the block.
pub(super) struct Verified {
    commit_ts: CommitTs,
    from: u32,
    to: u32,
    seed: u32,
    checksum: u32,
    op_count: u32,
    payload_len: u32,
    extension_len: u32,
    /// 0 for a plain frame, and otherwise one more than its count of extension records.
    extension: u32,
    /// Frames of one block with the same number have the same metadata.
    pub(super) metadata: u32,
    /// For [`Block::tables`].
    pub(super) tables: (u32, u32),
}

impl Verified {
    /// The frame, which starts at `at`.
    #[inline(always)]
    pub(super) fn frame(&self, at: Position) -> Frame {
        let mut header = FrameHeader::plain(self.commit_ts, self.op_count, self.payload_len.into());
        header.extended = self.extension > 0;
        header.extension_len = self.extension_len.into();
        header.extension_records = self.extension.saturating_sub(1);
        let offset = at.offset + u64::from(self.to - self.from);
        Frame {
            header,
            offset: at.offset,
            end: Position { salt: at.salt, offset, checksum: self.checksum },
        }
    }
}

/// What [`Blocks::verify`] found. Its buffers serve again for a later block.
#[derive(Default)]
pub(super) struct Block {
    pub(super) index: u64,
    /// Whether the helper thread filled it last, so that its buffers are in that core's cache.
    pub(super) filled_by_helper: bool,
    /// `bytes[..filled]` are the log's from offset `start`, with the bodies decrypted where they are.
    bytes: Vec<u8>,
    start: u64,
    filled: usize,
    pub(super) frames: Vec<Verified>,
    tables: Vec<TableUse>,
    metadata: Metadata,
    summary: Summary,
}

impl Blocks {
    /// Stops at the first frame that fails a check. The reader then verifies that frame itself, and reports the error.
    pub(super) fn verify(&self, index: u64, block: &mut Block) {
        block.frames.clear();
        block.tables.clear();
        // Reserve generously: untouched memory costs nothing, and growing would copy.
        let usual_count = self.block_len as usize / SHORT_FRAME;
        block.frames.reserve(usual_count);
        block.tables.reserve(usual_count);
        let start = self.origin + index * self.block_len;
        (block.index, block.start, block.filled) = (index, start - Trailer::LEN as u64, 0);
        let Some(mut at) = self.first_frame(block) else { return };
        while at.offset < start + self.block_len
            && let Some(end) = self.verify_frame(at, block)
        {
            at = end;
        }
    }

    /// Guesses where the block's first frame starts; a blob can hold the magic too. The trailer before it has its seed.
    fn first_frame(&self, block: &mut Block) -> Option<Position> {
        self.read(block, usize::try_from(self.block_len).ok()? + Trailer::LEN);
        let bytes = &block.bytes[..block.filled];
        let trailer = memmem::find(bytes.get(CHECKSUM_LEN..)?, BETWEEN_FRAMES)?;
        Some(Position {
            salt: self.salt,
            offset: block.start + (trailer + Trailer::LEN) as u64,
            checksum: Trailer::parse(bytes[trailer..].first_chunk()?)?.checksum,
        })
    }

    #[inline(always)]
    fn verify_frame(&self, at: Position, block: &mut Block) -> Option<Position> {
        let from = (at.offset - block.start) as usize;
        let (header, length) = self.layout.measure(&block.bytes[from..block.filled])?;
        if from + length > block.filled {
            self.read(block, from + length);
        }
        let stored = block.bytes[..block.filled].get_mut(from..from + length)?;
        let frame = sound_frame(header, stored, at)?;
        let mut body = &mut stored[header.header_len()..length - Trailer::LEN];
        if let Some(sealer) = &self.sealer {
            body = unlock::open(sealer, &frame, 0, body).ok()?;
        }
        if header.extension_len > self.metadata_limit {
            return None;
        }
        let (extension, payload) = body.split_at(header.extension_len as usize);
        block.metadata.load(extension, &frame).ok()?;
        let summary = &mut block.summary;
        summary.clear();
        summary.add_payload(payload, header.op_count).ok()?;
        summary.finish();
        // Frames with schema or header ops are rare, so the reader verifies them itself.
        if !summary.has_schema_ops && summary.header.is_none() {
            let first_table = block.tables.len() as u32;
            match summary.tables() {
                &[only] => block.tables.push(only),
                tables => block.tables.extend_from_slice(tables),
            }
            block.frames.push(Verified {
                commit_ts: header.commit_ts,
                from: from as u32,
                to: (from + length) as u32,
                seed: at.checksum,
                checksum: frame.end.checksum,
                op_count: header.op_count,
                payload_len: header.payload_len as u32,
                extension_len: header.extension_len as u32,
                extension: header.extension_records + u32::from(header.extended),
                metadata: (block.metadata.revision() as u32) << 1
                    | u32::from(block.metadata.is_portable()),
                tables: (first_table, block.tables.len() as u32),
            });
        }
        Some(frame.end)
    }

    /// Brings the block up to `length` bytes, which the layout bounds, or as near as the file allows.
    #[inline(never)]
    fn read(&self, block: &mut Block, length: usize) {
        let length = length + FrameHeader::MAX_LEN + SLACK;
        if block.bytes.len() < length {
            block.bytes.reserve_exact(length - block.bytes.len());
            block.bytes.resize(length, 0);
        }
        let free = &mut block.bytes[block.filled..length];
        block.filled +=
            self.file.read_fully_at(free, block.start + block.filled as u64).unwrap_or(0);
    }
}

impl Block {
    /// The frame of this number, if it is the one that follows `at`.
    #[inline(always)]
    pub(super) fn frame_at(&self, number: usize, at: Position) -> Option<&Verified> {
        let follows =
            |next: &&Verified| self.offset_of(next) == at.offset && next.seed == at.checksum;
        self.frames.get(number).filter(follows)
    }

    #[inline(always)]
    pub(super) fn offset_of(&self, frame: &Verified) -> u64 {
        self.start + u64::from(frame.from)
    }

    #[inline(always)]
    pub(super) fn tables(&self, (from, to): (u32, u32)) -> &[TableUse] {
        &self.tables[from as usize..to as usize]
    }

    /// The extension block and the ops of one of its frames.
    #[inline(always)]
    pub(super) fn plaintext(&self, frame: &Frame) -> (&[u8], &[u8]) {
        let header = &frame.header;
        let from = (frame.offset - self.start) as usize + header.header_len();
        let (extension, rest) = self.bytes[from..].split_at(header.extension_len as usize);
        (extension, &rest[..header.payload_len as usize])
    }
}
