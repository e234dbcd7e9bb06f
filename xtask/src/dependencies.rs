//! What each crate may depend on, and under which licences.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use spdx::{Expression, ParseMode};

use crate::shell::{cargo, output};

const PREFIX: &str = "mvcc-log-";
const SQL_PARSER: &[&str] = &["turso_parser"];
const ENGINE: &[&str] = &["turso_core", "turso_sync_engine"];
const DRIVERS: &[&str] = &["rusqlite", "postgres", "tokio-postgres", "async-nats", "tokio"];

/// Each crate, the workspace crates that it may reach, and the outside ones that it may not.
const RULES: &[(&str, &str, &[&[&str]])] = &[
    ("format", "", &[SQL_PARSER, ENGINE, DRIVERS]),
    ("crypto", "", &[SQL_PARSER, ENGINE, DRIVERS]),
    ("writer", "format crypto", &[SQL_PARSER, ENGINE, DRIVERS]),
    ("reader", "format crypto", &[SQL_PARSER, ENGINE, DRIVERS]),
    ("history", "format crypto reader", &[SQL_PARSER, ENGINE, DRIVERS]),
    ("cdc", "format crypto reader history", &[ENGINE, DRIVERS]),
    ("archive", "format crypto reader history cdc writer", &[ENGINE, DRIVERS]),
    ("ledger", "", &[SQL_PARSER, ENGINE]),
    ("replicate", "format crypto reader history cdc ledger", &[ENGINE]),
    ("turso", "format crypto reader history cdc writer archive", &[DRIVERS]),
    ("cli", "format crypto reader history cdc writer archive ledger replicate", &[ENGINE]),
];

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

/// One line for the crate and each of its dependencies, direct or not, leaving out those of tests.
fn tree(name: &str, format: &str) -> Result<String> {
    output(
        cargo("tree --locked --all-features --edges normal,build --prefix none --format").args([
            format,
            "--package",
            &format!("{PREFIX}{name}"),
        ]),
    )
}

pub(crate) fn check_layers() -> Result<()> {
    let mut breaches = BTreeSet::new();
    for &(name, allowed, forbidden) in RULES {
        for reached in tree(name, "{p}")?.lines().filter_map(|line| line.split(' ').next()) {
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
            tree(name, "{l}|{p}")?.lines().filter_map(|line| line.split_once('|'))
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
