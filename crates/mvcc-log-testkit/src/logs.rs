//! Taking logs apart and damaging them, so that the checks behind the checksum are reached too.

use std::ops::Range;

use mvcc_log_format::{FrameHeader, LogHeader, Position, Trailer, checksum};

/// Where the frames are, going by their lengths alone. `overhead` is the cipher's, or 0.
pub fn frames(log: &[u8], overhead: usize) -> Vec<Range<usize>> {
    let (mut frames, mut start) = (Vec::new(), LogHeader::LEN);
    while let Some(Ok(Some(header))) = log.get(start..).map(FrameHeader::parse)
        && let Some(end) = (start as u64)
            .checked_add(header.frame_len(overhead))
            .filter(|&end| end <= log.len() as u64)
    {
        frames.push(start..end as usize);
        start = end as usize;
    }
    frames
}

/// Gives these frames right trailers again, whatever they hold now.
pub fn repair(log: &mut [u8], frames: &[Range<usize>]) {
    let Ok(Some(header)) = LogHeader::parse(log) else { return };
    let mut sum = Position::start(header.salt).checksum;
    for frame in frames {
        let (covered, trailer) = log[frame.clone()].split_at_mut(frame.len() - Trailer::LEN);
        sum = checksum(sum, covered);
        trailer.copy_from_slice(&Trailer { checksum: sum }.encode());
    }
}

/// An unencrypted log with the first `old` in or after frame number `frame` replaced by `new`, and repaired.
pub fn patched(log: &[u8], frame: usize, old: &[u8], new: &[u8]) -> Vec<u8> {
    let (mut log, frames) = (log.to_vec(), frames(log, 0));
    let start = frames[frame].start;
    let at = start
        + log[start..]
            .windows(old.len())
            .position(|window| window == old)
            .expect("the bytes to replace");
    log[at..at + old.len()].copy_from_slice(new);
    repair(&mut log, &frames);
    log
}

/// Whether `needle` occurs in `bytes`.
pub fn contains(bytes: &[u8], needle: impl AsRef<[u8]>) -> bool {
    bytes.windows(needle.as_ref().len()).any(|window| window == needle.as_ref())
}
