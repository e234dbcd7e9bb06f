//! The wheel and the npm package, each with the binary and a client.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::Args;

use crate::notices;
use crate::portable::Platform;
use crate::shell::{command, output, root, run, target_folder};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const PYTHON: &str = "crates/mvcc-log-cli/python";
const NODE: &str = "crates/mvcc-log-cli/node";
/// Stands beside the binary, and goes into both packages with it.
const NOTICES: &str = "THIRD-PARTY-LICENSES";
const NPM_QUIETLY: &str = "--no-audit --no-fund --no-update-notifier --loglevel=error";

#[derive(Args)]
pub(crate) struct Packages {
    /// The machines that they are for, if those are not like this one.
    #[arg(long, value_enum, conflicts_with_all = ["binary", "check"])]
    platform: Option<Platform>,
    /// Pack this binary, such as target/debug/mvcc-log, for this machine alone, instead of making a release build.
    #[arg(long, value_name = "FILE")]
    binary: Option<PathBuf>,
    /// More Cargo features for the release build, separated by commas. Give "" for none.
    #[arg(long, conflicts_with = "binary", default_value = "kafka-static")]
    features: String,
    /// Then install both outside the checkout, and run their tests, their linters and the manual's guides.
    #[arg(long)]
    check: bool,
}

impl Packages {
    pub(crate) fn run(&self) -> Result<()> {
        let scratch = tempfile::tempdir()?;
        let platform = self.platform.map_or_else(Platform::of_this_machine, Ok)?;
        let (scratch, (os, cpu)) = (scratch.path(), platform.for_npm());
        let out = match self.platform {
            Some(_) => target_folder().join(format!("packages-{os}-{cpu}")),
            None => target_folder().join("packages"),
        };
        if out.exists() {
            fs::remove_dir_all(&out)?;
        }
        fs::create_dir_all(&out)?;
        let binary = scratch.join("mvcc-log");
        match &self.binary {
            Some(given) => run(Command::new("strip").arg("-o").arg(&binary).arg(given))?,
            None => copy(&platform.build(&self.features)?, &binary)?,
        }
        fs::write(
            scratch.join(NOTICES),
            notices::of_the_binary(platform.rust_target(), &self.features)?,
        )?;

        // Much of either goes to downloads and waiting, so they run side by side.
        let (wheel, tarball) = std::thread::scope(|scope| {
            let wheel =
                scope.spawn(|| self.wheel(platform, &binary, &scratch.join("python"), &out));
            let tarball = self.tarball(platform, &binary, &scratch.join("node"), &out);
            (wheel.join().expect("the wheel's thread does not panic"), tarball)
        });
        let (wheel, tarball) = (wheel.context("the wheel")?, tarball.context("the npm package")?);
        println!("{}\n{}", wheel.display(), tarball.display());
        Ok(())
    }

    fn wheel(
        &self,
        platform: Platform,
        binary: &Path,
        folder: &Path,
        out: &Path,
    ) -> Result<PathBuf> {
        let project = root().join(PYTHON);
        fs::create_dir(folder)?;
        run(command("python3", "-m venv", root()).arg(folder.join("venv")))?;
        let python = |arguments: &str| {
            let mut python = command(folder.join("venv/bin/python"), arguments, folder);
            python.env("PYTHONDONTWRITEBYTECODE", "1").env_remove("PYTHONPATH");
            python
        };
        let mut build = python("-m pip wheel --quiet --no-deps");
        if self.check {
            let pinned = project.join("requirements-dev.txt");
            run(python("-m pip install --quiet --no-compile --requirement").arg(pinned))?;
            build.arg("--no-build-isolation");
        }
        let portable = self.binary.is_none().then_some(platform);
        build.envs(portable.map(|platform| ("MVCC_LOG_PLATFORM", platform.wheel_tag())));
        build.env("MVCC_LOG_NOTICES", binary.with_file_name(NOTICES));
        run(build.arg("--wheel-dir").arg(out).arg(&project).env("MVCC_LOG_BINARY", binary))?;
        let wheel = fs::read_dir(out)?
            .filter_map(|entry| Some(entry.ok()?.path()))
            .find(|path| path.extension().is_some_and(|extension| extension == "whl"))
            .context("pip made no wheel")?;
        portable.map_or(Ok(()), |platform| platform.audit(&wheel))?;
        if self.check {
            let (config, files) = (project.join("pyproject.toml"), sources("*.py")?);
            for linter in ["ruff check --no-cache", "mypy --cache-dir=/dev/null"] {
                let mut lint = python(&format!("-m {linter}"));
                let flag = if linter.starts_with("ruff") { "--config" } else { "--config-file" };
                run(lint.arg(flag).arg(&config).args(&files).current_dir(&project))?;
            }
            run(python("-m pip install --quiet --no-index").arg(&wheel))?;
            // Many tests wait for a child, so more run at once than a small machine has cores.
            let pytest = "-m pytest --quiet -p no:cacheprovider --numprocesses 3 --durations 5";
            run(python(pytest).arg(project.join("tests")))?;
        }
        Ok(wheel)
    }

    fn tarball(
        &self,
        platform: Platform,
        binary: &Path,
        folder: &Path,
        out: &Path,
    ) -> Result<PathBuf> {
        for source in sources(NODE)? {
            copy(&source, &folder.join(source.strip_prefix(root().join(NODE))?))?;
        }
        copy(binary, &folder.join("bin/mvcc-log"))?;
        copy(&binary.with_file_name(NOTICES), &folder.join(NOTICES))?;
        copy(&root().join("LICENSE"), &folder.join("LICENSE"))?;
        let npm = |arguments: &str| command("npm", &format!("{NPM_QUIETLY} {arguments}"), folder);
        let tool = |name: &str, arguments: &str| {
            run(&mut command(folder.join("node_modules/.bin").join(name), arguments, folder))
        };
        run(&mut npm("ci --ignore-scripts"))?;
        tool("tsc", "--project .")?;
        // npm then refuses the package on a machine that cannot run its binary.
        let (os, cpu) = platform.for_npm();
        run(&mut npm(&format!("pkg set os[0]={os} cpu[0]={cpu}")))?;
        if os == "linux" {
            run(&mut npm("pkg set libc[0]=glibc"))?;
        }
        output(npm("pack --pack-destination").arg(out))?;
        let tarball = out.join(format!("mvcc-log-{VERSION}.tgz"));
        ensure!(tarball.exists(), "{NODE}/package.json does not have the version {VERSION}");
        if self.check {
            // The tests are a package of their own, so they import what was installed. Turso comes from the folder above.
            let tests = folder.join("tests");
            run(npm("install --offline").arg(&tarball).current_dir(&tests))?;
            tool("tsc", "--project tests")?;
            tool("eslint", "--max-warnings 0")?;
            run(&mut command("node", "--test-reporter=spec dist/all.js", &tests))?;
        }
        Ok(tarball)
    }
}

/// The checkout's files that match a git pathspec, without what git ignores.
fn sources(pathspec: &str) -> Result<Vec<PathBuf>> {
    let list = "ls-files -z --cached --others --exclude-standard";
    let names = output(command("git", list, root()).arg(pathspec))?;
    let paths = names.split_terminator('\0').map(|name| root().join(name));
    Ok(paths.filter(|path| path.exists()).collect())
}

fn copy(from: &Path, to: &Path) -> Result<()> {
    fs::create_dir_all(to.parent().context("a file has a folder")?)?;
    fs::copy(from, to).with_context(|| format!("cannot copy {}", from.display())).map(drop)
}
