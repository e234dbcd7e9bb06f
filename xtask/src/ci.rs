//! The checks, quickest first.

use anyhow::{Context, Result};
use clap::ValueEnum;

use crate::shell::{cargo, run as execute};
use crate::{codegen, compat, dependencies, engine, package};

const FUZZ: &str = "--manifest-path crates/fuzz/Cargo.toml";

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum Check {
    /// rustfmt.
    Format,
    /// The generated wire types are current.
    Codegen,
    /// Each crate depends only on what the architecture allows.
    Layers,
    /// Every dependency has a permissive licence.
    Licences,
    /// cargo check, with and without the network targets.
    Compile,
    /// clippy on all code, with warnings denied.
    Clippy,
    /// rustdoc, with warnings denied.
    Docs,
    /// The tests that need neither the engine nor a server.
    Test,
    /// The released examples compile against today's libraries, and the released fixtures are unchanged.
    Compat,
    /// The tests against the real engine.
    Engine,
    /// The packaged crates install, and the binary works outside the checkout.
    Package,
}

pub(crate) fn run(checks: &[Check], skipped: &[Check]) -> Result<()> {
    let checks = if checks.is_empty() { Check::value_variants() } else { checks };
    for &check in checks.iter().filter(|check| !skipped.contains(check)) {
        eprintln!("== {check:?}");
        run_one(check).with_context(|| format!("the {check:?} check failed"))?;
    }
    Ok(())
}

fn run_one(check: Check) -> Result<()> {
    let all = |commands: &[&str]| {
        commands.iter().try_for_each(|arguments| execute(&mut cargo(arguments)))
    };
    match check {
        Check::Format => all(&["fmt --all --check", &format!("fmt --check {FUZZ}")]),
        Check::Codegen => codegen::run(true),
        Check::Layers => dependencies::check_layers(),
        Check::Licences => dependencies::check_licences(),
        Check::Compile => all(&[
            "check --locked --workspace --all-targets",
            "check --locked --package mvcc-log-cli --no-default-features",
        ]),
        Check::Clippy => all(&[
            "clippy --locked --workspace --all-targets --keep-going -- --deny warnings",
            &format!("clippy {FUZZ} -- --deny warnings"),
        ]),
        Check::Docs => execute(
            cargo("doc --locked --workspace --lib --no-deps")
                .env("RUSTDOCFLAGS", "--deny warnings"),
        ),
        Check::Test => all(&["test --locked"]),
        Check::Compat => compat::check(),
        Check::Engine => engine::test(),
        Check::Package => package::check(),
    }
}
