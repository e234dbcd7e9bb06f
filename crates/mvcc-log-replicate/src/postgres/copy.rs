//! Text for COPY, and sending it.

use std::ops::Range;
use std::pin::pin;

use bytes::Bytes;
use futures_util::SinkExt;
use mvcc_log_cdc::Value;
use tokio_postgres::Client;

use super::types::{Type, value};
use crate::error::Fault;

/// A multiple of three, so that pieces of base64 join up.
const CHUNK_BYTES: usize = 63 << 10;

#[derive(Default)]
pub(super) struct CopyText {
    pub(super) bytes: Vec<u8>,
    /// Long blobs stand in `bytes` as they are, and are spelled out on their way. As text they are up to twice as long.
    long_blobs: Vec<(Range<usize>, Type)>,
}

impl CopyText {
    /// Appends the value, or nothing and `false` if it does not fit this type.
    #[inline]
    pub(super) fn write(&mut self, value: Value<'_>, kind: Type) -> bool {
        let Self { bytes, long_blobs } = self;
        match value {
            Value::Blob(blob)
                if blob.len() > CHUNK_BYTES && matches!(kind, Type::Bytea | Type::Jsonb) =>
            {
                value::write_around_digits(kind, bytes, |bytes| {
                    long_blobs.push((bytes.len()..bytes.len() + blob.len(), kind));
                    bytes.extend_from_slice(blob);
                });
                true
            }
            _ => value::write(value, kind, bytes),
        }
    }

    pub(super) async fn send_all(&self, client: &Client, into: &str) -> Result<(), Fault> {
        self.send(client, into, std::iter::once(0..self.bytes.len()).collect()).await
    }

    pub(super) async fn send(
        &self,
        client: &Client,
        into: &str,
        lines: Vec<Range<usize>>,
    ) -> Result<(), Fault> {
        if lines.iter().all(Range::is_empty) {
            return Ok(());
        }
        let mut sink = pin!(client.copy_in(&format!("COPY {into} FROM STDIN")).await?);
        let mut chunk = Vec::new();
        for line in lines {
            let mut at = line.start;
            while at < line.end {
                at = self.spell_piece(at..line.end, &mut chunk);
                if chunk.len() >= CHUNK_BYTES {
                    sink.send(Bytes::from(std::mem::take(&mut chunk))).await?;
                }
            }
        }
        sink.send(Bytes::from(chunk)).await?;
        sink.finish().await?;
        Ok(())
    }

    /// Appends the start of `rest`, and returns where that ends.
    #[inline]
    fn spell_piece(&self, rest: Range<usize>, out: &mut Vec<u8>) -> usize {
        let end = rest.end.min(rest.start + CHUNK_BYTES);
        let next = self.long_blobs.partition_point(|(blob, _)| blob.end <= rest.start);
        match self.long_blobs.get(next) {
            Some((blob, kind)) if blob.start <= rest.start => {
                let end = end.min(blob.end);
                value::write_digits(&self.bytes[rest.start..end], *kind, out);
                end
            }
            ahead => {
                let end = ahead.map_or(end, |(blob, _)| end.min(blob.start));
                out.extend_from_slice(&self.bytes[rest.start..end]);
                end
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_blobs_come_out_as_short_ones_would() {
        let (mut text, mut expected) = (CopyText::default(), Vec::new());
        for len in [0, 5, CHUNK_BYTES, CHUNK_BYTES + 1, 2 * CHUNK_BYTES, 3 * CHUNK_BYTES - 1] {
            let blob = Vec::from_iter((0..len).map(|index| (index % 251) as u8));
            for kind in [Type::Bytea, Type::Jsonb, Type::Bigint] {
                let value = Value::Blob(&blob);
                assert_eq!(text.write(value, kind), value::write(value, kind, &mut expected));
            }
        }
        let (mut spelled, mut at) = (Vec::new(), 0);
        while at < text.bytes.len() {
            at = text.spell_piece(at..text.bytes.len(), &mut spelled);
        }
        assert!(spelled == expected && text.long_blobs.len() == 6);
    }
}
