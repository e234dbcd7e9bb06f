//! A command under the keeper, which `backup -- COMMAND` runs it under.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{Receiver, channel};

use mvcc_log_testkit::wait::PATIENCE;
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use crate::common::{Invocation, Outcome, eventually};

const PROGRAM: &str = env!("CARGO_BIN_EXE_mvcc-log");
/// Our arguments before the command, in a new folder. The database never appears.
const BACKUP: [&str; 4] = ["backup", "app.db", "archive", "--"];
/// Says its id and its parent's, then each signal that it gets. It ends on TERM.
const LISTENER: &str = r#"
    for name in INT HUP QUIT USR1 USR2; do trap "echo $name" $name; done
    trap 'echo TERM; exit 9' TERM
    echo $$ $PPID
    while :; do sleep 0.01; done
"#;

/// Our process, and the lines that its command prints.
struct Kept {
    us: Child,
    lines: Receiver<String>,
    _folder: TempDir,
}

impl Kept {
    fn script(script: &str) -> Self {
        Self::start(Command::new(PROGRAM).args(BACKUP).args(["sh", "-c", script]))
    }

    /// On a terminal of its own, as its session's leader.
    fn on_terminal(script: &str) -> Self {
        let line = &format!(r#"exec "$PROGRAM" {} sh -c "$SCRIPT""#, BACKUP.join(" "));
        let mut terminal = Command::new("script");
        terminal.args(["--quiet", "--return", "--command", line, "/dev/null"]);
        Self::start(terminal.envs([("SHELL", "/bin/sh"), ("PROGRAM", PROGRAM), ("SCRIPT", script)]))
    }

    fn start(command: &Command) -> Self {
        // The tests may have been started with signals ignored, and a shell cannot trap those.
        let mut plain = Command::new("env");
        plain.arg("--default-signal").arg(command.get_program()).args(command.get_args());
        plain.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
        plain.env("LISTENER", LISTENER).stdin(Stdio::piped()).stdout(Stdio::piped());
        let folder = tempfile::tempdir().unwrap();
        let mut us = plain.current_dir(&folder).spawn().unwrap();
        let (sender, lines) = channel();
        let output = BufReader::new(us.stdout.take().unwrap());
        std::thread::spawn(move || {
            output.lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
        });
        Self { us, lines, _folder: folder }
    }

    #[track_caller]
    fn line(&self) -> String {
        self.lines.recv_timeout(PATIENCE).unwrap().replace("^C", "").trim().to_owned()
    }

    #[track_caller]
    fn pids<const N: usize>(&self) -> [Pid; N] {
        let line = self.line();
        let pids = line.split(' ').map(|word| Pid::from_raw(word.parse().unwrap()).unwrap());
        pids.collect::<Vec<_>>().try_into().unwrap()
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.us), signal).unwrap();
    }

    fn type_in(&mut self, text: &str) {
        self.us.stdin.as_mut().unwrap().write_all(text.as_bytes()).unwrap();
    }

    fn status(&mut self) -> ExitStatus {
        eventually("our process to end", || self.us.try_wait().unwrap().is_some());
        self.us.wait().unwrap()
    }
}

impl Drop for Kept {
    fn drop(&mut self) {
        let _ = self.us.kill();
        let _ = self.us.wait();
    }
}

fn run(words: &[&str], input: &[u8]) -> Outcome {
    let (folder, mut backup) = (tempfile::tempdir().unwrap(), Invocation::new().args(&BACKUP));
    backup.0.current_dir(&folder);
    backup.args(words).with_input(input)
}

/// A process's state and its parent, while it exists.
fn look_at(pid: Pid) -> Option<(String, Option<Pid>)> {
    let stat = std::fs::read_to_string(format!("/proc/{}/stat", pid.as_raw_nonzero())).ok()?;
    let mut fields = stat.rsplit(')').next()?.split_whitespace();
    Some((fields.next()?.to_owned(), Pid::from_raw(fields.next()?.parse().ok()?)))
}

fn has_ended(pid: Pid) -> bool {
    look_at(pid).is_none_or(|(state, _)| state == "Z")
}

fn parent_of(pid: Pid) -> Pid {
    look_at(pid).unwrap().1.unwrap()
}

#[test]
fn streams_arguments_and_the_exit_code_pass_through() {
    let script = r#"cat; printf '%s|' "$@" >&2; exit 42"#;
    let outcome = run(&["sh", "-c", script, "sh", "a b", "--", "-v", ""], b"input").exits(42);
    assert_eq!(outcome.text(), "input");
    assert!(outcome.stderr.starts_with("a b|--|-v||"), "{}", outcome.stderr);
}

#[test]
fn a_death_by_signal_passes_through() {
    for signal in [Signal::TERM, Signal::KILL, Signal::SEGV, Signal::PIPE].map(Signal::as_raw) {
        let status = Kept::script(&format!("ulimit -c 0; kill -{signal} $$")).status();
        assert_eq!((status.signal(), status.core_dumped()), (Some(signal), false));
    }
}

#[test]
fn a_command_that_cannot_start_gives_a_shells_codes() {
    run(&["no-such-program"], b"").exits(127).says("cannot start no-such-program");
    run(&["/dev/null"], b"").exits(126).says("cannot start /dev/null");
}

#[test]
fn each_signal_reaches_the_command_once() {
    let mut kept = Kept::script(LISTENER);
    kept.pids::<2>();
    for (signal, name) in [
        (Signal::INT, "INT"),
        (Signal::INT, "INT"),
        (Signal::HUP, "HUP"),
        (Signal::QUIT, "QUIT"),
        (Signal::USR1, "USR1"),
        (Signal::USR2, "USR2"),
        (Signal::TERM, "TERM"),
    ] {
        kept.signal(signal);
        assert_eq!(kept.line(), name);
    }
    assert_eq!(kept.status().code(), Some(9));
}

#[test]
fn the_terminal_passes_through_and_its_ctrl_c_is_not_doubled() {
    let mut kept = Kept::on_terminal(&format!("read line </dev/tty; echo got $line; {LISTENER}"));
    kept.type_in("typed\n");
    assert_eq!([kept.line(), kept.line()], ["typed", "got typed"]);
    let [_, keeper] = kept.pids();
    let us = parent_of(keeper);
    // Two signals at once would merge into one, so the keeper is stopped until the command has had the terminal's.
    kill_process(keeper, Signal::STOP).unwrap();
    kept.type_in("\x03");
    assert_eq!(kept.line(), "INT");
    kill_process(keeper, Signal::CONT).unwrap();
    for (signal, name) in [(Signal::USR1, "USR1"), (Signal::TERM, "TERM")] {
        kill_process(us, signal).unwrap();
        assert_eq!(kept.line(), name);
    }
    assert_eq!(kept.status().code(), Some(9));
}

#[test]
fn ctrl_c_reaches_an_orphan_that_left_the_terminal() {
    let mut kept = Kept::on_terminal(r#"echo $$; setsid --fork sh -c "$LISTENER""#);
    let ([command], [orphan, _]) = (kept.pids(), kept.pids());
    eventually("the command to end", || has_ended(command));
    kept.type_in("\x03");
    assert_eq!(kept.line(), "INT");
    kill_process(orphan, Signal::TERM).unwrap();
    // The command has succeeded, and there was no database to back up.
    assert_eq!(kept.status().code(), Some(1));
}

#[test]
fn every_signal_that_can_be_caught_passes() {
    // STOP and KILL cannot be, and the others here tell a process of its own faults and children.
    let own = [
        libc::SIGKILL,
        libc::SIGSTOP,
        libc::SIGILL,
        libc::SIGFPE,
        libc::SIGSEGV,
        libc::SIGBUS,
        libc::SIGCHLD,
    ];
    let signals = Vec::from_iter(
        (1..32).chain([libc::SIGRTMIN(), libc::SIGRTMAX()]).filter(|it| !own.contains(it)),
    );
    let traps: String =
        signals.iter().map(|signal| format!("trap 'echo {signal}' {signal}; ")).collect();
    let kept = Kept::script(&format!("{traps} echo $$; while :; do sleep 0.01; done"));
    kept.pids::<1>();
    for signal in signals {
        let kill = format!("kill -{signal} {}", kept.us.id());
        assert!(Command::new("bash").args(["-c", &kill]).status().unwrap().success());
        assert_eq!(kept.line(), signal.to_string());
    }
}

#[test]
fn as_the_first_process_it_collects_orphans() {
    let namespace =
        ["--user", "--map-root-user", "--pid", "--fork", "--mount-proc", "--kill-child"];
    if !Command::new("unshare").args(namespace).arg("true").status().unwrap().success() {
        return eprintln!("skipped: this machine allows no namespaces");
    }
    let script = ["sh", "-c", "echo $$; exec sleep 600"];
    let kept =
        Kept::start(Command::new("unshare").args(namespace).arg(PROGRAM).args(BACKUP).args(script));
    kept.pids::<1>();
    let children = |pid: &str| {
        let tasks = std::fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
        tasks
            .map(|task| std::fs::read_to_string(task.path().join("children")).unwrap_or_default())
            .collect::<String>()
    };
    let first = children(&kept.us.id().to_string());
    // As `docker exec` leaves one.
    let mut enter = Command::new("nsenter");
    enter.args([
        "--target",
        first.trim(),
        "--user",
        "--pid",
        "--preserve-credentials",
        "sh",
        "-c",
        "sleep 0.05 &",
    ]);
    assert!(enter.status().unwrap().success());
    eventually("only the keeper to be left", || {
        children(first.trim()).split_whitespace().count() == 1
    });
}

#[test]
fn a_hang_up_reaches_the_command() {
    let kept = Kept::on_terminal("echo $$; exec sleep 600");
    let [command] = kept.pids();
    drop(kept);
    eventually("the command to end", || has_ended(command));
}

#[test]
fn nohup_holds_for_the_command() {
    let script = "kill -HUP $$; exit 5";
    let words = [&["--ignore-signal=HUP", PROGRAM][..], &BACKUP, &["sh", "-c", script]].concat();
    assert_eq!(Kept::start(Command::new("env").args(words)).status().code(), Some(5));
}

#[test]
fn orphans_are_waited_for_and_get_signals() {
    let mut kept = Kept::script(r#"echo $$; sh -c "$LISTENER" & exit 3"#);
    let ([command], [orphan, _]) = (kept.pids(), kept.pids());
    eventually("the command to be collected", || look_at(command).is_none());
    kept.signal(Signal::USR1);
    assert_eq!(kept.line(), "USR1");
    kept.signal(Signal::TERM);
    assert_eq!(kept.line(), "TERM");
    assert_eq!(kept.status().code(), Some(3));
    assert!(has_ended(orphan));
}

#[test]
fn a_signal_that_kills_a_wrapper_goes_on_to_its_child() {
    let mut kept = Kept::script(r#"sh -c "$LISTENER"; echo unreached"#);
    kept.pids::<2>();
    kept.signal(Signal::TERM);
    assert_eq!(kept.line(), "TERM");
    assert_eq!(kept.status().signal(), Some(Signal::TERM.as_raw()));
}

#[test]
fn our_death_kills_every_descendant() {
    let kept = Kept::script(r#"echo $$ $PPID; setsid sh -c 'sleep 600 & echo $$ $!; wait' & wait"#);
    let family = [kept.pids::<2>(), kept.pids()].concat();
    kept.signal(Signal::KILL);
    eventually("all of them to end", || family.iter().copied().all(has_ended));
}

#[test]
fn the_keepers_death_kills_the_command() {
    let mut kept = Kept::script("echo $$ $PPID; exec sleep 600");
    let [command, keeper] = kept.pids();
    kill_process(keeper, Signal::KILL).unwrap();
    eventually("the command to end", || has_ended(command));
    assert_eq!(kept.status().signal(), Some(Signal::KILL.as_raw()));
}
