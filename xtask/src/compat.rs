//! What was released keeps working: its examples compile against today's libraries, and its fixtures are unchanged.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::shell::{cargo, command, output, root, run};

/// Every released commit, oldest first. Add one at each release, and remove none.
const RELEASES: [&str; 2] = ["99a91372b44c", "9c59d0907cae"];
/// The manual, the example programs, and the crate roots to whose examples the manual points.
const EXAMPLES: [&str; 5] = [
    "README.md",
    ":(glob)docs/*.md",
    ":(glob)crates/*/examples/**",
    "crates/mvcc-log-cdc/src/lib.rs",
    "crates/mvcc-log-ledger/src/lib.rs",
];
/// The crates that the examples use besides ours.
const OTHER_CRATES: [&str; 6] = ["anyhow", "clap", "hex", "rusqlite", "serde_json", "tempfile"];

pub(crate) fn check() -> Result<()> {
    RELEASES.into_iter().try_for_each(require_unchanged_fixtures)?;
    compile_examples(RELEASES[RELEASES.len() - 1])
}

/// A fixture may move, as long as it keeps every byte.
fn require_unchanged_fixtures(commit: &str) -> Result<()> {
    let diff = format!("diff --name-status --find-renames=100% --diff-filter=DMT {commit} --");
    let changed = output(command("git", &diff, root()).arg(":(glob)**/fixtures/**"))
        .context("this needs a full clone; run `git fetch --unshallow`")?;
    ensure!(
        changed.is_empty(),
        "fixtures of {commit} were changed or removed; restore them, and add new ones beside them:\n{changed}"
    );
    Ok(())
}

fn compile_examples(commit: &str) -> Result<()> {
    let (libraries, folder) = (library_arguments()?, tempfile::tempdir()?);
    let folder = folder.path();
    run(command("git", "archive --output", root())
        .arg(folder.join("all.tar"))
        .arg(commit)
        .args(EXAMPLES))?;
    let files = output(&mut command("tar", "-xvf all.tar", folder))?;
    // rustc prints its own errors, so the long command line is left out of ours.
    let compile = |program: &str| {
        let mut rustc =
            command("rustc", "--edition=2024 --emit=metadata --cap-lints=allow", folder);
        run(rustc.arg(program).args(&libraries).env("CARGO_MANIFEST_DIR", folder)).ok()
    };
    for file in files.lines().filter(|file| file.ends_with(".rs") || file.ends_with(".md")) {
        let failure = || format!("{file} of {commit} does not compile against today's libraries");
        if Path::new(file).parent().is_some_and(|parent| parent.ends_with("examples")) {
            compile(file).with_context(failure)?;
        }
        for program in programs_in(&fs::read_to_string(folder.join(file))?) {
            fs::write(folder.join("block.rs"), program)?;
            compile("block.rs").with_context(failure)?;
        }
    }
    Ok(())
}

/// The Rust code blocks of a page or of a crate root's documentation, each as a program.
fn programs_in(text: &str) -> Vec<String> {
    let blocks = ["```rust\n", "//! ```\n//! use "].into_iter().zip(["", "use "]);
    let blocks =
        blocks.flat_map(|(start, kept)| text.split(start).skip(1).map(move |rest| (kept, rest)));
    let program = |(kept, rest): (&str, &str)| {
        let lines =
            rest.lines().map(|line| line.trim_start_matches("//!").trim_start_matches(" # "));
        let body = Vec::from_iter(
            lines.take_while(|line| !line.ends_with("```") && !line.starts_with("Ok::<")),
        )
        .join("\n");
        format!("fn main() -> Result<(), Box<dyn std::error::Error>> {{\n{kept}{body}\nOk(()) }}")
    };
    blocks.map(program).collect()
}

/// What rustc needs to find today's libraries. They are the ones that the `compile` check builds.
fn library_arguments() -> Result<Vec<String>> {
    let check = "check --locked --workspace --all-targets --message-format=json-render-diagnostics";
    let mut arguments = Vec::new();
    for message in output(&mut cargo(check))?.lines() {
        let message: Value = serde_json::from_str(message)?;
        let (Some(name), Some(file)) =
            (message["target"]["name"].as_str(), message["filenames"][0].as_str())
        else {
            continue;
        };
        arguments.extend(
            Path::new(file).parent().map(|folder| format!("-Ldependency={}", folder.display())),
        );
        let is_library =
            message["target"]["kind"][0] == "lib" && message["profile"]["test"] == false;
        let is_used = name.starts_with("mvcc_log_") || OTHER_CRATES.contains(&name);
        if is_library && is_used && file.ends_with(".rmeta") {
            arguments.push(format!("--extern={name}={file}"));
        }
    }
    arguments.sort();
    arguments.dedup();
    Ok(arguments)
}
