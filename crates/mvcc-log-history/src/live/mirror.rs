use std::io::{self, Read};
use std::sync::{Arc, Mutex, PoisonError};

use mvcc_log_format::{LogHeader, Position, Trailer};
use mvcc_log_reader::ReadAt;

use crate::spool::Stretch;

/// A copy of consecutive verified frames.
#[derive(Clone)]
pub(crate) struct Segment {
    pub(super) header: LogHeader,
    pub(super) start: Position,
    pub(super) frames: Arc<Stretch>,
}

/// The live log as a reader needs to see it: the header, the latest segment at its own offset, and the trailer
/// before that.
#[derive(Default)]
pub(super) struct Mirror(Mutex<Option<Segment>>);

impl Mirror {
    pub(super) fn show(&self, segment: Segment) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = Some(segment);
    }
}

impl ReadAt for Mirror {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let Some(segment) = &*self.0.lock().unwrap_or_else(PoisonError::into_inner) else {
            return Ok(0);
        };
        if offset < LogHeader::LEN as u64 {
            return (&segment.header.encode()[offset as usize..]).read(buffer);
        }
        match segment.start.offset.checked_sub(offset).map(|back| back as usize) {
            None | Some(0) => segment.frames.read_at(buffer, offset - segment.start.offset),
            Some(back @ ..=Trailer::LEN) => (&Trailer { checksum: segment.start.checksum }
                .encode()[Trailer::LEN - back..])
                .read(buffer),
            Some(_) => Err(io::Error::other("these frames were passed on already")),
        }
    }

    fn size(&self) -> io::Result<u64> {
        let segment = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        Ok(segment.as_ref().map_or(0, |segment| segment.start.offset + segment.frames.len))
    }
}
