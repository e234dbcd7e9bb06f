//! `mvcc-log serve` in a folder of its own.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use mvcc_log_testkit::wait::comes_true;

use super::{Invocation, mvcc_log};

/// A line for the top of a file.
pub(crate) const LISTEN: &str = "listen = '127.0.0.1:0'\n";

/// It is killed if the test ends first.
pub(crate) struct Service {
    child: Child,
    stderr: PathBuf,
}

impl Service {
    /// Writes `serve.toml` in `folder`, and serves it.
    pub(crate) fn start(folder: &Path, config: &str, command: &[&str]) -> Self {
        let file = folder.join("serve.toml");
        fs::write(&file, config).unwrap();
        Self::of(mvcc_log!["serve", file, "--"].args(command), folder)
    }

    pub(crate) fn of(mut invocation: Invocation, folder: &Path) -> Self {
        let stderr = folder.join("stderr");
        invocation.0.stdout(Stdio::null()).stderr(File::create(&stderr).unwrap());
        let service = Self { child: invocation.0.spawn().unwrap(), stderr };
        service.awaits("the start", || service.said().contains("note: serving"));
        service
    }

    pub(crate) fn id(&self) -> u32 {
        self.child.id()
    }

    pub(crate) fn said(&self) -> String {
        fs::read_to_string(&self.stderr).unwrap()
    }

    #[track_caller]
    pub(crate) fn awaits(&self, what: &str, holds: impl FnMut() -> bool) {
        assert!(comes_true(holds), "gave up waiting for {what}:\n{}", self.said());
    }

    /// The status and the body.
    pub(crate) fn ask(&self, request: &str) -> (u16, String) {
        let said = self.said();
        let address = said.split("http://").nth(1).and_then(|rest| rest.lines().next()).unwrap();
        let (mut stream, mut answer) = (TcpStream::connect(address).unwrap(), String::new());
        stream.write_all(format!("{request} HTTP/1.1\r\nHost: test\r\n\r\n").as_bytes()).unwrap();
        stream.read_to_string(&mut answer).unwrap();
        (answer[9..12].parse().unwrap(), answer.split_once("\r\n\r\n").unwrap().1.to_owned())
    }

    pub(crate) fn is_healthy(&self) -> bool {
        self.ask("GET /health") == (200, "ok\n".into())
    }

    #[track_caller]
    pub(crate) fn awaits_failure(&self, words: &str) {
        self.awaits(
            words,
            || matches!(self.ask("GET /health"), (503, body) if body.contains(words)),
        );
    }

    /// The sum over the samples of `mvcc_log_NAME` whose labels have all of these texts; `None` if there are none.
    pub(crate) fn metric(&self, name: &str, labels: &[&str]) -> Option<f64> {
        let (_, text) = self.ask("GET /metrics");
        let samples =
            text.lines().filter_map(|line| line.strip_prefix("mvcc_log_")?.strip_prefix(name));
        samples
            .filter(|rest| {
                rest.starts_with(['{', ' ']) && labels.iter().all(|label| rest.contains(label))
            })
            .map(|rest| rest.rsplit(' ').next().unwrap().parse::<f64>().unwrap())
            .reduce(|sum, value| sum + value)
    }

    pub(crate) fn signal(&self, name: &str) {
        let kill = format!("kill -{name} {}", self.id());
        assert!(Command::new("bash").args(["-c", &kill]).status().unwrap().success());
    }

    /// Writes the file anew, and waits until it has been read.
    pub(crate) fn reload(&self, config: &str) {
        let count = || {
            self.said().matches("reloaded").count() + self.said().matches("settings stay").count()
        };
        let before = count();
        fs::write(self.stderr.with_file_name("serve.toml"), config).unwrap();
        self.signal("HUP");
        self.awaits("the reload", || count() > before);
    }

    /// Waits for its end, and gives all that it has said.
    #[track_caller]
    pub(crate) fn exits(mut self, code: i32) -> String {
        assert!(
            comes_true(|| self.child.try_wait().unwrap().is_some()),
            "it goes on:\n{}",
            self.said()
        );
        assert_eq!(self.child.wait().unwrap().code(), Some(code), "{}", self.said());
        self.said()
    }

    #[track_caller]
    pub(crate) fn stop(self) -> String {
        self.signal("TERM");
        self.exits(0)
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
