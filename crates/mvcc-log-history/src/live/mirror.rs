use std::io::{self, Read};
use std::sync::Mutex;

use mvcc_log_format::{LogHeader, Trailer};
use mvcc_log_reader::ReadAt;

use super::FrameRun;
use crate::lock;

/// The live log as a reader needs to see it: the header, the latest run at its own offset, and the trailer
/// before that.
#[derive(Default)]
pub(super) struct Mirror(pub(super) Mutex<Option<FrameRun>>);

impl ReadAt for Mirror {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let Some(run) = &*lock(&self.0) else {
            return Ok(0);
        };
        if offset < LogHeader::LEN as u64 {
            return (&run.header.encode()[offset as usize..]).read(buffer);
        }
        match run.start.offset.checked_sub(offset).map(|back| back as usize) {
            None | Some(0) => run.bytes.read_at(buffer, offset - run.start.offset),
            Some(back @ ..=Trailer::LEN) => {
                let trailer = Trailer { checksum: run.start.checksum }.encode();
                (&trailer[Trailer::LEN - back..]).read(buffer)
            }
            Some(_) => Err(io::Error::other("these frames were passed on already")),
        }
    }

    fn size(&self) -> io::Result<u64> {
        Ok(lock(&self.0).as_ref().map_or(0, |run| run.end.offset))
    }
}
