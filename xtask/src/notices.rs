//! The licence texts that have to go with the binary, which has its dependencies built in.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::Value;

use crate::shell::{cargo, output};

/// A crate that bundles a C library has that one's licence up to this many folders down.
const DEPTH: usize = 2;

/// Each distinct text once, under the crates that carry it.
pub(crate) fn of_the_binary(target: &str, features: &str) -> Result<String> {
    let tree = "tree --locked --edges normal,build --prefix none --package mvcc-log-cli --features";
    let tree = output(cargo(tree).args([features, "--target", target]))?;
    let used: BTreeSet<_> = tree.lines().map(|line| line.trim_end_matches(" (*)")).collect();
    let metadata: Value = serde_json::from_str(&output(
        cargo("metadata --locked --all-features --format-version 1 --filter-platform").arg(target),
    )?)?;
    let mut carriers = BTreeMap::<String, BTreeSet<String>>::new();
    for package in metadata["packages"].as_array().context("cargo names no packages")? {
        let field = |name: &str| package[name].as_str().unwrap_or_default();
        // Our own crates and the procedural macros have more after their version, and so are left out.
        let name = format!("{} v{}", field("name"), field("version"));
        if !used.contains(name.as_str()) {
            continue;
        }
        let files = licence_files(&Path::new(field("manifest_path")).with_file_name(""), DEPTH)?;
        let mut texts = files.iter().map(fs::read).collect::<Result<Vec<_>, _>>()?;
        if texts.is_empty() {
            texts.push(format!("{}; see {}", field("license"), field("repository")).into());
        }
        for text in texts {
            let text = String::from_utf8_lossy(&text).trim().to_owned();
            carriers.entry(text).or_default().insert(name.clone());
        }
    }
    let sections = carriers.into_iter().map(|(text, names)| {
        format!("======== {}\n\n{text}\n\n", Vec::from_iter(names).join(", "))
    });
    Ok(sections.collect())
}

fn licence_files(folder: &Path, depth: usize) -> Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().to_uppercase();
        if entry.path().is_dir() {
            if depth > 0 {
                found.extend(licence_files(&entry.path(), depth - 1)?);
            }
        } else if ["LICEN", "NOTICE", "COPYRIGHT"].iter().any(|start| name.starts_with(start)) {
            found.push(entry.path());
        }
    }
    Ok(found)
}
