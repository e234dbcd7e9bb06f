//! Packages every published crate, and installs the binary from the packages alone.

use std::fs;

use anyhow::{Result, ensure};

use crate::dependencies::published_crates;
use crate::shell::{cargo, command, output, root, run, target_folder};

const VERSION: &str = env!("CARGO_PKG_VERSION");

pub(crate) fn check() -> Result<()> {
    let names: Vec<String> = published_crates().collect();
    run(cargo("package --locked --allow-dirty --no-verify")
        .args(names.iter().flat_map(|name| ["--package", name])))?;

    let scratch = tempfile::tempdir()?;
    let unpacked = |name: &str| scratch.path().join(format!("{name}-{VERSION}"));
    let mut install = cargo("install --debug --path");
    install
        .arg(unpacked("mvcc-log-cli"))
        .arg("--root")
        .arg(scratch.path())
        .arg("--target-dir")
        .arg(target_folder().join("install"));
    for name in &names {
        let package = target_folder().join(format!("package/{name}-{VERSION}.crate"));
        run(command("tar", "-xzf", scratch.path()).arg(package))?;
        ensure!(unpacked(name).join("LICENSE").is_file(), "{name} has no licence file");
        if !["mvcc-log-cli", "mvcc-log-turso"].contains(&name.as_str()) {
            install
                .arg("--config")
                .arg(format!("patch.crates-io.{name}.path={:?}", unpacked(name)));
        }
    }
    run(install.current_dir(scratch.path()))?;

    fs::copy(
        root().join("crates/mvcc-log-reader/examples/shop.db-log"),
        scratch.path().join("app.db-log"),
    )?;
    let installed = scratch.path().join("bin/mvcc-log");
    let events = output(&mut command(installed, "changes app.db-log", scratch.path()))?;
    ensure!(
        events.contains(r#""op":"delete","table":"orders","rowid":2"#),
        "the installed binary printed:\n{events}"
    );
    Ok(())
}
