//! Verifying a file's frames before they are asked for, on two threads.
//!
//! It can only save work. A frame is taken from here if it starts at the reader's offset and continues the reader's
//! checksum. Every other frame, each error and the end of the log are the reader's to find, as they are without it.

mod block;
mod crew;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use mvcc_log_format::Position;

use self::block::{Block, Blocks, Verified};
use self::crew::Crew;
use crate::body::Body;
use crate::layout::Layout;
use crate::metadata::Metadata;
use crate::{Frame, Frames, ReadAt, TableUse};

/// A reader that is told to hold little has blocks to match.
const BLOCKS_PER_BUFFERED_FRAME: u64 = 8;
/// This stays in the processor's cache. It is no multiple of a page, since some processors copy four times slower at
/// a few alignments, and a log must not have one of those in every block.
const LONGEST_BLOCK: u64 = 250_000;
const SHORTEST_BLOCK: u64 = 64;
/// Fewer blocks than this are done before a thread has started.
const FEWEST_BLOCKS: u64 = 8;

#[derive(Default)]
pub(crate) struct Ahead {
    /// `None` for a reader that does not verify ahead.
    file: Option<Arc<dyn ReadAt>>,
    crew: Option<Crew>,
    /// The crew can add nothing before this offset, and without one there is no need to ask the file's size.
    next_block_at: u64,
    block: Block,
    /// The frame of `block` after the latest that was taken.
    next: usize,
    /// The range of the latest frame's tables.
    tables: (u32, u32),
    /// The number of the metadata that the reader holds, if that came from this block.
    loaded_metadata: Option<u32>,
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
            load_metadata(&self.block, verified, frames, metadata)?;
            self.loaded_metadata = Some(verified.metadata);
        }
        frames.accept(&verified.frame(at));
        (self.next, self.tables) = (self.next + 1, verified.tables);
        Some(())
    }

    /// The tables of the frame that was taken last.
    #[inline(always)]
    pub(crate) fn tables(&self) -> &[TableUse] {
        &self.block.tables[self.tables.0 as usize..self.tables.1 as usize]
    }

    /// The ops of the frame that was taken last.
    #[inline(always)]
    pub(crate) fn payload(&self, frame: &Frame) -> &[u8] {
        self.block.plaintext(frame).1
    }

    /// Gets the block that the next frame starts in, and finds the frame's place there.
    #[inline(never)]
    fn seek(&mut self, frames: &Frames<'_>, body: &Body) {
        self.loaded_metadata = None;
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
        let block_len = (layout.longest_frame / BLOCKS_PER_BUFFERED_FRAME).min(LONGEST_BLOCK);
        if block_len < SHORTEST_BLOCK {
            self.file = None;
            return None;
        }
        self.next_block_at = at.offset + block_len;
        let count = file.size().ok()?.checked_sub(at.offset)?.div_ceil(block_len);
        // Each block in flight holds its last frame whole.
        let longest_frame = layout.longest_frame.min(4 * block_len);
        (count >= FEWEST_BLOCKS).then(|| Blocks {
            file,
            salt: at.salt,
            layout: Layout { longest_frame, ..layout },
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
