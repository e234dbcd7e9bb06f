//! A PostgreSQL cluster of its own.

use std::net::TcpListener;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU16, Ordering};

use tempfile::TempDir;

pub struct Postgres {
    pub folder: TempDir,
    is_root: bool,
    pub port: u16,
}

impl Postgres {
    /// `prepare` may add files to the data folder, and returns lines for the configuration.
    pub fn start_with(prepare: impl FnOnce(&Path) -> &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let is_root = folder.path().metadata().unwrap().uid() == 0;
        let server = Self { folder, is_root, port: free_port() };
        server.hand_over();
        succeed(server.tool("initdb").args([
            "--no-sync",
            "--auth=trust",
            "--username=admin",
            "--encoding=UTF8",
            "--locale=C",
        ]));
        let (port, data) = (server.port, server.data());
        let settings = format!(
            "listen_addresses = '127.0.0.1'\nport = {port}\nunix_socket_directories = ''\n{}\n",
            prepare(&data)
        );
        std::fs::write(data.join("postgresql.auto.conf"), settings).unwrap();
        server.hand_over();
        server.control("start");
        server
    }

    pub fn data(&self) -> PathBuf {
        self.folder.path().join("data")
    }

    pub fn url_at(port: u16) -> String {
        format!("postgres://admin@127.0.0.1:{port}/postgres")
    }

    /// A stop or restart is a crash: there is no checkpoint and no goodbye.
    pub fn control(&self, action: &str) {
        succeed(self.tool("pg_ctl").args([
            action,
            "--wait",
            "--mode=immediate",
            "--log=server.log",
        ]));
    }

    /// What `psql` prints, without headings.
    #[track_caller]
    pub fn sql(&self, statement: &str) -> String {
        let mut psql = Command::new(program("psql"));
        psql.args([
            "--no-psqlrc",
            "--quiet",
            "--no-align",
            "--tuples-only",
            "--command",
            statement,
        ]);
        succeed(psql.arg(Self::url_at(self.port)).env("PGCLIENTENCODING", "UTF8"))
            .trim_end()
            .to_owned()
    }

    /// The types of a table's columns, in the order of their names.
    pub fn types(&self, table: &str) -> String {
        self.sql(&format!(
            "SELECT string_agg(format_type(atttypid, atttypmod), '; ' ORDER BY attname) FROM pg_attribute
             WHERE attrelid = '{table}'::regclass AND attnum > 0 AND NOT attisdropped"
        ))
    }

    /// The server refuses to run as root.
    fn hand_over(&self) {
        if self.is_root {
            succeed(Command::new("chown").args(["-R", "postgres"]).arg(self.folder.path()));
        }
    }

    fn tool(&self, name: &str) -> Command {
        let mut command = Command::new(if self.is_root { "runuser".into() } else { program(name) });
        if self.is_root {
            command.args(["-u", "postgres", "--"]).arg(program(name));
        }
        command.arg("--pgdata").arg(self.data()).current_dir(self.folder.path());
        command
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        let _ = self.tool("pg_ctl").args(["stop", "--mode=immediate"]).output();
    }
}

/// Debian keeps the server's programs off the PATH. `MVCC_LOG_POSTGRES_BIN` names the folder of another version's.
fn program(name: &str) -> PathBuf {
    if let Some(folder) = std::env::var_os("MVCC_LOG_POSTGRES_BIN") {
        return Path::new(&folder).join(name);
    }
    let versions = std::fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    versions
        .map(|version| version.path().join("bin").join(name))
        .filter(|path| path.exists())
        .max()
        .unwrap_or(name.into())
}

#[track_caller]
pub fn succeed(command: &mut Command) -> String {
    let output = command
        .output()
        .unwrap_or_else(|error| panic!("cannot start {command:?}: {error}; is it installed?"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Below the range of outgoing ports, so that no connection takes it while its server restarts.
pub fn free_port() -> u16 {
    static TAKEN: AtomicU16 = AtomicU16::new(0);
    let first = 10_000 + (std::process::id() % 100) as u16 * 200;
    let mut ports = std::iter::repeat_with(|| first + TAKEN.fetch_add(1, Ordering::Relaxed));
    ports.find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok()).unwrap()
}
