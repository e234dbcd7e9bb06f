use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::sync::OnceLock;

use crate::{Contents, KEY_128, KEY_256};

/// Names a built `engine-driver`, so that it is not built again.
const DRIVER_VARIABLE: &str = "MVCC_LOG_ENGINE";

/// How the engine writes.
#[derive(Debug, Clone, Copy, Default)]
pub struct Setup {
    /// Portable logging off, as in stock Turso.
    pub plain: bool,
    /// Encrypts with the fixtures' key.
    pub cipher: Option<&'static str>,
}

impl Setup {
    /// The key in hex, if there is a cipher.
    pub fn key(&self) -> Option<&'static str> {
        self.cipher.map(|cipher| if cipher.contains("128") { KEY_128 } else { KEY_256 })
    }
}

/// A row of the engine's `sqlite_schema`.
#[derive(Debug)]
pub struct SchemaEntry {
    /// `table`, `index`, `view` or `trigger`.
    pub kind: String,
    /// The object's name.
    pub name: String,
    /// The table that it belongs to.
    pub table: String,
}

/// The real engine on one database, in a process of its own each time.
pub struct Engine {
    /// The database file.
    pub db: PathBuf,
    /// How it writes.
    pub setup: Setup,
}

impl Engine {
    /// The engine on `app.db` in `folder`.
    pub fn new(folder: &Path, setup: Setup) -> Self {
        Self { db: folder.join("app.db"), setup }
    }

    /// The log.
    pub fn log(&self) -> PathBuf {
        self.db.with_extension("db-log")
    }

    /// Starts a process that runs its standard input, one statement a line, and goes on after a failing one.
    pub fn start(&self) -> Child {
        let mut command = self.command("run");
        command.arg("--keep-going").args(self.setup.plain.then_some("--plain"));
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap()
    }

    /// Runs a script, restarting at each `-- restart`, and returns the failing statements' errors.
    /// The error is the output of an engine that died.
    pub fn try_run(&self, script: &str) -> Result<String, String> {
        let mut errors = String::new();
        for part in script.split("-- restart\n") {
            let mut child = self.start();
            let mut input = child.stdin.take().unwrap();
            let output = std::thread::scope(|scope| {
                scope.spawn(move || input.write_all(part.as_bytes()));
                child.wait_with_output().unwrap()
            });
            errors += &String::from_utf8_lossy(&checked(output)?.stderr);
        }
        Ok(errors)
    }

    /// Runs a script in which every statement has to succeed.
    #[track_caller]
    pub fn run(&self, script: &str) {
        assert_eq!(self.try_run(script), Ok(String::new()));
    }

    /// What the engine recovers from a copy of the files; the error is its refusal.
    pub fn try_contents(&self) -> Result<Contents, String> {
        self.dump_copy(&["db", "db-log", "db-wal"]).map(|dump| Contents::parse(&dump))
    }

    /// The user's objects as the engine lists them, namesakes included.
    pub fn try_schema(&self) -> Result<Vec<SchemaEntry>, String> {
        self.dump_copy(&["db", "db-log", "db-wal"]).map(|dump| schema_of(&dump))
    }

    /// The user's objects without the log, so as of the last checkpoint.
    pub fn try_checkpointed_schema(&self) -> Result<Vec<SchemaEntry>, String> {
        self.dump_copy(&["db", "db-wal"]).map(|dump| schema_of(&dump))
    }

    fn dump_copy(&self, extensions: &[&str]) -> Result<Vec<u8>, String> {
        let folder = tempfile::tempdir().unwrap();
        let copy = Self::new(folder.path(), self.setup);
        for extension in extensions {
            if let Ok(bytes) = std::fs::read(self.db.with_extension(extension)) {
                std::fs::write(copy.db.with_extension(extension), bytes).unwrap();
            }
        }
        checked(copy.command("dump").output().unwrap()).map(|output| output.stdout)
    }

    /// What the engine recovers from a copy of the files.
    #[track_caller]
    pub fn contents(&self) -> Contents {
        self.try_contents().unwrap()
    }

    /// One of the driver's commands on this database.
    pub fn command(&self, name: &str) -> Command {
        let mut command = Self::driver();
        command.arg(name).arg(&self.db);
        if let Some((cipher, key)) = self.setup.cipher.zip(self.setup.key()) {
            command.args(["--cipher", cipher, "--key", key]);
        }
        command
    }

    /// The driver with no arguments. The first use builds it, which takes minutes.
    pub fn driver() -> Command {
        static DRIVER: OnceLock<PathBuf> = OnceLock::new();
        let mut command = Command::new(DRIVER.get_or_init(|| {
            std::env::var_os(DRIVER_VARIABLE).map_or_else(build_driver, PathBuf::from)
        }));
        command.env("RUST_BACKTRACE", "0");
        command
    }
}

fn schema_of(dump: &[u8]) -> Vec<SchemaEntry> {
    let dump: serde_json::Value = serde_json::from_slice(dump).unwrap();
    let entry = |row: &serde_json::Value| {
        let [kind, name, table] = [0, 1, 2].map(|at| row[at].as_str().unwrap().to_owned());
        SchemaEntry { kind, name, table }
    };
    dump["schema"].as_array().unwrap().iter().map(entry).collect()
}

fn build_driver() -> PathBuf {
    let mut build = Command::new(env!("CARGO"));
    build.args([
        "build",
        "--package",
        "mvcc-log-engine-driver",
        "--message-format",
        "json-render-diagnostics",
    ]);
    let output = checked(build.current_dir(env!("CARGO_MANIFEST_DIR")).output().unwrap()).unwrap();
    let built = crate::parse_events(&output.stdout)
        .into_iter()
        .rev()
        .find_map(|message| Some(message["executable"].as_str()?.into()));
    built.expect("cargo names the executable")
}

fn checked(output: Output) -> Result<Output, String> {
    if output.status.success() {
        Ok(output)
    } else {
        Err(String::from_utf8_lossy(&output.stderr).into_owned())
    }
}
