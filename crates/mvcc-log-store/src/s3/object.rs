//! Reading an object in few requests.

use std::io;
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use bytes::Bytes;
use mvcc_log_reader::ReadAt;
use object_store::path::Path as Key;
use object_store::{GetOptions, ObjectStore};

use super::failure::Failure;
use super::{Client, PART_LEN};

/// An object's end holds its index, which is read again and again between other reads.
const TAIL_LEN: u64 = 256 << 10;
/// An object up to this size is all tail.
const SMALL_LEN: u64 = 1 << 20;

pub(super) struct Object {
    client: Client,
    key: Key,
    size: u64,
    kept: Mutex<Kept>,
}

#[derive(Default)]
struct Kept {
    tail: Piece,
    last: Piece,
}

#[derive(Default)]
struct Piece {
    start: u64,
    bytes: Bytes,
}

impl Piece {
    fn from(&self, offset: u64) -> Option<&[u8]> {
        let skipped = usize::try_from(offset.checked_sub(self.start)?).ok()?;
        self.bytes.get(skipped..).filter(|rest| !rest.is_empty())
    }
}

impl Object {
    /// Without a size, it takes a request, which brings the object's start too.
    pub(super) fn open(client: Client, key: Key, size: Option<u64>) -> io::Result<Self> {
        let (bytes, size) = match size {
            Some(size) => (Bytes::new(), size),
            None => fetch(&client, &key, 0..SMALL_LEN)?,
        };
        let kept = Kept { last: Piece { start: 0, bytes }, ..Kept::default() };
        Ok(Self { client, key, size, kept: Mutex::new(kept) })
    }

    fn piece(&self, range: Range<u64>) -> io::Result<Piece> {
        let (bytes, size) = fetch(&self.client, &self.key, range.clone())?;
        if size != self.size || bytes.len() as u64 != range.end - range.start {
            let cause =
                format!("it is no longer the object of {} bytes that was opened", self.size);
            return Err(io::Error::new(io::ErrorKind::InvalidData, cause));
        }
        Ok(Piece { start: range.start, bytes })
    }
}

impl ReadAt for Object {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        if offset >= self.size || buffer.is_empty() {
            return Ok(0);
        }
        let mut kept = self.kept.lock().unwrap_or_else(PoisonError::into_inner);
        let tail_start = if self.size <= SMALL_LEN { 0 } else { self.size - TAIL_LEN };
        loop {
            if let Some(rest) = kept.tail.from(offset).or(kept.last.from(offset)) {
                let count = rest.len().min(buffer.len());
                buffer[..count].copy_from_slice(&rest[..count]);
                return Ok(count);
            }
            if offset >= tail_start {
                kept.tail = self.piece(tail_start..self.size)?;
            } else {
                let end = if kept.tail.bytes.is_empty() { self.size } else { tail_start };
                // The old piece goes first, so that two are never in memory.
                kept.last = Piece::default();
                kept.last = self.piece(offset..end.min(offset.saturating_add(PART_LEN)))?;
            }
        }
    }

    fn size(&self) -> io::Result<u64> {
        Ok(self.size)
    }
}

/// What an object has of this range, and its whole size, which is given as 0 if it ends before the range.
pub(super) fn fetch(client: &Client, key: &Key, range: Range<u64>) -> io::Result<(Bytes, u64)> {
    let options = GetOptions { range: Some(range.into()), ..GetOptions::default() };
    client.ask(key, |s3, key| async move {
        match s3.get_opts(&key, options).await {
            Ok(answer) => {
                let size = answer.meta.size;
                Ok((answer.bytes().await?, size))
            }
            Err(error) if Failure::within(&error).is_some_and(Failure::is_past_the_end) => {
                Ok((Bytes::new(), 0))
            }
            Err(error) => Err(error),
        }
    })
}
