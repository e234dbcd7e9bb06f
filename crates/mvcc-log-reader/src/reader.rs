use mvcc_log_crypto::Cipher;
use mvcc_log_format::{LogHeader, Position};

use crate::body::Body;
use crate::metadata::Metadata;
use crate::summary::Summary;
use crate::{Frame, Frames, Input, LogEnd, ReadError, ReaderOptions, Transaction};

/// Lends a log's transactions one at a time, each verified whole.
pub struct Reader<'a> {
    pub(crate) frames: Frames<'a>,
    pub(crate) body: Body,
    pub(crate) metadata: Metadata,
    pub(crate) summary: Summary,
    current: Option<Frame>,
}

impl<'a> Reader<'a> {
    /// A reader at the start of the log. Nothing is read before the first call that needs it.
    pub fn new(input: Input<'a>, options: ReaderOptions) -> Self {
        Self {
            frames: Frames::new(input, options.limits),
            body: Body::new(options),
            metadata: Metadata::default(),
            summary: Summary::default(),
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
        self.frames.resume(position)
    }

    /// The next transaction; `None` at the end, which [`end`](Self::end) describes.
    #[inline]
    pub fn next_transaction(&mut self) -> Result<Option<Transaction<'_>>, ReadError> {
        self.current = None;
        let before = self.frames.position();
        let Some(frame) = self.frames.next_frame()? else { return Ok(None) };
        if let Err(error) = self.verify(&frame) {
            self.frames.reject(before, &frame);
            return Err(error);
        }
        self.current = Some(frame);
        Ok(self.current())
    }

    /// The transaction that [`next_transaction`](Self::next_transaction) last returned, again.
    #[inline]
    pub fn current(&self) -> Option<Transaction<'_>> {
        self.current.as_ref().map(|frame| Transaction { reader: self, frame })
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

    /// See [`Frames::skip_damage`].
    pub fn skip_damage(&mut self) -> Option<u64> {
        self.frames.skip_damage()
    }

    #[inline]
    fn verify(&mut self, frame: &Frame) -> Result<(), ReadError> {
        self.body.open(&self.frames, frame, &mut self.metadata)?;
        self.summary.clear();
        let mut ops = self.body.ops(&self.frames, frame);
        while let Some(op) = ops.next_op()? {
            self.summary.add(&op).map_err(|cause| ReadError::corrupt(frame.offset, cause))?;
        }
        self.summary.finish();
        Ok(())
    }
}
