//! Shares blocks out between a helper thread and the reader's own.
//!
//! The reader never waits for the helper. While the block that it needs is not ready it verifies a later one, and
//! when there is none left, the needed one. So a helper that is slow, starved or gone costs only its share of the work.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;

use super::block::{Block, Blocks};

/// How many blocks may be verified before the reader has taken them.
const WINDOW: u64 = 8;

#[derive(Default)]
struct Queue {
    /// The lowest block that the reader may still ask for.
    needed: u64,
    /// The lowest block that no thread has begun.
    unclaimed: u64,
    ready: Vec<Block>,
    spare: Vec<Block>,
    is_helper_asleep: bool,
    is_closed: bool,
}

struct Shared {
    blocks: Blocks,
    queue: Mutex<Queue>,
    has_room: Condvar,
}

pub(super) struct Crew {
    shared: Arc<Shared>,
    helper: Option<JoinHandle<()>>,
}

impl Crew {
    /// `None` if the system gives no thread.
    pub(super) fn start(blocks: Blocks) -> Option<Self> {
        let shared = Arc::new(Shared { blocks, queue: Mutex::default(), has_room: Condvar::new() });
        let theirs = shared.clone();
        let helper = std::thread::Builder::new().name("mvcc-log verify".into());
        Some(Self { helper: Some(helper.spawn(move || theirs.help()).ok()?), shared })
    }

    pub(super) fn blocks(&self) -> &Blocks {
        &self.shared.blocks
    }

    /// Replaces `block` with the one of this index, which must be higher than any that was asked for before.
    pub(super) fn exchange(&self, block: &mut Block, index: u64) {
        let shared = &*self.shared;
        let mut queue = shared.lock();
        queue.spare.push(std::mem::take(block));
        queue.skip_to(index);
        *block = loop {
            if let Some(found) = queue.ready.iter().position(|ready| ready.index == index) {
                break queue.ready.swap_remove(found);
            }
            let next = queue.claim(shared.blocks.count).unwrap_or(index);
            queue = shared.verify(queue, next, false);
        };
        queue.skip_to(index + 1);
        // Waking the helper is costly, so wait until it has several blocks to do.
        if queue.unclaimed <= queue.needed + WINDOW / 2
            && std::mem::take(&mut queue.is_helper_asleep)
        {
            drop(queue);
            shared.has_room.notify_one();
        }
    }
}

impl Drop for Crew {
    fn drop(&mut self) {
        self.shared.lock().is_closed = true;
        self.shared.has_room.notify_one();
        // A panic can only come from the caller's `ReadAt`, and the reader never depended on the helper's read.
        let _ = self.helper.take().map(JoinHandle::join);
    }
}

impl Shared {
    fn help(&self) {
        let mut queue = self.lock();
        while !queue.is_closed && queue.unclaimed < self.blocks.count {
            queue = match queue.claim(self.blocks.count) {
                Some(index) => self.verify(queue, index, true),
                None => {
                    queue.is_helper_asleep = true;
                    self.has_room.wait(queue).unwrap_or_else(PoisonError::into_inner)
                }
            };
        }
    }

    /// Verifies one block, with the queue unlocked meanwhile.
    fn verify(
        &self,
        mut queue: MutexGuard<'_, Queue>,
        index: u64,
        is_helper: bool,
    ) -> MutexGuard<'_, Queue> {
        let own = queue.spare.iter().rposition(|block| block.filled_by_helper == is_helper);
        let spare =
            own.or(queue.spare.len().checked_sub(1).filter(|&last| last as u64 >= WINDOW / 2));
        let mut block = spare.map_or_else(Block::default, |spare| queue.spare.remove(spare));
        drop(queue);
        block.filled_by_helper = is_helper;
        self.blocks.verify(index, &mut block);
        let mut queue = self.lock();
        queue.ready.push(block);
        queue
    }

    fn lock(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Queue {
    fn claim(&mut self, count: u64) -> Option<u64> {
        let index = self.unclaimed;
        (index < count.min(self.needed + WINDOW)).then(|| {
            self.unclaimed += 1;
            index
        })
    }

    fn skip_to(&mut self, index: u64) {
        (self.needed, self.unclaimed) = (index, self.unclaimed.max(index));
        self.spare.extend(self.ready.extract_if(.., |block| block.index < index));
    }
}
