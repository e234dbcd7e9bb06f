use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Stdio;

use mvcc_log_testkit::wait::{PATIENCE, comes_true, eventually};
use rustix::process::{Pid, Signal, kill_process};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use tempfile::TempDir;

use super::*;

const CONTENTS: &str = "frames";

fn log() -> (TempDir, PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    let log = folder.path().canonicalize().unwrap().join("app.db-log");
    fs::write(&log, CONTENTS).unwrap();
    (folder, log)
}

/// A shell script, to which the file is `$0`.
fn script(text: &str, file: &Path) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", text]).arg(file).env("LC_ALL", "C").stdin(Stdio::null());
    command
}

fn start(command: Command) -> Application {
    let (application, why_unheld) = Application::start(command, false).unwrap();
    assert!(why_unheld.is_none(), "{why_unheld:?}");
    application
}

#[track_caller]
fn held(application: &mut Application) -> Held {
    match application.next(PATIENCE).unwrap() {
        Happening::Held(held) => held,
        other => panic!("expected a hold, got {other:?}"),
    }
}

#[track_caller]
fn exited(application: &mut Application) -> ExitStatus {
    match application.next(PATIENCE).unwrap() {
        Happening::Exited(status) => status,
        other => panic!("expected the exit, got {other:?}"),
    }
}

fn signal(application: &Application, signal: Signal) {
    kill_process(Pid::from_raw(application.id() as i32).unwrap(), signal).unwrap();
}

#[test]
fn a_grandchilds_cut_waits_for_its_release() {
    let (_folder, log) = log();
    let mut application = start(script("truncate -s 0 $0 && exit 7", &log));
    let cut = held(&mut application);
    assert_eq!((cut.moment, cut.file.as_ref()), (Moment::Cut, Some(&log)));
    assert!(matches!(application.next(Duration::ZERO).unwrap(), Happening::Nothing));
    assert_eq!(fs::read_to_string(&log).unwrap(), CONTENTS);
    cut.release();
    assert_eq!(exited(&mut application).code(), Some(7));
    assert_eq!(exited(&mut application).code(), Some(7));
    assert_eq!(fs::read_to_string(&log).unwrap(), "");
}

#[test]
fn a_failed_cut_keeps_the_file() {
    let (_folder, log) = log();
    let mut application = start(script("truncate -s 0 $0 2>$0.said", &log));
    held(&mut application).fail();
    assert_eq!(exited(&mut application).code(), Some(1));
    assert_eq!(fs::read_to_string(&log).unwrap(), CONTENTS);
    let said = fs::read_to_string(log.with_extension("db-log.said")).unwrap();
    assert!(said.contains("Input/output error"), "{said}");
}

#[test]
fn cuts_go_on_once_nobody_asks_for_them() {
    let (_folder, log) = log();
    drop(start(script("truncate -s 0 $0", &log)));
    eventually("the cut", || log.metadata().unwrap().len() == 0);
}

#[test]
fn a_cut_goes_on_waiting_when_our_end_of_the_pause_is_closed() {
    let (_folder, log) = log();
    let (listener, mut child) = thread::scope(|scope| {
        let start = || {
            let listener = Arc::new(Listener::install(false).unwrap());
            let child = listener.spawn_sharing(&mut script("exec truncate -s 0 $0", &log));
            (listener, child.unwrap())
        };
        scope.spawn(start).join().unwrap()
    });
    let mut ready = [rustix::event::PollFd::new(&listener.0, rustix::event::PollFlags::IN)];
    rustix::event::poll(&mut ready, None).unwrap();
    drop(listener);
    // That close would have woken it, if it had failed the call.
    let is_waiting = comes_true(|| {
        let call = fs::read_to_string(format!("/proc/{}/syscall", child.id()));
        call.is_ok_and(|call| call.starts_with(&format!("{} ", libc::SYS_ftruncate)))
    });
    child.kill().unwrap();
    child.wait().unwrap();
    assert!(is_waiting, "the cut was failed");
}

#[test]
fn only_a_header_write_and_a_cut_to_nothing_are_held() {
    let (_folder, log) = log();
    let file = File::options().write(true).open(&log).unwrap();
    let (sender, listeners) = channel();
    let caller = thread::spawn(move || {
        sender.send(Listener::install(false).unwrap()).unwrap();
        for (len, offset) in [(31, 0), (33, 0), (32, 1), (32, 1 << 32)] {
            file.write_all_at(&vec![1; len], offset).unwrap();
        }
        file.set_len(1 << 32).unwrap();
        file.set_len(1).unwrap();
        file.write_all_at(&[2; 32], 0).unwrap();
        file.set_len(0).unwrap();
    });
    let listener = Arc::new(listeners.recv().unwrap());
    for (moment, before) in [(Moment::WalStart, vec![1]), (Moment::Cut, vec![2; 32])] {
        let held = listener.take().unwrap().unwrap();
        assert_eq!((held.moment, held.file.as_ref()), (moment, Some(&log)));
        assert_eq!(log.metadata().unwrap().len(), before.len() as u64);
        assert_eq!(fs::read(&log).unwrap(), before);
        held.release();
    }
    caller.join().unwrap();
}

#[test]
fn a_signal_waits_for_a_held_call() {
    let (_folder, log) = log();
    let mut application = start(script("exec truncate -s 0 $0", &log));
    let cut = held(&mut application);
    // Were the call interrupted, it would be withdrawn, and come again as a second hold.
    signal(&application, Signal::STOP);
    eventually("the signal to be put off", || {
        let status = fs::read_to_string(format!("/proc/{}/status", application.id())).unwrap();
        assert!(!status.contains("State:\tT"), "the held call was interrupted");
        status.contains("State:\tD")
    });
    signal(&application, Signal::CONT);
    cut.release();
    assert!(exited(&mut application).success());
    assert_eq!(fs::read_to_string(&log).unwrap(), "");
}

#[test]
fn a_process_can_be_killed_while_it_is_held() {
    let (_folder, log) = log();
    let mut application = start(script("exec truncate -s 0 $0", &log));
    let cut = held(&mut application);
    signal(&application, Signal::KILL);
    assert_eq!(exited(&mut application).signal(), Some(libc::SIGKILL));
    cut.release();
    assert_eq!(fs::read_to_string(&log).unwrap(), CONTENTS);
}

#[test]
fn terminate_sends_sigterm() {
    let mut application = start(script("exec sleep 600", Path::new("sh")));
    application.terminate();
    assert_eq!(exited(&mut application).signal(), Some(libc::SIGTERM));
}

#[test]
fn an_ordinary_user_gets_holds_and_our_own_threads_stay_as_they_were() {
    let (_folder, log) = log();
    let mut own = capabilities(None).unwrap();
    own.effective.remove(CapabilitySet::SYS_ADMIN);
    set_capabilities(None, own).unwrap();
    let before = rustix::thread::no_new_privs().unwrap();
    let mut application = start(script("truncate -s 0 $0", &log));
    let cut = held(&mut application);
    assert_eq!(rustix::thread::no_new_privs().unwrap(), before);
    File::options().write(true).open(&log).unwrap().set_len(0).unwrap();
    cut.release();
    assert!(exited(&mut application).success());
}

#[test]
fn under_another_listener_the_command_runs_unheld() {
    let _above = Listener::install(false).unwrap();
    let (mut application, why_unheld) =
        Application::start(script("exit 3", Path::new("sh")), false).unwrap();
    assert!(why_unheld.unwrap().to_string().contains("pauses system calls already"));
    assert_eq!(exited(&mut application).code(), Some(3));
}

#[test]
fn a_missing_program_is_an_error() {
    let error = Application::start(Command::new("/no/such/program"), false).unwrap_err();
    assert_eq!(error.kind(), io::ErrorKind::NotFound);
}
