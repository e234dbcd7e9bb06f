//! Runs the fuzz targets, starting from the fixtures.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use crate::shell::{cargo, root, run as execute};

const TARGETS: &[&str] = &[
    "frames",
    "records",
    "metadata",
    "database",
    "archive",
    "segments",
    "positions",
    "receipts",
    "wal_mode",
    "page_frames",
];
const RECEIPT: &str = concat!(
    r#"{"operation_id":"o","idempotency":{"key":"k","command_digest":"d"},"shard_id":"s","incarnation":1,"#,
    r#""authority_epoch":7,"commit_sequence":1,"committed_at":5}"#,
    "\n",
    r#"{"transaction_id":"t","compatibility":{"binding":{"shard_id":"s","incarnation":1,"authority_epoch":7},"#,
    r#""durability":"full","priority":"foreground"},"opened_at":4}"#,
);
const TABLE: &str = "CREATE TABLE t (a INT DEFAULT -1.5 UNIQUE, b TEXT DEFAULT x'00' COLLATE nocase, c AS (a), PRIMARY KEY ('b' DESC))";

pub(crate) fn run(targets: &[String], seconds: u64) -> Result<()> {
    let all: Vec<String> = TARGETS.iter().map(|&target| target.into()).collect();
    for target in if targets.is_empty() { &all } else { targets } {
        let corpus = root().join("crates/fuzz/corpus").join(target);
        let seeds = seeds(target)?;
        fs::create_dir_all(&corpus)?;
        for (number, seed) in seeds.iter().enumerate() {
            fs::write(corpus.join(format!("seed-{number}")), seed)?;
        }
        // There is next to no unsafe code for a sanitizer to watch, and without one stable Rust will do.
        let limits =
            format!("-max_total_time={seconds} -timeout=20 -rss_limit_mb=1024 -max_len=60000");
        execute(&mut cargo(&format!(
            "fuzz run --fuzz-dir crates/fuzz --sanitizer none --codegen-units 16 {target} -- {limits}"
        )))?;
    }
    Ok(())
}

fn seeds(target: &str) -> Result<Vec<Vec<u8>>> {
    let fixtures = files(&root().join("crates/mvcc-log-testkit/fixtures"))?;
    let named = |name: &'static str| fixtures.iter().filter(move |path| path.ends_with(name));
    Ok(match target {
        "frames" => named("app.db-log").map(fs::read).collect::<Result<_, _>>()?,
        "records" => vec![
            TABLE.into(),
            b"\x00\x02\xfe\xff\xff\xff\x07\x01\x03\x01\x11\x05hi\x02\x18\x02".into(),
            b"\x03\x01\x11\x05hi".into(),
        ],
        "metadata" => vec![
            b"\x08\x7f\x10\x02\x62\x01t\x6a\x04\x08\x03\x10\x00\x72\x04\x08\x00\x10\x00".into(),
            b"\x12\x02\x02\x09\x18\x02".into(),
        ],
        "database" => {
            let with_wal = |db: &PathBuf| {
                Ok([fs::read(db)?, fs::read(db.with_extension("db-wal")).unwrap_or_default()]
                    .concat())
            };
            named("app.db").map(with_wal).collect::<Result<_>>()?
        }
        "archive" => {
            let parts = files(&root().join("crates/mvcc-log-archive/tests/fixtures/plain"))?;
            (0..)
                .zip(parts)
                .map(|(choice, path)| Ok([vec![choice], fs::read(path)?].concat()))
                .collect::<Result<_>>()?
        }
        "wal_mode" => {
            let parts = files(&root().join("crates/mvcc-log-archive/tests/fixtures/wal"))?;
            vec![parts.iter().map(fs::read).collect::<Result<Vec<_>, _>>()?.concat()]
        }
        "page_frames" => vec![b"\x01\x00\x00\xfe\xff\xff\xff\x08\x02\x02\x16\x10\x09hi\x0a".into()],
        "segments" => (0..16).map(|choice| vec![choice, 90, 0, 2]).collect(),
        "positions" => {
            vec![
                "1-a00fd5527635d510-6f6-9e91a144-0-c-x".into(),
                "1-x-x-x-0-0-1f".into(),
                "2-x-x-x-5-5-1f-2".into(),
                "2-x-x-x-5-5-1f-ffffffffffffffff-9e91a144".into(),
            ]
        }
        "receipts" => vec![RECEIPT.into()],
        other => bail!("no target {other}; choose from {TARGETS:?}"),
    })
}

/// Every file below a folder, in order of path.
fn files(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        found.extend(if path.is_dir() { files(&path)? } else { vec![path] });
    }
    found.sort();
    Ok(found)
}
