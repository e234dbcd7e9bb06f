//! The Kafka target, which is behind a feature, against Apache's own broker and real consumers from Maven.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use crate::engine::{DRIVER_VARIABLE, debug_driver, release_driver};
use crate::shell::{self, cargo, command, root, target_folder};

const WITH_KAFKA: &str =
    "--locked --package mvcc-log-cli --package mvcc-log-replicate --features mvcc-log-cli/kafka";
/// Names a folder with the jars of each profile of `xtask/java/pom.xml`.
const JARS_VARIABLE: &str = "MVCC_LOG_JARS";
const COPY_JARS: &str = "org.apache.maven.plugins:maven-dependency-plugin:3.11.0:copy-dependencies";

/// The lints and the shorter tests.
pub(crate) fn check() -> Result<()> {
    shell::run(&mut with_librdkafka(&format!(
        "clippy {WITH_KAFKA} --all-targets -- --deny warnings"
    )))?;
    let shorter = "--skip kafka_at_length --skip random_workloads --skip server_restarts";
    shell::run(&mut tests(&["broker"], &format!("{shorter} --test-threads 4"))?)
}

/// Every test, on every case.
pub(crate) fn test_at_length() -> Result<()> {
    let mut tests = tests(&["broker", "connect", "flink"], "--test-threads 2")?;
    shell::run(tests.env("MVCC_LOG_EVERY_CASE", "1"))
}

pub(crate) fn bench() -> Result<()> {
    let mut bench = cargo("bench --locked --package mvcc-log-cli --features kafka --bench kafka");
    bench.env(JARS_VARIABLE, jars(&["broker"])?).env("MVCC_LOG_FULL_JIT", "1");
    shell::run(bench.env(DRIVER_VARIABLE, release_driver()?))
}

fn tests(profiles: &[&str], options: &str) -> Result<Command> {
    let mut tests = with_librdkafka(&format!(
        "test {WITH_KAFKA} --lib --test targets -- kafka --include-ignored {options}"
    ));
    tests.env(JARS_VARIABLE, jars(profiles)?).env(DRIVER_VARIABLE, debug_driver()?);
    Ok(tests)
}

fn with_librdkafka(arguments: &str) -> Command {
    let mut command = cargo(arguments);
    // Its own build takes this, and is quicker for it.
    command.env("MKL_NO_DEBUG_SYMBOLS", "y");
    command
}

/// Fetches these profiles into the target folder, anew each time so that no jar of another version stays.
fn jars(profiles: &[&str]) -> Result<PathBuf> {
    if let Some(given) = std::env::var_os(JARS_VARIABLE) {
        return Ok(given.into());
    }
    let folder = target_folder().join("jars");
    if folder.exists() {
        std::fs::remove_dir_all(&folder)?;
    }
    for profile in profiles {
        let arguments = format!("--batch-mode --quiet --activate-profiles {profile} {COPY_JARS}");
        let mut maven = command("mvn", &arguments, &root().join("xtask/java"));
        let into = format!("-DoutputDirectory={}", folder.join(profile).display());
        shell::run(maven.args(["-DincludeScope=runtime", &into]))
            .context("the Kafka tests need Maven and Java 17 or later")?;
    }
    Ok(folder)
}
