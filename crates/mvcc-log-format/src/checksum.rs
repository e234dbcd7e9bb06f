/// Continues the CRC32C `seed` over `bytes`.
#[inline]
pub fn checksum(seed: u32, bytes: &[u8]) -> u32 {
    #[cfg(target_arch = "x86_64")]
    if (8..short::LIMIT).contains(&bytes.len()) && is_x86_feature_detected!("sse4.2") {
        #[allow(unsafe_code, reason = "see `short`")]
        // SAFETY: the function is safe code that needs SSE 4.2, which the processor was just found to have.
        return unsafe { short::checksum(seed, bytes) };
    }
    crc32c::crc32c_append(seed, bytes)
}

/// The crc32c crate goes byte by byte up to an aligned address and again at the end, which mispredicts twice for each
/// small frame. This has no such branches; `docs/performance.md` has the gain. Tests hold the two equal.
#[cfg(target_arch = "x86_64")]
mod short {
    use std::arch::x86_64::_mm_crc32_u64;

    /// From this length on, the crc32c crate is faster, since it interleaves three streams.
    pub(super) const LIMIT: usize = 768;

    #[target_feature(enable = "sse4.2")]
    pub(super) fn checksum(seed: u32, bytes: &[u8]) -> u32 {
        let (odd, words) = bytes.as_rchunks::<8>();
        let (state, bits) = (u64::from(!seed), 8 * odd.len() as u32);
        // Leading zeros leave a zero state as it is, so the odd bytes go in as the end of one word.
        let first = bytes.first_chunk().map_or(0, |first| u64::from_le_bytes(*first));
        let mut state = _mm_crc32_u64(0, (first ^ state) << (63 - bits) << 1) ^ (state >> bits);
        for word in words {
            state = _mm_crc32_u64(state, u64::from_le_bytes(*word));
        }
        !(state as u32)
    }
}
