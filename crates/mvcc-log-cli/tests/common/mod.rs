//! Runs the real binary as a user would.
#![allow(dead_code, unused_imports, unused_macros, reason = "each test target uses a part")]

pub(crate) mod service;

use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Read, Write};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, channel};

use mvcc_log_testkit::parse_events;
pub(crate) use mvcc_log_testkit::row_events;
use mvcc_log_testkit::wait::PATIENCE;
pub(crate) use mvcc_log_testkit::wait::eventually;
use serde_json::Value;

/// `mvcc_log!["changes", path]`: arguments of mixed types.
macro_rules! mvcc_log {
    ($($argument:expr),* $(,)?) => { $crate::common::Invocation::new()$(.arg(&$argument))* };
}
pub(crate) use mvcc_log;

pub(crate) struct Invocation(pub(crate) Command);

impl Invocation {
    pub(crate) fn new() -> Self {
        Self::of(Command::new(env!("CARGO_BIN_EXE_mvcc-log")))
    }

    /// Under a shell's `ulimit` with these options.
    pub(crate) fn limited(limits: &str) -> Self {
        let mut shell = Command::new("bash");
        shell.args([
            "-c",
            &format!("ulimit {limits} && exec \"$0\" \"$@\""),
            env!("CARGO_BIN_EXE_mvcc-log"),
        ]);
        Self::of(shell)
    }

    pub(crate) fn of(mut command: Command) -> Self {
        command
            .env_remove("MVCC_LOG_KEY")
            .env_remove("MVCC_LOG_ARCHIVE_KEY")
            .env_remove("MVCC_LOG_NEW_KEY")
            .env_remove("MVCC_LOG_HASH_KEY");
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        Self(command)
    }

    pub(crate) fn arg(mut self, argument: impl AsRef<OsStr>) -> Self {
        self.0.arg(argument);
        self
    }

    pub(crate) fn args(self, arguments: &[&str]) -> Self {
        arguments.iter().fold(self, Self::arg)
    }

    pub(crate) fn key(mut self, key: Option<&str>) -> Self {
        self.0.envs(key.map(|key| ("MVCC_LOG_KEY", key)));
        self
    }

    pub(crate) fn run(self) -> Outcome {
        self.with_input(&[])
    }

    pub(crate) fn with_input(mut self, bytes: &[u8]) -> Outcome {
        let mut child = self.0.stdin(Stdio::piped()).spawn().unwrap();
        let mut input = child.stdin.take().unwrap();
        let output = std::thread::scope(|scope| {
            scope.spawn(move || input.write_all(bytes));
            child.wait_with_output().unwrap()
        });
        let stderr = String::from_utf8(output.stderr).unwrap();
        Outcome {
            command: format!("{:?}", self.0),
            code: output.status.code(),
            stdout: output.stdout,
            stderr,
        }
    }

    #[track_caller]
    pub(crate) fn ok(self) -> Outcome {
        self.run().exits(0)
    }

    /// Expects this exit code, and this text on standard error.
    #[track_caller]
    pub(crate) fn fails(self, code: i32, text: &str) -> Outcome {
        self.run().exits(code).says(text)
    }

    pub(crate) fn spawn(mut self) -> Running {
        let mut child = self.0.spawn().unwrap();
        let (sender, lines) = channel();
        let stdout = BufReader::new(child.stdout.take().unwrap());
        std::thread::spawn(move || {
            stdout.lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
        });
        Running { child, lines, events: Vec::new() }
    }
}

#[derive(Debug)]
pub(crate) struct Outcome {
    command: String,
    pub(crate) code: Option<i32>,
    pub(crate) stdout: Vec<u8>,
    pub(crate) stderr: String,
}

impl Outcome {
    #[track_caller]
    pub(crate) fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "{}\n{}", self.command, self.stderr);
        self
    }

    #[track_caller]
    pub(crate) fn says(self, text: &str) -> Self {
        assert!(self.stderr.contains(text), "{}\nlacks {text:?}:\n{}", self.command, self.stderr);
        self
    }

    #[track_caller]
    pub(crate) fn prints(self, text: &str) -> Self {
        assert!(self.text().contains(text), "{}\nlacks {text:?}:\n{}", self.command, self.text());
        self
    }

    pub(crate) fn text(&self) -> &str {
        str::from_utf8(&self.stdout).unwrap()
    }

    pub(crate) fn events(&self) -> Vec<Value> {
        parse_events(&self.stdout)
    }

    pub(crate) fn json(&self) -> Value {
        serde_json::from_slice(&self.stdout).unwrap()
    }
}

/// A follower, which is killed if the test ends first.
pub(crate) struct Running {
    child: Child,
    lines: Receiver<String>,
    pub(crate) events: Vec<Value>,
}

impl Running {
    /// Reads events up to the commit of the first one that passes `is_it`.
    #[track_caller]
    pub(crate) fn read_until(&mut self, is_it: impl Fn(&Value) -> bool) {
        let mut is_seen = false;
        while !(is_seen
            && self
                .events
                .last()
                .is_some_and(|event| event["op"] == "commit" || event["op"] == "checkpoint"))
        {
            let Ok(line) = self.lines.recv_timeout(PATIENCE) else {
                let _ = self.child.kill();
                panic!("the follower stopped or stalled: {:?}", self.wait());
            };
            self.events.push(serde_json::from_str(&line).unwrap());
            is_seen |= self.events.last().is_some_and(&is_it);
        }
    }

    pub(crate) fn signal(&self, name: &str) {
        assert!(
            Command::new("bash")
                .args(["-c", &format!("kill -{name} {}", self.child.id())])
                .status()
                .unwrap()
                .success()
        );
    }

    /// Kills it, and tells whether it was still running.
    pub(crate) fn kill(mut self) -> bool {
        let _ = self.child.kill();
        self.child.wait().unwrap().code().is_none()
    }

    /// Its exit, with the rest of its events added to `events`.
    pub(crate) fn wait(&mut self) -> Outcome {
        eventually("the process to end", || self.child.try_wait().unwrap().is_some());
        self.events
            .extend(self.lines.iter().map(|line| serde_json::from_str::<Value>(&line).unwrap()));
        let mut stderr = String::new();
        self.child.stderr.take().unwrap().read_to_string(&mut stderr).unwrap();
        Outcome {
            command: "the follower".into(),
            code: self.child.wait().unwrap().code(),
            stdout: Vec::new(),
            stderr,
        }
    }

    #[track_caller]
    pub(crate) fn stop(&mut self) -> Outcome {
        self.signal("INT");
        self.wait().exits(0)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub(crate) fn append(path: &Path, bytes: &[u8]) {
    std::fs::OpenOptions::new().append(true).open(path).unwrap().write_all(bytes).unwrap();
}

/// The first column of the first row, as text; `None` if the query fails or finds nothing.
pub(crate) fn query(path: &Path, sql: &str) -> Option<String> {
    let db =
        rusqlite::Connection::open_with_flags(path, rusqlite::OpenFlags::SQLITE_OPEN_READ_WRITE)
            .ok()?;
    db.query_row(&format!("SELECT CAST(({sql}) AS TEXT)"), [], |row| row.get(0)).ok()?
}

pub(crate) fn execute(path: &Path, sql: &str) {
    rusqlite::Connection::open(path).unwrap().execute_batch(sql).unwrap();
}

/// A database's state after its first frame, and each commit from there on.
#[allow(dead_code, reason = "not every test program uses it")]
pub(crate) fn replayed(changes: impl Fn() -> Invocation) -> Vec<serde_json::Value> {
    let log = changes().ok().events();
    let Some(first) = log.iter().find_map(|event| event["position"].as_str()) else {
        return changes().arg("--snapshot").ok().events();
    };
    let mut events = changes().args(&["--snapshot", "--until", first]).ok().events();
    events.extend(changes().args(&["--from", first]).ok().events());
    events
}
