//! Reading an object in few requests.

use std::io::{self, Read};
use std::ops::Range;
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use mvcc_log_reader::ReadAt;
use object_store::path::Path as Key;
use object_store::{GetOptions, GetResult};

use super::failure::Failure;
use super::transport::AnsweredAt;
use super::{Client, PART_LEN};
use crate::lock;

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
        let Fetched { bytes, size, .. } = match size {
            Some(size) => Fetched { size, ..Fetched::default() },
            None => fetch(&client, &key, 0..SMALL_LEN)?,
        };
        let kept = Kept { last: Piece { start: 0, bytes }, ..Kept::default() };
        Ok(Self { client, key, size, kept: Mutex::new(kept) })
    }

    fn is_small(&self) -> bool {
        self.size <= SMALL_LEN.min(self.client.read_ahead())
    }

    fn piece(&self, range: Range<u64>) -> io::Result<Piece> {
        let Fetched { bytes, size, .. } = fetch(&self.client, &self.key, range.clone())?;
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
        let mut kept = lock(&self.kept);
        let ahead = self.client.read_ahead();
        let tail_start =
            if self.is_small() { 0 } else { self.size.saturating_sub(TAIL_LEN.min(ahead)) };
        loop {
            if let Some(mut rest) = kept.tail.from(offset).or(kept.last.from(offset)) {
                return rest.read(buffer);
            }
            if offset >= tail_start {
                kept.tail = self.piece(tail_start..self.size)?;
                self.client.note_streamed(self.size - tail_start);
            } else {
                let end = if kept.tail.bytes.is_empty() { self.size } else { kept.tail.start };
                // The old piece goes first, so that two are never in memory.
                kept.last = Piece::default();
                let len = (ahead.max(buffer.len() as u64).min(PART_LEN)).min(end - offset);
                kept.last = self.piece(offset..offset + len)?;
                self.client.note_streamed(len);
            }
        }
    }

    fn read_only_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let end = offset.saturating_add(buffer.len() as u64).min(self.size);
        if self.is_small() || offset >= end {
            return self.read_fully_at(buffer, offset);
        }
        let Piece { bytes, .. } = self.piece(offset..end)?;
        buffer[..bytes.len()].copy_from_slice(&bytes);
        Ok(bytes.len())
    }

    fn size(&self) -> io::Result<u64> {
        Ok(self.size)
    }
}

/// Some bytes of an object.
#[derive(Default)]
pub(super) struct Fetched {
    pub(super) bytes: Bytes,
    /// The size of the whole object, or 0 if it ends before the range.
    size: u64,
    pub(super) age: Duration,
}

pub(super) fn fetch(client: &Client, key: &Key, range: Range<u64>) -> io::Result<Fetched> {
    client.ask(key, |api, key| {
        let options = GetOptions { range: Some(range.clone().into()), ..GetOptions::default() };
        async move {
            match api.get_opts(&key, options).await {
                Ok(answer) => {
                    let (size, age) = (answer.meta.size, age_of(&answer).unwrap_or_default());
                    Ok(Fetched { bytes: answer.bytes().await?, size, age })
                }
                Err(error) if Failure::within(&error).is_some_and(Failure::is_past_the_end) => {
                    Ok(Fetched::default())
                }
                Err(error) => Err(error),
            }
        }
    })
}

/// Both times are the server's, and in whole seconds. object_store gives 1970 for a time that is missing.
fn age_of(answer: &GetResult) -> Option<Duration> {
    let written_at = SystemTime::from(answer.meta.last_modified);
    let AnsweredAt(now) =
        answer.extensions.get().filter(|_| written_at > SystemTime::UNIX_EPOCH)?;
    now.duration_since(written_at).ok()?.checked_sub(Duration::from_secs(1))
}
