//! Keeps a backup's resident memory close to what it uses.

/// Has glibc give long buffers back to the system when they are freed.
///
/// By itself it raises its threshold for that to the longest buffer so far, and each thread then keeps its own. Under a
/// busy writer in WAL mode, that is a quarter of a backup's peak.
pub(crate) fn release_long_buffers() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    #[allow(unsafe_code, reason = "no crate wraps this call")]
    // SAFETY: it takes two integers, and locks the allocator itself.
    unsafe {
        // Chunks of 1 MiB come and go all the time, and stay below this.
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1_500_000);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 3_000_000);
    }
}
