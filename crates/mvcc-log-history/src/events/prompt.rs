//! Has a thread run as soon as it is woken.
//!
//! On a busy core, Linux lets a woken thread wait for the rest of another's time slice. That can be all of the few
//! milliseconds for which a checkpoint shows the log's end. A thread with a short slice goes first, and gets no larger
//! share of the core for it.

/// Asks for short time slices for this thread, the first time. Linux honours that from 6.12 on, for any user.
pub fn wake_promptly() {
    #[cfg(target_os = "linux")]
    {
        thread_local!(static ASKED: Option<()> = linux::shorten_slice());
        ASKED.with(|_| ());
    }
}

#[cfg(target_os = "linux")]
#[allow(unsafe_code, reason = "no crate wraps these calls")]
mod linux {
    use nix::libc;

    /// In nanoseconds, and the shortest that the kernel allows.
    const SLICE: u64 = 100_000;

    /// Leaves the niceness as it is, and any policy that the user has chosen.
    pub(super) fn shorten_slice() -> Option<()> {
        let mut wanted = attributes().filter(|it| it.sched_policy == libc::SCHED_OTHER as u32)?;
        wanted.sched_runtime = SLICE;
        // SAFETY: the kernel only reads the structure, whose size it has filled in itself.
        (unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const wanted, 0) } == 0)
            .then_some(())
    }

    fn attributes() -> Option<libc::sched_attr> {
        let size = size_of::<libc::sched_attr>();
        // SAFETY: the structure has only integers, and the kernel writes at most `size` bytes of it.
        unsafe {
            let mut present: libc::sched_attr = std::mem::zeroed();
            (libc::syscall(libc::SYS_sched_getattr, 0, &raw mut present, size, 0) == 0)
                .then_some(present)
        }
    }

    #[test]
    fn only_the_slice_changes() {
        let before = attributes().unwrap();
        let is_shortened = shorten_slice().is_some();
        let after = attributes().unwrap();
        assert_eq!(
            (after.sched_policy, after.sched_nice),
            (before.sched_policy, before.sched_nice)
        );
        // An older kernel tells no slice.
        assert_eq!(after.sched_runtime == SLICE, is_shortened && before.sched_runtime != 0);
    }
}
