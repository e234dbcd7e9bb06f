use mvcc_log_crypto::{FrameBinding, Sealer};
use mvcc_log_format::portable::Stamp;
use mvcc_log_format::{FrameHeader, Position, Salt, Trailer, checksum};

use crate::metadata::MetadataEncoder;
use crate::{Commit, SchemaContext, WriteError};

/// A finished frame, lent by its [`FrameEncoder`].
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct EncodedFrame<'a> {
    /// The bytes to store.
    pub bytes: &'a [u8],
    /// The position after them, where the next frame goes.
    pub end: Position,
}

/// Turns commits into frames, without a file.
#[derive(Debug)]
pub struct FrameEncoder {
    sealer: Option<Sealer>,
    metadata: MetadataEncoder,
    frame: Vec<u8>,
}

impl FrameEncoder {
    /// An encoder that seals each body if it has a sealer.
    pub fn new(sealer: Option<Sealer>) -> Self {
        Self { sealer, metadata: MetadataEncoder::default(), frame: Vec::new() }
    }

    /// The frame for `commit`, valid only if it is stored at `at`. A portable frame needs a version 3 log.
    #[inline]
    pub fn encode(
        &mut self,
        commit: &Commit,
        schema: &(impl SchemaContext + ?Sized),
        at: Position,
    ) -> Result<EncodedFrame<'_>, WriteError> {
        if commit.refused_an_op {
            return Err(WriteError::IncompleteCommit);
        }
        let overhead = self.sealer.as_ref().map_or(0, |sealer| sealer.cipher().overhead());
        let mut header =
            FrameHeader::plain(commit.commit_ts, commit.op_count, commit.payload.len() as u64);
        self.frame.clear();
        if commit.portable {
            let fields = self.metadata.encode(commit, schema)?;
            // The stamp holds the frame's end, which moves with the stamp's own width. The least fixed point
            // is the engine's, so start from below.
            let mut stamp = Stamp { end_offset: at.offset, commit_ts: commit.commit_ts };
            loop {
                header = header.with_extension(stamp.block_len(fields.len()) as u64, 1);
                let end_offset = at.offset.saturating_add(header.frame_len(overhead));
                if std::mem::replace(&mut stamp.end_offset, end_offset) == end_offset {
                    break;
                }
            }
            header.encode(&mut self.frame);
            stamp.encode_block(fields, &mut self.frame)?;
        } else {
            header.encode(&mut self.frame);
        }
        self.frame.extend_from_slice(&commit.payload);
        if let Some(sealer) = &self.sealer {
            sealer.seal_body(&mut self.frame, header.header_len(), &binding(at.salt, &header))?;
        }
        let checksum = checksum(at.checksum, &self.frame);
        self.frame.extend_from_slice(&Trailer { checksum }.encode());
        let offset = at.offset.saturating_add(self.frame.len() as u64);
        Ok(EncodedFrame { bytes: &self.frame, end: Position { offset, checksum, ..at } })
    }
}

pub(crate) fn binding(salt: Salt, header: &FrameHeader) -> FrameBinding {
    FrameBinding {
        salt: salt.0,
        op_count: header.op_count,
        commit_ts: header.commit_ts.0,
        body_len: header.body_len(),
    }
}
