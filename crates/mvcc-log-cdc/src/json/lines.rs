//! Writes events one to a line, and formats their rows on two threads.
//!
//! The stream's thread copies rows into batches. It hands a batch to the helper if that has room, formats it itself if
//! not, and writes the batches in their order. The helper starts with the first full batch, so a quiet follower has none.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::mpsc::{Receiver, Sender, channel};

use super::batch::Batch;
use super::encoder::JsonEncoder;
use super::options::{JsonFormat, JsonOptions};
use super::text::Integer;
use super::writer::EventPiece;
use crate::{CdcError, RowChange, Transaction};

/// How many batches the helper has at most, and how many may wait to be written.
const MOST_AWAY: usize = 4;
const MOST_WAITING: usize = 8;

/// Writes what a [`JsonEncoder`] gives, with a line ending after each event, in less time on two cores.
///
/// Events are held back in batches, so call [`write_pending`](Self::write_pending) before any other output and at the end.
#[derive(Debug)]
pub struct JsonLines {
    encoder: JsonEncoder,
    queue: Queue,
}

#[derive(Debug)]
struct Queue {
    encoder: JsonEncoder,
    filling: Batch,
    /// The full batches in their order. `None` stands for the next one that the helper gives back.
    waiting: VecDeque<Option<Batch>>,
    spare: Vec<Batch>,
    /// Tried once, at the first full batch.
    helper: std::cell::OnceCell<Option<Helper>>,
}

#[derive(Debug)]
struct Helper {
    unformatted: Sender<Batch>,
    formatted: Receiver<Batch>,
}

impl JsonLines {
    /// Lines with the events of this encoder.
    pub fn new(encoder: JsonEncoder) -> Self {
        let queue = Queue {
            encoder: JsonEncoder::new(encoder.options),
            filling: Batch::default(),
            waiting: VecDeque::new(),
            spare: Vec::new(),
            helper: Default::default(),
        };
        Self { encoder, queue }
    }

    /// The encoder, for the events of gaps and checkpoints.
    pub fn encoder(&mut self) -> &mut JsonEncoder {
        &mut self.encoder
    }

    /// Writes the transaction's events to `out`, now or in a later call. Returns whether it has any.
    #[inline]
    pub fn write<E: From<CdcError> + From<io::Error>>(
        &mut self,
        transaction: &Transaction<'_>,
        out: &mut impl Write,
    ) -> Result<bool, E> {
        let Self { encoder, queue } = self;
        if encoder.options.format != JsonFormat::Native {
            let mut has_events = false;
            encoder.encode(transaction, |piece| {
                has_events = true;
                piece.write_to(out).map_err(E::from)
            })?;
            return Ok(has_events);
        }
        let commit_ts = &Integer::new(transaction.commit_ts().0);
        encoder.encode_opening(transaction, commit_ts, |piece| queue.add_text::<E>(piece, out))?;
        transaction.for_each_row(
            #[inline(always)]
            |row| match Batch::takes(row) {
                true => {
                    queue.filling.add_row(row, commit_ts.value);
                    queue.pass_on_if_full(out).map_err(E::from)
                }
                false => queue.write_long_row(row, commit_ts, out).map_err(E::from),
            },
        )?;
        encoder.encode_closing(transaction, commit_ts, |piece| queue.add_text::<E>(piece, out))?;
        Ok(true)
    }

    /// Writes all events that are held back.
    pub fn write_pending(&mut self, out: &mut impl Write) -> io::Result<()> {
        self.queue.write_all(out)
    }
}

impl Queue {
    #[inline(always)]
    fn add_text<E: From<io::Error>>(
        &mut self,
        piece: EventPiece<'_>,
        out: &mut dyn Write,
    ) -> Result<(), E> {
        self.filling.add_text(piece);
        Ok(self.pass_on_if_full(out)?)
    }

    #[inline(always)]
    fn pass_on_if_full(&mut self, out: &mut dyn Write) -> io::Result<()> {
        if self.filling.is_full() { self.pass_on(out) } else { Ok(()) }
    }

    #[inline(never)]
    fn pass_on(&mut self, out: &mut dyn Write) -> io::Result<()> {
        self.write_down_to(MOST_WAITING - 1, out)?;
        let batch = self.take_filling();
        let away = self.waiting.iter().filter(|batch| batch.is_none()).count();
        let helper = self.helper.get_or_init(|| Helper::start(self.encoder.options));
        let mut kept = match helper.as_ref().filter(|_| away < MOST_AWAY) {
            Some(helper) => helper.unformatted.send(batch).err().map(|unsent| unsent.0),
            None => Some(batch),
        };
        kept.iter_mut().for_each(|batch| batch.format(&mut self.encoder));
        self.waiting.push_back(kept);
        Ok(())
    }

    #[cold]
    fn write_long_row(
        &mut self,
        row: &RowChange<'_>,
        commit_ts: &Integer<u64>,
        mut out: &mut dyn Write,
    ) -> io::Result<()> {
        self.write_all(out)?;
        self.encoder.encode_row(row, commit_ts, |piece| piece.write_to(&mut out))
    }

    fn write_all(&mut self, out: &mut dyn Write) -> io::Result<()> {
        let batch = self.take_filling();
        self.waiting.push_back(Some(batch));
        self.write_down_to(0, out)
    }

    fn take_filling(&mut self) -> Batch {
        std::mem::replace(&mut self.filling, self.spare.pop().unwrap_or_default())
    }

    /// Writes the batches that are ready, and waits for the helper while more than `most` are left.
    fn write_down_to(&mut self, most: usize, out: &mut dyn Write) -> io::Result<()> {
        while let Some(next) = self.waiting.pop_front() {
            let helper = self.helper.get().and_then(Option::as_ref);
            let must_wait = self.waiting.len() >= most;
            let Some(mut batch) = next.or_else(|| helper?.give_back(must_wait)) else {
                self.waiting.push_front(None);
                break;
            };
            // After a failed write nothing more may follow, since the output would have a hole.
            self.write_batch(&mut batch, out).inspect_err(|_| self.forget())?;
            batch.clear();
            self.spare.push(batch);
        }
        Ok(())
    }

    fn write_batch(&mut self, batch: &mut Batch, out: &mut dyn Write) -> io::Result<()> {
        out.write_all(batch.text.as_bytes())?;
        while !batch.is_formatted() {
            batch.text.clear();
            batch.format(&mut self.encoder);
            out.write_all(batch.text.as_bytes())?;
        }
        Ok(())
    }

    fn forget(&mut self) {
        self.filling.clear();
        self.waiting.clear();
        self.helper.take();
    }
}

impl Helper {
    /// `None` with one core, or if the system gives no thread. The thread ends when this is dropped.
    fn start(options: JsonOptions) -> Option<Self> {
        crate::cursor::HAS_SPARE_CORE.then_some(())?;
        let ((unformatted, work), (done, formatted)) = (channel::<Batch>(), channel());
        let format_all = move || {
            let mut encoder = JsonEncoder::new(options);
            work.into_iter().try_for_each(|mut batch| {
                batch.format(&mut encoder);
                done.send(batch).ok()
            })
        };
        std::thread::Builder::new().name("mvcc-log format".into()).spawn(format_all).ok()?;
        Some(Self { unformatted, formatted })
    }

    fn give_back(&self, must_wait: bool) -> Option<Batch> {
        match must_wait {
            true => Some(self.formatted.recv().expect("formatting does not panic")),
            false => self.formatted.try_recv().ok(),
        }
    }
}
