use std::io::{self, Read};
use std::sync::{Mutex, MutexGuard, PoisonError};

use mvcc_log_format::{LogHeader, Trailer};
use mvcc_log_reader::ReadAt;

use super::FrameRun;

/// The live log as a reader needs to see it: the header, the latest run at its own offset, and the trailer
/// before that.
#[derive(Default)]
pub(super) struct Mirror(Mutex<Option<FrameRun>>);

impl Mirror {
    pub(super) fn run(&self) -> MutexGuard<'_, Option<FrameRun>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn show(&self, run: FrameRun) {
        *self.run() = Some(run);
    }
}

impl ReadAt for Mirror {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let Some(run) = &*self.run() else {
            return Ok(0);
        };
        if offset < LogHeader::LEN as u64 {
            return (&run.header.encode()[offset as usize..]).read(buffer);
        }
        match run.start.offset.checked_sub(offset).map(|back| back as usize) {
            None | Some(0) => run.bytes.read_at(buffer, offset - run.start.offset),
            Some(back @ ..=Trailer::LEN) => (&Trailer { checksum: run.start.checksum }.encode()
                [Trailer::LEN - back..])
                .read(buffer),
            Some(_) => Err(io::Error::other("these frames were passed on already")),
        }
    }

    fn size(&self) -> io::Result<u64> {
        let run = self.run();
        Ok(run.as_ref().map_or(0, |run| run.end.offset))
    }
}
