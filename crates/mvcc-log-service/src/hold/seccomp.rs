//! Linux's seccomp user notification; see `seccomp_unotify(2)`.
//!
//! rustix does not wrap these calls. seccompiler has no action that notifies, and kills other architectures.
#![allow(unsafe_code)]

use std::ffi::{CStr, OsStr};
use std::fs::File;
use std::io;
use std::mem::offset_of;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::Arc;

use libc::{seccomp_data, seccomp_notif, seccomp_notif_resp, sock_filter};
use mvcc_log_history::FileStamp;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{FdFlags, fcntl_setfd, retry_on_intr};

use super::{Call, Held, Moment, is_wal};

/// `AUDIT_ARCH_X86_64` or `AUDIT_ARCH_AARCH64`.
const ARCHITECTURE: u32 = if cfg!(target_arch = "x86_64") { 0xC000_003E } else { 0xC000_00B7 };
const WAL_HEADER_LEN: u64 = 32;

/// Where the paused calls of one filter arrive.
#[derive(Debug)]
pub(super) struct Listener(pub(super) OwnedFd);

impl Listener {
    /// Filters the calling thread and all that it starts, for good, and maybe even if this fails.
    pub(super) fn install(holds_syncs: bool) -> io::Result<Self> {
        let program = program(holds_syncs);
        // Without SPEC_ALLOW, some kernels slow a filtered process down with defences that are meant for sandboxes.
        let plain = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
        // From Linux 5.19, a call that we have taken can be spared all signals but fatal ones.
        let killable = plain | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
        let attempt = || match Self::load(&program, killable) {
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => Self::load(&program, plain),
            outcome => outcome,
        };
        let listener = match attempt() {
            // Without CAP_SYS_ADMIN, the price of a filter is that set-user-id programs gain nothing under it.
            Err(error) if error.raw_os_error() == Some(libc::EACCES) => {
                rustix::thread::set_no_new_privs(true)?;
                attempt()
            }
            outcome => outcome,
        };
        let listener = listener.map_err(explain)?;
        // Linux 5.0 to 5.4 can pause a call but not let it go on. Later ones say that there is no such call.
        match listener.send(0, true) {
            Err(error) if error.raw_os_error() != Some(libc::ENOENT) => Err(explain(error)),
            _ => Ok(listener),
        }
    }

    fn load(program: &[sock_filter], flags: libc::c_ulong) -> io::Result<Self> {
        let program =
            libc::sock_fprog { len: program.len() as u16, filter: program.as_ptr().cast_mut() };
        // SAFETY: the kernel only reads the program, which outlives the call.
        let descriptor = unsafe {
            libc::syscall(
                libc::SYS_seccomp,
                libc::SECCOMP_SET_MODE_FILTER,
                flags,
                &raw const program,
            )
        };
        if descriptor < 0 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: with NEW_LISTENER, the result is a new descriptor that nothing else owns. It closes on exec.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(descriptor as RawFd) }))
    }

    /// Starts a command that inherits this descriptor. When the last one is closed the kernel fails every paused call,
    /// so without that our death could fail a cut: see [`Held::fail`].
    pub(super) fn spawn_sharing(&self, command: &mut Command) -> io::Result<Child> {
        fcntl_setfd(&self.0, FdFlags::empty())?;
        let child = command.spawn();
        fcntl_setfd(&self.0, FdFlags::CLOEXEC).map_or_else(|error| Err(error.into()), |()| child)
    }

    /// Waits for the next paused call; `None` once no process is under the filter.
    pub(super) fn take(self: &Arc<Self>) -> io::Result<Option<Held>> {
        loop {
            let mut ready = [PollFd::new(&self.0, PollFlags::IN)];
            retry_on_intr(|| poll(&mut ready, None))?;
            if ready[0].revents().contains(PollFlags::HUP) {
                return Ok(None);
            }
            // The kernel reports an error here when a signal of our own interrupts it.
            if !ready[0].revents().contains(PollFlags::IN) {
                continue;
            }
            let data = seccomp_data { nr: 0, arch: 0, instruction_pointer: 0, args: [0; 6] };
            let mut call = seccomp_notif { id: 0, pid: 0, flags: 0, data };
            // SAFETY: this request fills a zeroed `seccomp_notif`.
            match unsafe { self.control(libc::SECCOMP_IOCTL_NOTIF_RECV, &mut call) } {
                // A signal took the call back. It comes again if its process lives.
                Err(error) if error.raw_os_error() == Some(libc::ENOENT) => continue,
                outcome => outcome?,
            }
            let call_of = Arc::new(Call { id: call.id, listener: self.clone(), vetoes: 0.into() });
            let process = Path::new("/proc").join(call.pid.to_string());
            let [first, second, ..] = call.data.args;
            let descriptor = |number| Some(descriptor_link(&process, number));
            let (moment, link, salts) = match i64::from(call.data.nr) {
                libc::SYS_ftruncate => (Moment::Cut, descriptor(first), None),
                libc::SYS_pwrite64 => {
                    (Moment::WalStart, descriptor(first), salts_at(&process, second))
                }
                libc::SYS_fsync | libc::SYS_fdatasync => (Moment::Sync, descriptor(first), None),
                removal => {
                    let (folder, name) = match removal {
                        libc::SYS_unlinkat => (first, second),
                        _ => (libc::AT_FDCWD as u64, first),
                    };
                    match name_at(&process, name) {
                        Some(name) if !is_wal(&name) => continue,
                        name => {
                            (Moment::Cut, name.map(|it| name_link(&process, folder, &it)), None)
                        }
                    }
                }
            };
            let file = link.as_deref().and_then(path_behind);
            let stamp = link.as_deref().and_then(|it| FileStamp::of(it).transpose());
            if link.is_some() && stamp.is_none() {
                // There is no such file, so the call will fail by itself.
                continue;
            }
            let (since, stamp) = (std::time::Instant::now(), stamp.and_then(Result::ok));
            let held = Held { since, moment, is_guarded: false, file, stamp, salts, call: call_of };
            // If the caller has died, the link was missing or another process's.
            // SAFETY: this request reads a `u64`.
            match unsafe { self.control(libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &mut call.id) } {
                Err(error) if error.raw_os_error() == Some(libc::ENOENT) => {}
                _ => return Ok(Some(held)),
            }
        }
    }

    /// Lets a call go on, or fails it with `EIO`.
    pub(super) fn answer(&self, id: u64, is_released: bool) {
        // The one error left is that the call is gone: its process was killed, or will make it again.
        let _ = self.send(id, is_released);
    }

    fn send(&self, id: u64, is_released: bool) -> io::Result<()> {
        let (error, flags) = match is_released {
            true => (0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32),
            false => (-libc::EIO, 0),
        };
        let mut answer = seccomp_notif_resp { id, val: 0, error, flags };
        // SAFETY: this request reads a `seccomp_notif_resp`.
        unsafe { self.control(libc::SECCOMP_IOCTL_NOTIF_SEND, &mut answer) }
    }

    /// # Safety
    ///
    /// `T` is the type that `request` takes.
    unsafe fn control<T>(&self, request: libc::Ioctl, argument: &mut T) -> io::Result<()> {
        loop {
            // SAFETY: the descriptor is open, and the caller vouches for the argument's type.
            if unsafe { libc::ioctl(self.0.as_raw_fd(), request, &raw mut *argument) } >= 0 {
                return Ok(());
            }
            let error = io::Error::last_os_error();
            if error.kind() != io::ErrorKind::Interrupted {
                return Err(error);
            }
        }
    }
}

fn descriptor_link(process: &Path, number: u64) -> PathBuf {
    process.join(format!("fd/{}", number as u32))
}

/// The path under /proc for a name that the process gave relative to the descriptor `folder`.
fn name_link(process: &Path, folder: u64, name: &Path) -> PathBuf {
    match name.strip_prefix("/") {
        Ok(from_root) => process.join("root").join(from_root),
        Err(_) if folder as i32 == libc::AT_FDCWD => process.join("cwd").join(name),
        Err(_) => descriptor_link(process, folder).join(name),
    }
}

/// Where a descriptor leads, or a name in a folder of the process.
fn path_behind(link: &Path) -> Option<PathBuf> {
    let is_descriptor = link.file_name()?.as_bytes().iter().all(u8::is_ascii_digit);
    if is_descriptor {
        std::fs::read_link(link).ok()
    } else {
        Some(link.parent()?.canonicalize().ok()?.join(link.file_name()?))
    }
}

fn read_memory(process: &Path, address: u64, bytes: &mut [u8]) -> Option<usize> {
    File::open(process.join("mem")).ok()?.read_at(bytes, address).ok()
}

/// The salts of the WAL header that a paused call is about to write.
fn salts_at(process: &Path, header: u64) -> Option<u64> {
    let mut salts = [0; 8];
    (read_memory(process, header.checked_add(16)?, &mut salts)? == salts.len())
        .then(|| u64::from_be_bytes(salts))
}

fn name_at(process: &Path, address: u64) -> Option<PathBuf> {
    let mut bytes = [0; libc::PATH_MAX as usize];
    let len = read_memory(process, address, &mut bytes)?;
    Some(OsStr::from_bytes(CStr::from_bytes_until_nul(&bytes[..len]).ok()?.to_bytes()).into())
}

fn explain(error: io::Error) -> io::Error {
    let cause = match error.raw_os_error() {
        Some(libc::EBUSY) => "a program that started this one pauses system calls already",
        Some(libc::EINVAL | libc::ENOSYS) => {
            "that needs the seccomp user notification of Linux 5.5 or later"
        }
        _ => "the system refuses a seccomp filter",
    };
    io::Error::new(error.kind(), format!("{cause}: {error}"))
}

/// Pauses `ftruncate(_, 0)`, `pwrite64(_, _, 32, 0)` and `unlink`, and if asked `fsync` and `fdatasync`. It allows all else.
fn program(holds_syncs: bool) -> Vec<sock_filter> {
    let step = |code: u32, k, jf| sock_filter { code: code as u16, jt: 0, jf, k };
    let mut rules: Vec<(_, &[(usize, u64)])> = vec![
        (libc::SYS_ftruncate, &[(1, 0)]),
        (libc::SYS_pwrite64, &[(2, WAL_HEADER_LEN), (3, 0)]),
        (libc::SYS_unlinkat, &[]),
        #[cfg(target_arch = "x86_64")]
        (libc::SYS_unlink, &[]),
    ];
    if holds_syncs {
        rules.extend([(libc::SYS_fsync, &[][..]), (libc::SYS_fdatasync, &[])]);
    }
    let mut program = Vec::new();
    for (call, arguments) in rules {
        // The 32-bit words that must match. Arguments come last, so that the kernel can tell that no other call
        // depends on them, and skip the filter for those.
        let mut words = vec![
            (offset_of!(seccomp_data, arch), ARCHITECTURE),
            (offset_of!(seccomp_data, nr), call as u32),
        ];
        for &(index, value) in arguments {
            let offset = offset_of!(seccomp_data, args) + 8 * index;
            words.extend([(offset, value as u32), (offset + 4, (value >> 32) as u32)]);
        }
        for (index, &(offset, value)) in words.iter().enumerate() {
            let to_next_rule = 2 * (words.len() - index) - 1;
            program.extend([
                step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, offset as u32, 0),
                step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, value, to_next_rule as u8),
            ]);
        }
        program.push(step(libc::BPF_RET | libc::BPF_K, libc::SECCOMP_RET_USER_NOTIF, 0));
    }
    program.push(step(libc::BPF_RET | libc::BPF_K, libc::SECCOMP_RET_ALLOW, 0));
    program
}
