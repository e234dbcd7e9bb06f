//! The suite of all three targets against real servers.
//!
//! Each test starts servers of its own, on loopback and in temporary folders, since many crash or restart them.

use std::path::Path;

use anyhow::{Result, ensure};

use crate::engine::{DRIVER_VARIABLE, debug_driver};
use crate::shell::{self, cargo};

/// Each Debian package, a program of it, and where Debian keeps that if it is not on the PATH.
const NEEDED: [(&str, &str, Option<&str>); 3] = [
    ("postgresql", "initdb", Some("/usr/lib/postgresql")),
    ("nats-server", "nats-server", Some("/usr/sbin/nats-server")),
    ("openssl", "openssl", None),
];
/// Much of a test's time goes to waiting for timeouts and elections, so more run at once than a small machine has cores.
const SUITE: &str =
    "test --locked --package mvcc-log-cli --test targets -- --include-ignored --test-threads 4";

pub(crate) fn run() -> Result<()> {
    let search = std::env::var_os("PATH").unwrap_or_default();
    for (package, program, debian) in NEEDED {
        let is_there = debian.is_some_and(|path| Path::new(path).exists())
            || std::env::split_paths(&search).any(|folder| folder.join(program).exists());
        ensure!(is_there, "{program} is missing; install the package {package}");
    }
    shell::run(cargo(SUITE).env(DRIVER_VARIABLE, debug_driver()?))
}
