//! What each crate may depend on, and under which licences.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use spdx::{Expression, ParseMode};

use crate::shell::{cargo, output};

const PREFIX: &str = "mvcc-log-";
const SQL_PARSER: &[&str] = &["turso_parser"];
const ENGINE: &[&str] = &["turso_core", "turso_sync_engine"];
const DRIVERS: &[&str] =
    &["rusqlite", "postgres", "tokio-postgres", "async-nats", "rdkafka", "tokio"];

/// Each published crate, the workspace crates that it may reach, and the outside ones that it may not.
const RULES: &[(&str, &str, &[&[&str]])] = &[
    ("format", "", &[SQL_PARSER, ENGINE, DRIVERS]),
    ("crypto", "", &[SQL_PARSER, ENGINE, DRIVERS]),
    ("writer", "format crypto", &[SQL_PARSER, ENGINE, DRIVERS]),
    ("reader", "format crypto", &[SQL_PARSER, ENGINE, DRIVERS]),
    ("store", "format crypto reader", &[SQL_PARSER, ENGINE, DRIVERS]),
    ("history", "format crypto reader writer store", &[SQL_PARSER, ENGINE, DRIVERS]),
    ("cdc", "format crypto reader writer store history", &[ENGINE, DRIVERS]),
    ("archive", "format crypto reader store history cdc writer", &[ENGINE, DRIVERS]),
    ("ledger", "", &[SQL_PARSER, ENGINE]),
    ("query", "format crypto reader writer store history cdc", &[ENGINE]),
    ("replicate", "format crypto reader writer store history cdc ledger", &[ENGINE]),
    (
        "service",
        "format crypto reader store history cdc writer archive ledger replicate",
        &[ENGINE],
    ),
    ("turso", "format crypto reader store history cdc writer archive", &[DRIVERS]),
    (
        "cli",
        "format crypto reader store history cdc writer archive ledger query replicate service",
        &[ENGINE],
    ),
];

/// These may reach the async runtime, but only when their feature `s3` is asked for.
const WITH_S3: &[&str] = &["store", "history", "cdc", "archive"];

const PERMISSIVE: &[&str] = &[
    "0BSD",
    "Apache-2.0",
    "BSD-2-Clause",
    "BSD-3-Clause",
    "BSL-1.0",
    "CC0-1.0",
    "CDLA-Permissive-2.0",
    "ISC",
    "MIT",
    "MIT-0",
    "Unicode-3.0",
    "Unlicense",
    "Zlib",
];

/// Packages that have a licence file instead of an expression, and what that file is.
const BY_FILE: &[(&str, &str)] = &[("cfg_block v0.1.1", "Apache-2.0")];

pub(crate) fn published_crates() -> impl Iterator<Item = String> {
    RULES.iter().map(|(name, ..)| format!("{PREFIX}{name}"))
}

/// One line for the crate and each of its dependencies, direct or not, leaving out those of tests.
fn tree(name: &str, features: &str, format: &str) -> Result<String> {
    let tree = "tree --locked --edges normal,build --prefix none";
    output(&mut cargo(&format!("{tree} {features} --format {format} --package {PREFIX}{name}")))
}

fn reach(name: &str, features: &str) -> Result<BTreeSet<String>> {
    let tree = tree(name, features, "{p}")?;
    Ok(tree.lines().filter_map(|line| line.split(' ').next()).map(str::to_owned).collect())
}

pub(crate) fn check_layers() -> Result<()> {
    let mut breaches = BTreeSet::new();
    for &(name, allowed, forbidden) in RULES {
        let (by_default, at_most) = (reach(name, "--features=")?, reach(name, "--all-features")?);
        for reached in at_most.iter().map(String::as_str) {
            if reached == "tokio" && WITH_S3.contains(&name) && !by_default.contains(reached) {
                continue;
            }
            let is_allowed = match reached.strip_prefix(PREFIX) {
                Some(ours) => ours == name || allowed.split(' ').any(|allowed| allowed == ours),
                None => !forbidden.concat().contains(&reached),
            };
            breaches.extend((!is_allowed).then(|| format!("{PREFIX}{name} depends on {reached}")));
        }
    }
    ensure!(breaches.is_empty(), "against docs/architecture.md: {breaches:#?}");
    Ok(())
}

pub(crate) fn check_licences() -> Result<()> {
    let mut refused = BTreeSet::new();
    for &(name, ..) in RULES {
        for (licence, package) in
            tree(name, "--all-features", "{l}|{p}")?.lines().filter_map(|line| line.split_once('|'))
        {
            let licence = BY_FILE
                .iter()
                .find(|(known, _)| package.starts_with(known))
                .map_or(licence, |(_, licence)| licence);
            let is_permissive =
                Expression::parse_mode(licence, ParseMode::LAX).is_ok_and(|expression| {
                    expression.evaluate(|term| {
                        term.license.id().is_some_and(|id| PERMISSIVE.contains(&id.name))
                    })
                });
            refused.extend((!is_permissive).then(|| format!("{package}: {licence:?}")));
        }
    }
    ensure!(refused.is_empty(), "licences that are not on the list: {refused:#?}");
    Ok(())
}
