use crate::{CommitTs, FormatError};

pub(crate) const PLAIN_MAGIC: [u8; 4] = *b"MVTX";
pub(crate) const EXTENDED_MAGIC: [u8; 4] = *b"MVEX";
pub(crate) const END_MAGIC: [u8; 4] = *b"MVTE";
const PLAIN_LEN: usize = 24;
const HAS_BLOCK: u32 = 1;

/// An encrypted body is cut into chunks of this many plaintext bytes.
pub const CHUNK_LEN: usize = 32 * 1024;

/// The start of a frame. Its lengths count plaintext.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct FrameHeader {
    /// Whether this is an extension frame (`MVEX`) or a plain one (`MVTX`).
    pub extended: bool,
    /// Bytes of ops.
    pub payload_len: u64,
    /// Number of ops.
    pub op_count: u32,
    /// The transaction's commit timestamp.
    pub commit_ts: CommitTs,
    /// Bytes of extension block, which stands before the ops.
    pub extension_len: u64,
    /// Number of records in the extension block.
    pub extension_records: u32,
}

impl FrameHeader {
    /// The length of an extension frame's header, the longer of the two kinds.
    pub const MAX_LEN: usize = 40;

    /// The header of a plain frame.
    pub const fn plain(commit_ts: CommitTs, op_count: u32, payload_len: u64) -> Self {
        Self {
            extended: false,
            payload_len,
            op_count,
            commit_ts,
            extension_len: 0,
            extension_records: 0,
        }
    }

    /// Makes this the header of a frame with an extension block.
    pub const fn with_extension(self, extension_len: u64, extension_records: u32) -> Self {
        Self { extended: true, extension_len, extension_records, ..self }
    }

    /// Parses the header that `bytes` start with; `None` if they end before it does.
    pub fn parse(bytes: &[u8]) -> Result<Option<Self>, FormatError> {
        let (length, cause) =
            match bytes.first_chunk::<PLAIN_LEN>().map(|common| le_bytes(common, 0)) {
                None => return Ok(None),
                Some(EXTENDED_MAGIC) => (Self::MAX_LEN, FormatError::FrameFlags),
                Some(_) => (PLAIN_LEN, FormatError::FrameMagic),
            };
        let Some(stored) = bytes.get(..length) else { return Ok(None) };
        let mut padded = [0; Self::MAX_LEN];
        padded[..length].copy_from_slice(stored);
        Self::from_bytes(&padded).map(Some).ok_or(cause)
    }

    /// The header that `bytes` start with, if it is valid. This is [`parse`](Self::parse) for the hot path.
    #[inline(always)]
    pub fn from_bytes(bytes: &[u8; Self::MAX_LEN]) -> Option<Self> {
        let plain = Self::plain(
            CommitTs(u64::from_le_bytes(le_bytes(bytes, 16))),
            u32::from_le_bytes(le_bytes(bytes, 12)),
            u64::from_le_bytes(le_bytes(bytes, 4)),
        );
        let length = u64::from_le_bytes(le_bytes(bytes, 24));
        let records = u32::from_le_bytes(le_bytes(bytes, 32));
        let flags = u32::from_le_bytes(le_bytes(bytes, 36));
        let is_consistent =
            if length == 0 { records == 0 && flags <= HAS_BLOCK } else { flags == HAS_BLOCK };
        let magic = le_bytes(bytes, 0);
        if magic == EXTENDED_MAGIC {
            is_consistent.then_some(plain.with_extension(length, records))
        } else {
            (magic == PLAIN_MAGIC).then_some(plain)
        }
    }

    /// Appends the stored form.
    #[inline]
    pub fn encode(&self, out: &mut Vec<u8>) {
        let mut bytes = [0; Self::MAX_LEN];
        bytes[..4].copy_from_slice(if self.extended { &EXTENDED_MAGIC } else { &PLAIN_MAGIC });
        bytes[4..12].copy_from_slice(&self.payload_len.to_le_bytes());
        bytes[12..16].copy_from_slice(&self.op_count.to_le_bytes());
        bytes[16..24].copy_from_slice(&self.commit_ts.0.to_le_bytes());
        if !self.extended {
            return out.extend_from_slice(&bytes[..PLAIN_LEN]);
        }
        bytes[24..32].copy_from_slice(&self.extension_len.to_le_bytes());
        bytes[32..36].copy_from_slice(&self.extension_records.to_le_bytes());
        bytes[36..].copy_from_slice(&u32::from(self.extension_len > 0).to_le_bytes());
        out.extend_from_slice(&bytes);
    }

    /// The stored length of this header.
    #[inline]
    pub const fn header_len(&self) -> usize {
        if self.extended { Self::MAX_LEN } else { PLAIN_LEN }
    }

    /// The plaintext length of extension block and ops together.
    #[inline]
    pub const fn body_len(&self) -> u64 {
        self.extension_len.saturating_add(self.payload_len)
    }

    /// The stored length of the whole frame, when encryption adds `chunk_overhead` bytes to each chunk (0 without).
    ///
    /// An absurd length saturates at `u64::MAX`, which no file reaches.
    #[inline]
    pub const fn frame_len(&self, chunk_overhead: usize) -> u64 {
        let sealing = match chunk_overhead {
            0 => 0,
            _ => self.body_len().div_ceil(CHUNK_LEN as u64).saturating_mul(chunk_overhead as u64),
        };
        let framing = (self.header_len() + Trailer::LEN) as u64;
        self.body_len().saturating_add(sealing).saturating_add(framing)
    }
}

/// The end of a frame.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Trailer {
    /// CRC32C of the header and the stored body, continued from the frame before.
    pub checksum: u32,
}

impl Trailer {
    /// The stored length.
    pub const LEN: usize = 8;

    /// Parses a trailer; `None` without the end magic.
    #[inline]
    pub fn parse(bytes: &[u8; Self::LEN]) -> Option<Self> {
        (bytes[4..] == END_MAGIC).then(|| Self { checksum: u32::from_le_bytes(le_bytes(bytes, 0)) })
    }

    /// The stored form.
    #[inline]
    pub fn encode(self) -> [u8; Self::LEN] {
        let mut bytes = [0; Self::LEN];
        bytes[..4].copy_from_slice(&self.checksum.to_le_bytes());
        bytes[4..].copy_from_slice(&END_MAGIC);
        bytes
    }
}

/// A field at a constant place in a fixed-size structure.
#[inline]
pub(crate) fn le_bytes<const FIELD: usize, const WHOLE: usize>(
    whole: &[u8; WHOLE],
    at: usize,
) -> [u8; FIELD] {
    let mut field = [0; FIELD];
    field.copy_from_slice(&whole[at..at + FIELD]);
    field
}
