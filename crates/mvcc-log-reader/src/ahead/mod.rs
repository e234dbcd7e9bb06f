//! Verifying a file's frames before they are asked for, on two threads.
//!
//! It can only save work. A frame is taken from here if it starts at the reader's offset and continues the reader's
//! checksum. Every other frame, each error and the end of the log are the reader's to find, as they are without it.

mod block;
mod crew;
#[cfg(test)]
mod tests;

use std::ops::RangeInclusive;
use std::sync::Arc;

use mvcc_log_format::Position;

use self::block::{Block, Blocks, Verified};
use self::crew::Crew;
use crate::body::Body;
use crate::layout::Layout;
use crate::metadata::{Bookmark, KEPT, Metadata};
use crate::{Frame, Frames, ReadAt, TableUse};

/// Each block wastes the rest of the frame that it starts in, so a block is at least this many frames long.
const FRAMES_PER_BLOCK: u64 = 8;
/// Short, because touching fresh memory costs more than verifying it. Neither is a multiple of a page: some processors
/// copy four times slower at a few alignments, and a log must not have one of those in every block.
const BLOCK_LENS: RangeInclusive<u64> = 62_500..=250_000;
/// Each block in flight holds its last frame whole.
const LONGEST_FRAME: u64 = 1 << 20;
/// The shortest block, however low the reader's memory limit is.
const SHORTEST_BLOCK: u64 = 64;
/// Fewer blocks than this are verified sooner than a thread starts.
const FEWEST_BLOCKS: u64 = 8;

#[derive(Default)]
pub(crate) struct Ahead {
    /// `None` for a reader that does not verify ahead.
    file: Option<Arc<dyn ReadAt>>,
    crew: Option<Crew>,
    /// Nothing is verified ahead before this offset, which saves asking the file's size for each frame.
    next_block_at: u64,
    block: Block,
    /// The frame of `block` after the latest that was taken.
    next: usize,
    /// The range of the latest frame's tables.
    tables: (u32, u32),
    /// The number of the metadata that the reader holds, if that came from this block.
    loaded_metadata: Option<u32>,
    /// Finds the reader's own copy of this block's metadata, which saves fetching it from another core's cache.
    bookmarks: [Option<(u32, Bookmark)>; 2 * KEPT],
}

impl Ahead {
    pub(crate) fn of(file: Option<Arc<dyn ReadAt>>) -> Self {
        Self { file, ..Self::default() }
    }

    /// Forgets what was read from the file, which may have changed since.
    pub(crate) fn forget(&mut self) {
        *self = Self::of(self.file.take());
    }

    /// Moves `frames` and `metadata` to the next frame if that is verified already.
    #[inline(always)]
    pub(crate) fn take(
        &mut self,
        frames: &mut Frames<'_>,
        body: &Body,
        metadata: &mut Metadata,
    ) -> Option<()> {
        self.file.as_ref()?;
        let at = frames.position()?;
        let verified = match self.block.frame_at(self.next, at) {
            Some(verified) => verified,
            None => {
                self.seek(frames, body);
                self.block.frame_at(self.next, at)?
            }
        };
        if self.loaded_metadata != Some(verified.metadata) {
            self.loaded_metadata = None;
            let known = &mut self.bookmarks[verified.metadata as usize % (2 * KEPT)];
            if !known
                .is_some_and(|(number, at)| number == verified.metadata && metadata.return_to(at))
            {
                load_metadata(&self.block, verified, frames, metadata)?;
                *known = Some((verified.metadata, metadata.bookmark()));
            }
            self.loaded_metadata = Some(verified.metadata);
        }
        frames.accept(&verified.frame(at));
        (self.next, self.tables) = (self.next + 1, verified.tables);
        Some(())
    }

    /// See [`Reader::skip_while`](crate::Reader::skip_while).
    #[inline(always)]
    pub(crate) fn skip_while(
        &mut self,
        mut at: Position,
        mut is_skipped: impl FnMut(&Frame, &[TableUse]) -> bool,
    ) -> Position {
        let (block, mut next) = (&self.block, self.next);
        while let Some(verified) = block
            .frame_at(next, at)
            .filter(|verified| self.loaded_metadata == Some(verified.metadata))
            && let frame = verified.frame(at)
            && is_skipped(&frame, block.tables(verified.tables))
        {
            (at, next) = (frame.end, next + 1);
        }
        self.next = next;
        at
    }

    /// The tables of the frame that was taken last.
    #[inline(always)]
    pub(crate) fn tables(&self) -> &[TableUse] {
        self.block.tables(self.tables)
    }

    /// The ops of the frame that was taken last.
    #[inline(always)]
    pub(crate) fn payload(&self, frame: &Frame) -> &[u8] {
        self.block.plaintext(frame).1
    }

    /// Gets the block that the next frame starts in, and finds the frame's place there.
    #[inline(never)]
    fn seek(&mut self, frames: &Frames<'_>, body: &Body) {
        (self.loaded_metadata, self.bookmarks) = Default::default();
        let Some(at) = frames.position() else { return };
        if at.offset >= self.next_block_at {
            self.fetch(at, frames, body);
        }
        self.next =
            self.block.frames.partition_point(|frame| self.block.offset_of(frame) < at.offset);
    }

    fn fetch(&mut self, at: Position, frames: &Frames<'_>, body: &Body) {
        let index_in = |blocks: &Blocks| (at.offset - blocks.origin) / blocks.block_len;
        self.crew.take_if(|crew| index_in(crew.blocks()) >= crew.blocks().count);
        if self.crew.is_none() {
            self.block = Block::default();
            self.crew = self.plan(at, frames, body).and_then(Crew::start);
        }
        if let Some(crew) = &self.crew {
            let (blocks, index) = (crew.blocks(), index_in(crew.blocks()));
            self.next_block_at = blocks.origin + (index + 1) * blocks.block_len;
            crew.exchange(&mut self.block, index);
        }
    }

    /// The blocks from `at` to the file's present end, once the layout is known and if there are enough of them.
    fn plan(&mut self, at: Position, frames: &Frames<'_>, body: &Body) -> Option<Blocks> {
        let (layout, file) = frames.layout().zip(self.file.clone())?;
        let sealer = body.sealer_for(layout.overhead)?;
        let longest_block = layout.longest_frame / FRAMES_PER_BLOCK;
        if longest_block < SHORTEST_BLOCK {
            self.file = None;
            return None;
        }
        // A log starts with short frames of DDL. The one that lies across a later offset is a fair sample of the bytes.
        let shortest = longest_block.min(*BLOCK_LENS.start());
        let is_first_look =
            std::mem::replace(&mut self.next_block_at, at.offset + shortest / 4) == 0;
        if is_first_look {
            return None;
        }
        let sample = frames.latest.end.offset - frames.latest.offset;
        let block_len = sample
            .saturating_mul(FRAMES_PER_BLOCK)
            .clamp(shortest, longest_block.min(*BLOCK_LENS.end()));
        let count = file.size().ok()?.checked_sub(at.offset)?.div_ceil(block_len);
        (count >= FEWEST_BLOCKS).then(|| Blocks {
            file,
            salt: at.salt,
            layout: Layout { longest_frame: layout.longest_frame.min(LONGEST_FRAME), ..layout },
            sealer: sealer.cloned(),
            metadata_limit: body.metadata_limit(),
            origin: at.offset,
            block_len,
            count,
        })
    }
}

#[inline(never)]
fn load_metadata(
    block: &Block,
    verified: &Verified,
    frames: &Frames<'_>,
    metadata: &mut Metadata,
) -> Option<()> {
    let frame = verified.frame(frames.position()?);
    metadata.load(block.plaintext(&frame).0, &frame).ok()
}
