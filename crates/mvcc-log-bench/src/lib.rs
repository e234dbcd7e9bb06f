//! The benchmark workloads, as the real engine wrote them.

pub mod frames;

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, anyhow};
use mvcc_log_reader::format::{
    CommitTs, FrameHeader, LogHeader, Op, OpBody, Position, Salt, TableId, Trailer, Version,
};
use mvcc_log_testkit::{Engine, Setup, logs};
use mvcc_log_writer::{Commit, FrameEncoder, KeyLayout, SchemaContext, TableInfo};

/// A shop with five tables, indexes, text keys, JSON and several scripts.
pub const APP: &str = "app";
/// Ten times as many of its transactions.
pub const LARGE_APP: &str = "app-tenfold";
/// One-row transactions, and transactions of a thousand inserts, both on one table.
pub const WORKLOADS: [&str; 2] = ["small", "bulk"];

/// The engine on a workload's files, which are written on first use and kept under `target/`.
pub fn workload(name: &str, cipher: Option<&'static str>) -> Result<Engine> {
    let (kind, scale) = if name == LARGE_APP { (APP, 10.0) } else { (name, 1.0) };
    cached(
        &format!("{name}-{}", cipher.unwrap_or("clear")),
        Setup { plain: false, cipher },
        |engine| engine.try_run(&script(kind, scale)?).map(drop).map_err(|fault| anyhow!(fault)),
    )
}

/// A workload's statements, one a line, after some that set the engine up.
pub fn script(name: &str, scale: f64) -> Result<String> {
    let program = Path::new(env!("CARGO_MANIFEST_DIR")).join("workload.py");
    let printed = Command::new("python3").arg(program).args([name, &scale.to_string()]).output();
    Ok(String::from_utf8(printed.context("python3 is needed")?.stdout)?)
}

/// A new folder beside the workloads.
pub fn scratch() -> Result<tempfile::TempDir> {
    fs::create_dir_all(data_folder())?;
    Ok(tempfile::tempdir_in(data_folder())?)
}

/// A workload's transactions ten times over, each time on rowids of their own. Our writer makes this one.
pub fn tenfold(name: &str) -> Result<Engine> {
    let once = workload(name, None)?;
    cached(&format!("{name}-tenfold"), Setup::default(), |engine| {
        fs::copy(&once.db, &engine.db)?;
        let log = fs::read(once.log())?;
        let (transactions, mut out) =
            (transactions(&log)?, BufWriter::new(File::create(engine.log())?));
        let (mut encoder, mut commit, mut at) =
            (FrameEncoder::new(None), Commit::portable(CommitTs(0)), Position::start(Salt(1)));
        out.write_all(&LogHeader::new(Version::V3, at.salt).encode())?;
        let rounds = (0..10).flat_map(|round| {
            transactions.iter().skip(usize::from(round > 0)).map(move |ops| (round, ops))
        });
        for (ts, (round, ops)) in (1..).zip(rounds) {
            let moved = ops.iter().map(|&op| {
                let mut op = op;
                if let OpBody::UpsertRow { rowid, .. } | OpBody::DeleteRow { rowid } = &mut op.body
                {
                    rowid.0 += round * 1_000_000;
                    op.extension = &[];
                }
                op
            });
            fill(&mut commit, CommitTs(ts), moved)?;
            let frame = encoder.encode(&commit, &Orders, at)?;
            out.write_all(frame.bytes)?;
            at = frame.end;
        }
        Ok(out.flush()?)
    })
}

/// The ops of each frame of an unencrypted log.
pub fn transactions(log: &[u8]) -> Result<Vec<Vec<Op<'_>>>> {
    let ops = |frame: std::ops::Range<usize>| {
        let header = FrameHeader::parse(&log[frame.clone()])?.context("a whole frame")?;
        let mut rest =
            &log[frame.end - Trailer::LEN - header.payload_len as usize..frame.end - Trailer::LEN];
        (0..header.op_count)
            .map(|_| Ok(Op::parse(rest).inspect(|(_, after)| rest = after)?.0))
            .collect()
    };
    logs::frames(log, 0).into_iter().map(ops).collect()
}

/// Starts `commit` anew with these ops and the workloads' metadata.
#[inline]
fn fill<'a>(
    commit: &mut Commit,
    commit_ts: CommitTs,
    mut ops: impl Iterator<Item = Op<'a>>,
) -> Result<()> {
    commit.restart(commit_ts);
    commit.set_meta("client", "bench");
    Ok(ops.try_for_each(|op| commit.push(op))?)
}

/// The workloads' schema.
struct Orders;

impl SchemaContext for Orders {
    fn table(&self, _: TableId) -> Option<TableInfo<'_>> {
        Some(TableInfo::new("orders", KeyLayout::RowidAlias))
    }
}

/// Where the workloads are kept, and scratch files go: on a real disk, which the temporary folder may not be.
fn data_folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../target/bench-data")
}

fn cached(name: &str, setup: Setup, make: impl FnOnce(&Engine) -> Result<()>) -> Result<Engine> {
    let folder = data_folder().join(name);
    if !folder.exists() {
        eprintln!("writing the {name} workload");
        let scratch = scratch()?;
        make(&Engine::new(scratch.path(), setup))?;
        fs::rename(scratch.keep(), &folder)?;
    }
    Ok(Engine::new(&folder, setup))
}
