//! What was released keeps working: its code compiles against today's libraries, and its stored fixtures open.
//!
//! A release's sources come from git history and are not edited. Only its manifests are, so that each dependency on
//! one of the workspace's libraries leads to today's.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use toml_edit::{DocumentMut, Item, Table, value};

use crate::shell::{cargo, output, root, run, target_folder};

struct Release {
    commit: &'static str,
    /// Its own tests that open what it stored, each as a test target and a name.
    fixture_tests: &'static [(&'static str, &'static str)],
}

/// Every released commit. Add one at each release, and remove none.
const RELEASES: &[Release] = &[Release {
    commit: "99a91372b44c",
    fixture_tests: &[
        ("cli", "stored::positions_of_format_1_resume"),
        ("cli", "stored::a_replica_of_format_1_goes_on"),
        ("cli", "stored::a_log_that_we_wrote_and_sealed_opens"),
        ("stored", "format_1_is_read_from_either_base"),
        ("stored", "format_1_is_pruned_with_no_key"),
        ("ledger", "answers::the_stored_format_still_opens"),
    ],
}];

/// It has no public API to keep, and the released one finds the released fixtures.
const TESTKIT: &str = "mvcc-log-testkit";

/// All that does not need the engine.
pub(crate) fn check() -> Result<()> {
    RELEASES.iter().try_for_each(|release| {
        let workspace = release.unpack()?;
        release.require_unchanged_fixtures()?;
        release.compile(&workspace, "check --all-targets --all-features")?;
        release.open_fixtures(&workspace)
    })
}

/// The crates that need the engine too.
pub(crate) fn check_with_engine() -> Result<()> {
    RELEASES.iter().try_for_each(|release| {
        release.compile(&release.unpack()?, "check --workspace --all-targets")
    })
}

impl Release {
    /// Returns the folder of a workspace that has the release's sources and uses today's libraries.
    fn unpack(&self) -> Result<PathBuf> {
        let commit = self.commit;
        run(git().args(["cat-file", "-e", &format!("{commit}^{{commit}}")])).with_context(|| {
            format!(
                "git history lacks the released commit {commit}; use a full clone, or run `git fetch --unshallow`"
            )
        })?;
        let workspace = target_folder().join("compat").join(commit);
        if workspace.exists() {
            fs::remove_dir_all(&workspace)?;
        }
        fs::create_dir_all(&workspace)?;
        // The files get the commit's time, so cargo does not take a second unpacking for a change.
        let sources = workspace.with_extension("tar");
        run(git().args(["archive", commit, "--output"]).arg(&sources))?;
        run(Command::new("tar").arg("-xf").arg(&sources).current_dir(&workspace))?;
        fs::remove_file(sources)?;

        self.point_at_todays_libraries(&workspace)?;
        fs::copy(root().join("Cargo.lock"), workspace.join("Cargo.lock"))?;
        Ok(workspace)
    }

    fn point_at_todays_libraries(&self, workspace: &Path) -> Result<()> {
        let mut manifest = read_manifest(workspace)?;
        // A version of their own lets the released crates stand beside today's in one build.
        manifest["workspace"]["package"]["version"] =
            value(format!("0.0.0-commit-{}", self.commit));
        // With today's profiles, the dependencies that are built already will do.
        manifest["profile"] = read_manifest(root())?["profile"].clone();
        let dependencies = manifest["workspace"]["dependencies"]
            .as_table_mut()
            .context("the release has no workspace dependencies")?;
        for (name, dependency) in dependencies.iter_mut().filter(|(name, _)| name != TESTKIT) {
            let Some(path) = dependency.get("path").and_then(Item::as_str) else { continue };
            set_library_aside(&workspace.join(path), &name)?;
            let todays = root().join(path);
            *dependency = Item::None;
            dependency["path"] = value(todays.to_str().context("the path is not UTF-8")?);
        }
        write_manifest(workspace, &manifest)
    }

    /// A fixture may move, as long as it keeps every byte.
    fn require_unchanged_fixtures(&self) -> Result<()> {
        let changed = output(git().args([
            "diff",
            "--name-status",
            "--find-renames=100%",
            "--diff-filter=DMT",
            self.commit,
            "--",
            ":(glob)**/fixtures/**",
        ]))?;
        ensure!(
            changed.is_empty(),
            "fixtures of {} were changed or removed; restore them, and add new ones beside them:\n{changed}",
            self.commit
        );
        Ok(())
    }

    fn compile(&self, workspace: &Path, arguments: &str) -> Result<()> {
        run(&mut cargo_in(workspace, arguments)).with_context(|| {
            format!("the code of {} does not compile against today's libraries", self.commit)
        })
    }

    fn open_fixtures(&self, workspace: &Path) -> Result<()> {
        for (target, test) in self.fixture_tests {
            let arguments = format!("test --test {target} -- --exact {test}");
            let outcome = cargo_in(workspace, &arguments).output()?;
            let report = String::from_utf8_lossy(&outcome.stdout);
            // cargo also succeeds when no test has the name.
            ensure!(
                outcome.status.success() && report.contains("ok. 1 passed"),
                "the test {test} of {} does not pass with today's libraries:\n{}{report}",
                self.commit,
                String::from_utf8_lossy(&outcome.stderr)
            );
            eprintln!("{test}: ok");
        }
        Ok(())
    }
}

/// Renames a released library, so that in its examples and tests its old name means today's library. It still
/// compiles, as one more user of the libraries below it.
fn set_library_aside(package: &Path, name: &str) -> Result<()> {
    let mut manifest = read_manifest(package)?;
    manifest["lib"].or_insert(Table::new().into())["name"] =
        value(format!("released_{}", name.replace('-', "_")));
    manifest["dev-dependencies"][name]["workspace"] = value(true);
    write_manifest(package, &manifest)
}

/// Shares the workspace's built dependencies, but keeps the released binary from replacing today's.
fn cargo_in(workspace: &Path, arguments: &str) -> Command {
    let mut command = cargo(arguments);
    command
        .current_dir(workspace)
        .env("CARGO_BUILD_BUILD_DIR", target_folder())
        .env("CARGO_TARGET_DIR", workspace.join("target"));
    command
}

fn git() -> Command {
    let mut command = Command::new("git");
    command.current_dir(root());
    command
}

fn read_manifest(folder: &Path) -> Result<DocumentMut> {
    let path = folder.join("Cargo.toml");
    let text = fs::read_to_string(&path).with_context(|| path.display().to_string())?;
    text.parse().with_context(|| path.display().to_string())
}

fn write_manifest(folder: &Path, manifest: &DocumentMut) -> Result<()> {
    Ok(fs::write(folder.join("Cargo.toml"), manifest.to_string())?)
}
