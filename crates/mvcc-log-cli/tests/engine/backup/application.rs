//! A database with its archive, and the engine as an application that a test can talk to.
#![allow(dead_code, reason = "each test target uses a part")]

use std::ffi::OsString;
use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Child, ChildStdin, Command, ExitStatus, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use mvcc_log_testkit::wait::PATIENCE;
use mvcc_log_testkit::{Contents, Engine, Model, Setup};
use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, kill_process, prlimit};
use serde_json::Value;
use tempfile::TempDir;

use crate::common::{Invocation, eventually};

pub(crate) const STOCK: Setup = Setup { plain: true, cipher: None };
pub(crate) const CHECKPOINT: &str = "PRAGMA wal_checkpoint(TRUNCATE)\n";
pub(crate) const TABLE: &str = "CREATE TABLE IF NOT EXISTS t(id INTEGER PRIMARY KEY, v)\n";
/// A checkpoint after every few of [`inserts`], and no pause in any.
pub(crate) const HASTY: &str =
    "PRAGMA synchronous = OFF\nPRAGMA mvcc_checkpoint_threshold = 1000\n";
/// Runs the engine on its input, and starts it anew at each `-- restart`.
const RESTARTING: &str = r#"while read -r _; do
    while IFS= read -r line && [ "$line" != "-- restart" ]; do printf '%s\n' "$line"; done | "$@" || exit
done"#;

/// The number in this variable, which raises a test's count for a full run.
pub(crate) fn count(variable: &str, default: u64) -> u64 {
    std::env::var(variable).map_or(default, |count| count.parse().unwrap())
}

/// One commit for each id.
pub(crate) fn inserts(ids: impl IntoIterator<Item = i64>) -> String {
    ids.into_iter()
        .map(|id| format!("INSERT INTO t VALUES({id}, hex(randomblob(100)))\n"))
        .collect()
}

pub(crate) struct Site {
    pub(crate) folder: TempDir,
    pub(crate) engine: Engine,
    pub(crate) archive: PathBuf,
    /// For every run of ours.
    pub(crate) variables: Vec<(String, String)>,
}

impl Site {
    pub(crate) fn new(setup: Setup) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let (engine, archive) = (Engine::new(folder.path(), setup), folder.path().join("archive"));
        Self { folder, engine, archive, variables: Vec::new() }
    }

    pub(crate) fn ours(&self, words: &[&str]) -> Invocation {
        let mut invocation = Invocation::new().key(self.engine.setup.key()).args(words);
        invocation.0.envs(self.variables.iter().cloned());
        invocation
    }

    /// One of our commands on the archive.
    pub(crate) fn reading(&self, words: &[&str]) -> Invocation {
        self.ours(words).arg(&self.archive)
    }

    pub(crate) fn backup(&self) -> Invocation {
        self.ours(&["backup"]).arg(&self.engine.db).arg(&self.archive)
    }

    /// The words that run the engine on its standard input, after this shell script if that ends by running them.
    fn engine_under(&self, script: &str) -> Vec<OsString> {
        let mut engine = self.engine.command("run");
        engine.arg("--keep-going").args(self.engine.setup.plain.then_some("--plain"));
        let shell = ["sh", "-c", script, "sh"].map(OsString::from);
        let engine = [engine.get_program()].into_iter().chain(engine.get_args());
        shell.into_iter().chain(engine.map(OsString::from)).collect()
    }

    /// The engine under `backup`, with its process id.
    pub(crate) fn start(&self) -> (Application, Pid) {
        let mut application = self.start_with(&[]);
        let Some(id) = application.line() else { panic!("no start: {}", application.end().1) };
        (application, Pid::from_raw(id.parse().unwrap()).unwrap())
    }

    /// The engine under `backup` with these options. Its first line is its process id.
    pub(crate) fn start_with(&self, options: &[&str]) -> Application {
        let mut backup = self.backup().args(options).arg("--").0;
        Application::start(backup.args(self.engine_under(r#"echo $$; exec "$@""#)))
    }

    /// Another machine with the same archive, and no database yet.
    pub(crate) fn twin(&self) -> Self {
        Self {
            archive: self.archive.clone(),
            variables: self.variables.clone(),
            ..Self::new(self.engine.setup)
        }
    }

    /// What our reader finds in the database, with no engine that would change it.
    pub(crate) fn rows(&self) -> Option<Contents> {
        let read = self.ours(&["changes", "--snapshot"]).arg(&self.engine.db).run();
        (read.code == Some(0)).then(|| Model::of(&read.events()).contents())
    }

    /// A command whose children open the database one after another, under `backup` or by itself.
    pub(crate) fn start_restarting(&self, is_under_backup: bool) -> Application {
        let mut command =
            if is_under_backup { self.backup().arg("--").0 } else { Command::new("env") };
        let mut application = Application::start(command.args(self.engine_under(RESTARTING)));
        application.send("\n");
        application
    }

    /// Runs a script under `backup`, and returns what both wrote to standard error.
    #[track_caller]
    pub(crate) fn run(&self, script: &str) -> String {
        let mut application = self.start_restarting(true);
        application.send(script);
        application.finish()
    }

    pub(crate) fn listing(&self) -> Value {
        self.reading(&["archive", "list", "--json"]).ok().json()
    }

    /// Restores into a folder of its own.
    #[track_caller]
    pub(crate) fn restore(&self, options: &[&str]) -> Self {
        let restored = Self::new(self.engine.setup);
        self.reading(&["restore"]).arg(&restored.engine.db).args(options).ok();
        restored
    }

    /// The position of the live database's last commit.
    pub(crate) fn position(&self) -> String {
        let events = self.ours(&["changes", "--snapshot"]).arg(&self.engine.db).ok().events();
        events.last().unwrap()["position"].as_str().unwrap().to_owned()
    }

    /// Waits until the archive can be restored to the live database's last commit, and returns its position.
    #[track_caller]
    pub(crate) fn await_archive(&self) -> String {
        let (position, out) = (self.position(), self.folder.path().join("dry.db"));
        eventually("the archive to have the last commit", || {
            let restore = self.reading(&["restore", "--dry-run", "--until", &position]);
            restore.arg(&out).run().code == Some(0)
        });
        position
    }

    /// The archive has no break, restores to what the engine has, and its events lead there. The model refuses an
    /// event that comes twice.
    #[track_caller]
    pub(crate) fn assert_whole(&self) -> Contents {
        let (listing, expected) = (self.listing(), self.engine.contents());
        assert_eq!(listing["breaks"], 0, "{listing:#}");
        self.reading(&["verify"]).ok();
        self.restore(&[]).engine.contents().assert_is(&expected, "the restored database");
        let events = self.reading(&["changes"]).ok().events();
        assert!(events.iter().all(|event| event["op"] != "read"), "rows came with no commit");
        Model::of(&events).contents().assert_is(&expected, "the archive's events");
        expected
    }

    pub(crate) fn wal(&self) -> PathBuf {
        self.engine.db.with_extension("db-wal")
    }

    /// The name and bytes of each file of an archive in a folder.
    pub(crate) fn objects(&self) -> std::collections::BTreeMap<PathBuf, Vec<u8>> {
        let paths = std::fs::read_dir(&self.archive).unwrap().map(|file| file.unwrap().path());
        paths.map(|path| (path.clone(), std::fs::read(path).unwrap())).collect()
    }
}

/// A process that is killed if the test ends first.
pub(crate) struct Application {
    child: Child,
    pub(crate) input: Option<ChildStdin>,
    lines: Receiver<String>,
    errors: Arc<Mutex<String>>,
    error_reader: Option<JoinHandle<()>>,
}

impl Application {
    pub(crate) fn start(command: &mut Command) -> Self {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.env("RUST_BACKTRACE", "0").spawn().unwrap();
        let ((sender, lines), errors) = (channel(), Arc::<Mutex<String>>::default());
        let output = BufReader::new(child.stdout.take().unwrap()).lines().map_while(Result::ok);
        std::thread::spawn(move || { output }.try_for_each(|line| sender.send(line)));
        let (said, shared) = (BufReader::new(child.stderr.take().unwrap()), errors.clone());
        let error_reader = Some(std::thread::spawn(move || {
            said.lines()
                .map_while(Result::ok)
                .for_each(|line| *shared.lock().unwrap() += &(line + "\n"));
        }));
        Self { input: child.stdin.take(), child, lines, errors, error_reader }
    }

    pub(crate) fn id(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(self.id(), signal).unwrap();
    }

    /// Writes of this process alone then fail, as on a full disk.
    pub(crate) fn set_full(&self, is_full: bool) {
        let usual = getrlimit(Resource::Fsize);
        let limit = Rlimit { current: if is_full { Some(0) } else { usual.current }, ..usual };
        prlimit(Some(self.id()), Resource::Fsize, limit).unwrap();
    }

    /// An application that has died shows when it is next listened to.
    pub(crate) fn send(&mut self, script: &str) {
        let script = script.replace("-- restart\n", "-- restart\n\n");
        let _ = self.input.as_mut().unwrap().write_all(script.as_bytes());
    }

    fn line(&self) -> Option<String> {
        self.lines.recv_timeout(PATIENCE).ok()
    }

    /// What it has printed since the last call.
    pub(crate) fn take_lines(&self) -> Vec<String> {
        self.lines.try_iter().collect()
    }

    #[track_caller]
    pub(crate) fn awaits(&self, words: &str) {
        eventually(words, || self.errors().contains(words));
    }

    /// Runs a script to its end; `false` if the application ended first.
    pub(crate) fn try_run(&mut self, script: &str) -> bool {
        self.send(&format!("{script}SELECT 'done'\n"));
        std::iter::from_fn(|| self.line()).any(|line| line == r#"["done"]"#)
    }

    #[track_caller]
    pub(crate) fn run(&mut self, script: &str) {
        assert!(self.try_run(script), "the application ended or stalled: {}", self.errors());
    }

    /// Its standard error so far.
    pub(crate) fn errors(&self) -> String {
        self.errors.lock().unwrap().clone()
    }

    pub(crate) fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    /// Closes its input, and waits for it and for all that share its standard error.
    #[track_caller]
    pub(crate) fn end(&mut self) -> (ExitStatus, String) {
        self.input = None;
        let reader = self.error_reader.take().unwrap();
        eventually("the application to end", || self.has_ended() && reader.is_finished());
        (self.child.wait().unwrap(), self.errors())
    }

    /// Ends it, and asserts that it has succeeded.
    #[track_caller]
    pub(crate) fn finish(mut self) -> String {
        let (status, errors) = self.end();
        assert!(status.success(), "{status}: {errors}");
        errors
    }
}

impl Drop for Application {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the application said:\n{}", self.errors());
        }
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
