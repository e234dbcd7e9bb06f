//! The suite of the default targets, and the S3 store, against real servers.
//!
//! Each test starts servers of its own, on loopback and in temporary folders, since many crash or restart them.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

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
    "test --locked --test targets -- --include-ignored --skip newer_nats --test-threads 4";
/// With no package named, both suites are the build that `cargo test` made.
const S3_SUITE: &str =
    "test --locked --test s3 -- --include-ignored --skip other_clouds --test-threads 4";
/// Names SeaweedFS's program, which is the tests' S3 server.
const WEED_VARIABLE: &str = "MVCC_LOG_WEED";

pub(crate) fn run() -> Result<()> {
    for (package, program, debian) in NEEDED {
        let is_there =
            debian.is_some_and(|path| Path::new(path).exists()) || on_path(program).is_some();
        ensure!(is_there, "{program} is missing; install the package {package}");
    }
    let (weed, driver) = (weed()?, debug_driver()?);
    [S3_SUITE, SUITE].into_iter().try_for_each(|suite| {
        shell::run(cargo(suite).env(WEED_VARIABLE, &weed).env(DRIVER_VARIABLE, &driver))
    })
}

fn on_path(program: &str) -> Option<PathBuf> {
    let search = std::env::var_os("PATH")?;
    std::env::split_paths(&search).map(|folder| folder.join(program)).find(|path| path.exists())
}

/// Debian has no package of it, so it is installed into the target folder unless it is there already.
fn weed() -> Result<PathBuf> {
    if let Some(given) = std::env::var_os(WEED_VARIABLE).map(PathBuf::from).or(on_path("weed")) {
        return Ok(given);
    }
    let folder = shell::target_folder().join("seaweedfs");
    let weed = folder.join("bin/weed");
    if !weed.exists() {
        let micromamba = on_path("micromamba").with_context(|| {
            format!(
                "the S3 tests need SeaweedFS; put its `weed` on the PATH or name it in {WEED_VARIABLE}, or install \
                 micromamba, which can fetch it"
            )
        })?;
        let create = "create --yes --quiet --channel conda-forge seaweedfs --prefix";
        shell::run(Command::new(micromamba).args(create.split(' ')).arg(&folder))?;
    }
    Ok(weed)
}
