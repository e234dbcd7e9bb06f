use mvcc_log_crypto::Cipher;
use mvcc_log_format::{LogHeader, Position};

use crate::ahead::Ahead;
use crate::body::Body;
use crate::metadata::Metadata;
use crate::summary::Summary;
use crate::{Frame, Frames, Input, LogEnd, Ops, ReadError, ReaderOptions, TableUse, Transaction};

/// Lends a log's transactions one at a time, each verified whole.
pub struct Reader<'a> {
    frames: Frames<'a>,
    body: Body,
    pub(crate) metadata: Metadata,
    pub(crate) summary: Summary,
    ahead: Ahead,
    current: Option<VerifiedBy>,
}

/// The part that verified the current frame, and so holds its ops and summary.
#[derive(Clone, Copy, PartialEq, Eq)]
enum VerifiedBy {
    Reader,
    Ahead,
}

impl Reader<'static> {
    /// Lets a second thread verify a long file's frames before they are asked for, which takes a few MiB more.
    /// The transactions and errors are the same. It does nothing for a slice or a pipe, and does not pay on one core.
    pub fn verifying_ahead(self) -> Self {
        Self { ahead: Ahead::of(self.frames.input.shared_file()), current: None, ..self }
    }
}

impl<'a> Reader<'a> {
    /// A reader at the start of the log. Nothing is read before the first call that needs it.
    pub fn new(input: Input<'a>, mut options: ReaderOptions) -> Self {
        if input.maker().is_some() {
            (options.key, options.cipher) = (None, None);
        }
        Self {
            frames: Frames::new(input, options.limits),
            body: Body::new(options),
            metadata: Metadata::default(),
            summary: Summary::default(),
            ahead: Ahead::default(),
            current: None,
        }
    }

    /// The log's header; `None` while the log is empty.
    pub fn header(&mut self) -> Result<Option<LogHeader>, ReadError> {
        self.frames.header()
    }

    /// Goes on from `position`, after checking that this log's salt and checksum chain lead there.
    pub fn resume(&mut self, position: Position) -> Result<(), ReadError> {
        self.current = None;
        self.ahead.forget();
        self.frames.resume(position)
    }

    /// The next transaction; `None` at the end, which [`end`](Self::end) describes.
    #[inline(always)]
    pub fn next_transaction(&mut self) -> Result<Option<Transaction<'_>>, ReadError> {
        self.current = None;
        if self.ahead.take(&mut self.frames, &self.body, &mut self.metadata).is_some() {
            self.summary.clear();
            self.current = Some(VerifiedBy::Ahead);
        } else if self.frames.advance()? {
            if let Err(error) = self.verify() {
                self.frames.reject();
                return Err(error);
            }
            self.frames.place_made();
            self.current = Some(VerifiedBy::Reader);
        }
        Ok(self.current())
    }

    /// Moves past the transactions that are verified ahead already and have the latest one's metadata, no schema ops
    /// and no header, for as long as `is_skipped` says so. It is for counting: no transaction is current afterwards.
    #[doc(hidden)]
    #[inline(always)]
    pub fn skip_while(&mut self, is_skipped: impl FnMut(&Frame, &[TableUse]) -> bool) {
        if self.current.take() == Some(VerifiedBy::Ahead) {
            self.frames.skip_to(self.ahead.skip_while(self.frames.latest.end, is_skipped));
        }
    }

    /// The transaction that [`next_transaction`](Self::next_transaction) last returned, again.
    #[inline]
    pub fn current(&self) -> Option<Transaction<'_>> {
        self.current.map(|_| Transaction { reader: self, frame: &self.frames.latest })
    }

    /// Where the next frame starts; `None` before the header is read.
    #[inline]
    pub fn position(&self) -> Option<Position> {
        self.frames.position()
    }

    /// How the log ended, if the last call to [`next_transaction`](Self::next_transaction) found none.
    pub fn end(&self) -> Option<LogEnd> {
        self.frames.end()
    }

    /// The cipher, once an encrypted frame has been opened.
    pub fn cipher(&self) -> Option<Cipher> {
        self.body.cipher()
    }

    /// After [`ReadError::Corrupt`], moves to the next sound frame and returns its offset, if there is one.
    /// The transactions in between are lost, so this is for looking at damage, not for consuming changes.
    pub fn skip_damage(&mut self) -> Option<u64> {
        self.frames.skip_damage()
    }

    #[inline(always)]
    pub(crate) fn is_current_from_ahead(&self) -> bool {
        self.current == Some(VerifiedBy::Ahead)
    }

    #[inline(always)]
    pub(crate) fn tables(&self) -> &[TableUse] {
        if self.is_current_from_ahead() { self.ahead.tables() } else { self.summary.tables() }
    }

    #[inline(always)]
    pub(crate) fn ops(&self) -> Ops<'_> {
        let frame = &self.frames.latest;
        if self.is_current_from_ahead() {
            Ops::in_memory(frame, self.ahead.payload(frame))
        } else {
            self.body.ops(&self.frames, frame)
        }
    }

    #[inline]
    fn verify(&mut self) -> Result<(), ReadError> {
        let frame = &self.frames.latest;
        let corrupt = |cause| ReadError::corrupt(frame.offset, cause);
        self.summary.clear();
        match self.body.open(&self.frames, frame, &mut self.metadata)? {
            Some(payload) => {
                self.summary.add_payload(payload, frame.header.op_count).map_err(corrupt)?
            }
            None => {
                let mut ops = self.body.ops(&self.frames, frame);
                while let Some(op) = ops.next_op()? {
                    self.summary.add(&op).map_err(corrupt)?;
                }
            }
        }
        self.summary.finish();
        Ok(())
    }
}
