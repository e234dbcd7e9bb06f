//! The plaintext of the latest frame, wherever it is: in the input's buffer, decrypted beside it, or in the file.

use mvcc_log_crypto::{Cipher, Sealer};
use mvcc_log_format::Trailer;

use crate::metadata::Metadata;
use crate::ops::Streamed;
use crate::{Frame, Frames, Ops, ReadError, ReaderOptions, unlock};

pub(crate) struct Body {
    options: ReaderOptions,
    sealer: Option<Sealer>,
    decrypted: Vec<u8>,
}

impl Body {
    pub(crate) fn new(options: ReaderOptions) -> Self {
        Self { options, sealer: None, decrypted: Vec::new() }
    }

    pub(crate) fn cipher(&self) -> Option<Cipher> {
        self.sealer.as_ref().map(Sealer::cipher)
    }

    pub(crate) fn metadata_limit(&self) -> u64 {
        self.options.limits.metadata.min(u32::MAX.into())
    }

    /// The sealer for frames with this overhead: `Some(None)` if they are plain, and `None` while the cipher is
    /// unknown.
    pub(crate) fn sealer_for(&self, overhead: usize) -> Option<Option<&Sealer>> {
        (self.sealer.is_some() == self.expects_sealer(overhead)).then_some(self.sealer.as_ref())
    }

    #[inline]
    fn expects_sealer(&self, overhead: usize) -> bool {
        overhead > 0 || self.options.cipher.is_some()
    }

    /// Decodes the frame's metadata. If the frame is in memory, also decrypts it and returns its payload.
    #[inline(always)]
    pub(crate) fn open<'a>(
        &'a mut self,
        frames: &'a Frames<'_>,
        frame: &Frame,
        metadata: &mut Metadata,
    ) -> Result<Option<&'a [u8]>, ReadError> {
        let limit = self.metadata_limit();
        if frame.header.extension_len > limit {
            return Err(ReadError::TooLarge {
                offset: frame.offset,
                what: "a frame's metadata",
                limit,
            });
        }
        if self.expects_sealer(frames.overhead())
            && self.sealer.is_none()
            && frame.header.body_len() > 0
        {
            self.sealer = Some(self.find_sealer(frames, frame)?);
        }
        let block_len = frame.header.extension_len as usize;
        let plaintext = match (stored_body(frames, frame), &self.sealer) {
            (Some(plaintext), None) => plaintext,
            (Some(stored), Some(sealer)) => {
                self.decrypted.clear();
                self.decrypted.extend_from_slice(stored);
                unlock::open_in_place(sealer, frame, 0, &mut self.decrypted, 0)?;
                &self.decrypted
            }
            (None, _) => return self.open_streamed(frames, frame, metadata).map(|()| None),
        };
        let (block, payload) = plaintext.split_at(block_len);
        metadata.load(block, frame).map_err(|cause| ReadError::corrupt(frame.offset, cause))?;
        Ok(Some(payload))
    }

    #[cold]
    fn open_streamed(
        &self,
        frames: &Frames<'_>,
        frame: &Frame,
        metadata: &mut Metadata,
    ) -> Result<(), ReadError> {
        let mut body = self.streamed(frames, frame, 0);
        let block = body.take(frame.header.extension_len as usize)?;
        metadata.load(block, frame).map_err(|cause| ReadError::corrupt(frame.offset, cause))
    }

    #[inline(always)]
    pub(crate) fn ops<'a>(&'a self, frames: &'a Frames<'a>, frame: &'a Frame) -> Ops<'a> {
        let block_len = frame.header.extension_len;
        match (stored_body(frames, frame), &self.sealer) {
            (Some(plaintext), None) => Ops::in_memory(frame, &plaintext[block_len as usize..]),
            (Some(_), Some(_)) => Ops::in_memory(frame, &self.decrypted[block_len as usize..]),
            (None, _) => Ops::streamed(self.streamed(frames, frame, block_len)),
        }
    }

    fn streamed<'a>(
        &'a self,
        frames: &'a Frames<'a>,
        frame: &'a Frame,
        start: u64,
    ) -> Streamed<'a> {
        Streamed::new(frames, frame, self.sealer.as_ref(), self.options.limits.op, start)
    }

    #[cold]
    fn find_sealer(&self, frames: &Frames<'_>, frame: &Frame) -> Result<Sealer, ReadError> {
        if frames.overhead() == 0 {
            return Err(ReadError::NotEncrypted);
        }
        let mut window = Vec::new();
        let stored = match stored_body(frames, frame) {
            Some(stored) => stored,
            None => {
                frames.append_window(frame, 0, &mut window)?;
                &window
            }
        };
        unlock::find_sealer(&self.options, frames.overhead(), frame, stored)
    }
}

#[inline]
fn stored_body<'a>(frames: &'a Frames<'_>, frame: &Frame) -> Option<&'a [u8]> {
    frames
        .stored(frame)
        .map(|stored| &stored[frame.header.header_len()..stored.len() - Trailer::LEN])
}
