//! Generates the wire types from `proto/`, without protoc.

use std::fs;

use anyhow::{Result, ensure};

use crate::shell::root;

const GENERATED: &str = "crates/mvcc-log-format/src/wire.rs";
const PREAMBLE: &str =
    "//! Owned wire types, generated from `proto/` by `cargo xtask codegen`.\n\n";

pub(crate) fn run(check: bool) -> Result<()> {
    let descriptors = protox::compile(["portable.proto"], [root().join("proto")])?;
    let scratch = tempfile::tempdir()?;
    prost_build::Config::new().out_dir(scratch.path()).compile_fds(descriptors)?;
    let wanted = PREAMBLE.to_owned() + &fs::read_to_string(scratch.path().join("mvcc_log.rs"))?;
    let path = root().join(GENERATED);
    if check {
        let current = fs::read_to_string(&path)?;
        ensure!(current == wanted, "{GENERATED} is out of date: run `cargo xtask codegen`");
        return Ok(());
    }
    Ok(fs::write(path, wanted)?)
}
