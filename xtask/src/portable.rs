//! A release binary that runs on other machines than the one that built it.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use crate::shell::{cargo, command, output, root, run, target_folder};

/// Zig links against this old version of the C library, whatever the machine has.
const GLIBC: &str = "2.17";
const TOOLS: &str = "cargo-zigbuild==0.24.1 ziglang==0.15.2 auditwheel==6.8.2";

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum Platform {
    LinuxX64,
    LinuxArm64,
    /// Builds on a Mac only, since it needs Apple's SDK.
    DarwinArm64,
}

impl Platform {
    pub(crate) fn of_this_machine() -> Result<Self> {
        let this = format!("{}-{}", std::env::consts::ARCH, std::env::consts::OS);
        Ok(match this.as_str() {
            "x86_64-linux" => Self::LinuxX64,
            "aarch64-linux" => Self::LinuxArm64,
            "aarch64-macos" => Self::DarwinArm64,
            _ => anyhow::bail!("there are no packages for {this}; use `cargo install`"),
        })
    }

    pub(crate) fn rust_target(self) -> &'static str {
        match self {
            Self::LinuxX64 => "x86_64-unknown-linux-gnu",
            Self::LinuxArm64 => "aarch64-unknown-linux-gnu",
            Self::DarwinArm64 => "aarch64-apple-darwin",
        }
    }

    pub(crate) fn wheel_tag(self) -> String {
        let manylinux = format!("manylinux_{}", GLIBC.replace('.', "_"));
        match self {
            Self::LinuxX64 => format!("{manylinux}_x86_64"),
            Self::LinuxArm64 => format!("{manylinux}_aarch64"),
            Self::DarwinArm64 => "macosx_11_0_arm64".into(),
        }
    }

    /// npm's `os` and `cpu`.
    pub(crate) fn for_npm(self) -> (&'static str, &'static str) {
        match self {
            Self::LinuxX64 => ("linux", "x64"),
            Self::LinuxArm64 => ("linux", "arm64"),
            Self::DarwinArm64 => ("darwin", "arm64"),
        }
    }

    pub(crate) fn build(self, features: &str) -> Result<PathBuf> {
        let target = self.rust_target();
        let mut build = match self {
            Self::DarwinArm64 => cargo(&format!("build --target {target}")),
            _ => with_tools(cargo(&format!("zigbuild --target {target}.{GLIBC}")))?,
        };
        build.args(["--release", "--locked", "--package", "mvcc-log-cli", "--features", features]);
        // Without this, Zig cannot compile the AVX-512 code that OpenSSL chooses at run time. It adds no instructions elsewhere.
        build.env("CFLAGS_x86_64_unknown_linux_gnu", "-mevex512");
        run(build.env("CARGO_PROFILE_RELEASE_STRIP", "symbols"))
            .with_context(|| format!("it needs cmake, perl and `rustup target add {target}`"))?;
        Ok(target_folder().join(target).join("release/mvcc-log"))
    }

    /// Fails if the binary in the wheel needs more of a machine than its tag promises.
    pub(crate) fn audit(self, wheel: &Path) -> Result<()> {
        if self == Self::DarwinArm64 {
            return Ok(());
        }
        let mut show = with_tools(command("auditwheel", "show", root()))?;
        let report = output(show.arg(wheel))?;
        let verdict = format!("the following platform tag: \"{}\"", self.wheel_tag());
        let words: Vec<_> = report.split_whitespace().collect();
        ensure!(words.join(" ").contains(&verdict), "auditwheel says:\n{report}");
        Ok(())
    }
}

/// Installs the tools into the target folder, and puts them first on the command's PATH.
fn with_tools(mut program: Command) -> Result<Command> {
    let folder = target_folder().join("zig");
    let bin = folder.join("bin");
    if !bin.exists() {
        run(command("python3", "-m venv", root()).arg(&folder))?;
    }
    run(&mut command(bin.join("pip"), &format!("install --quiet {TOOLS}"), root()))?;
    let others = std::env::var_os("PATH").unwrap_or_default();
    let path = std::iter::once(bin).chain(std::env::split_paths(&others));
    program.env("PATH", std::env::join_paths(path)?);
    Ok(program)
}
