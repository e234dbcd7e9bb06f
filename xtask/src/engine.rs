//! The tasks that need the real engine.

use std::path::PathBuf;

use anyhow::Result;

use crate::shell::{cargo, run, target_folder};

/// Names a driver that is built already.
pub(crate) const DRIVER_VARIABLE: &str = "MVCC_LOG_ENGINE";
/// Built together, these share one build of turso_core.
const WITH_ENGINE: &str = "--locked --package mvcc-log-turso --package mvcc-log-engine-driver";
/// With no package named, this is the build that `cargo test` made.
const ENGINE_TESTS: &str = "--locked --test engine -- --ignored";

pub(crate) fn test() -> Result<()> {
    run(&mut cargo(&format!("test {WITH_ENGINE}")))?;
    // One at a time, since a follower that is starved of the processor misses checkpoints.
    run(cargo(&format!("test {ENGINE_TESTS} --test-threads 1"))
        .env(DRIVER_VARIABLE, debug_driver()?))
}

pub(crate) fn differential(seeds: &str) -> Result<()> {
    let mut test = cargo(&format!("test --release {ENGINE_TESTS} --nocapture differential"));
    run(test.env(DRIVER_VARIABLE, release_driver()?).env("MVCC_LOG_SEEDS", seeds))
}

pub(crate) fn bench(jobs: &[String]) -> Result<()> {
    let driver = release_driver()?;
    run(&mut cargo("build --release --locked --package mvcc-log-cli --package mvcc-log-bench"))?;
    let mut bench = std::process::Command::new(target_folder().join("release/mvcc-log-bench"));
    run(bench.args(jobs).env(DRIVER_VARIABLE, driver))
}

pub(crate) fn debug_driver() -> Result<PathBuf> {
    driver("debug", &format!("build {WITH_ENGINE} --all-targets"))
}

pub(crate) fn release_driver() -> Result<PathBuf> {
    driver("release", "build --release --locked --package mvcc-log-engine-driver")
}

fn driver(profile: &str, build: &str) -> Result<PathBuf> {
    if let Some(given) = std::env::var_os(DRIVER_VARIABLE) {
        return Ok(given.into());
    }
    run(&mut cargo(build))?;
    Ok(target_folder().join(profile).join("engine-driver"))
}
