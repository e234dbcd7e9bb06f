//! What a backup costs its application, and what it and a restore take for a large database.

use std::fs;
use std::io::{Seek, Write};
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use mvcc_log_bench::{APP, scratch, script, workload};
use mvcc_log_testkit::{Engine, Setup};

use crate::large::{database, one_row_and_a_checkpoint};
use crate::measure::{Goal, Usage, in_turns, ours, process, report};

const ROUNDS: usize = 5;
/// 0.9 of the commits per second.
const GOAL: Goal = Goal::Within(1.0 / 0.9);
const GENERATIONS: usize = 500;

/// The engine on the `small` workload with default checkpoints, alone and under `backup -- COMMAND`.
pub(crate) fn overhead() -> Result<()> {
    for (synchronous, scale) in [("OFF", 1.0), ("FULL", 0.25)] {
        let statements = script("small", scale)?;
        let statements =
            Vec::from_iter(statements.lines().filter(|line| !line.starts_with("PRAGMA")));
        let script = format!("PRAGMA synchronous = {synchronous}\n{}\n", statements.join("\n"));
        let run = |is_backed_up: bool| {
            let folder = scratch()?;
            let engine = Engine::new(folder.path(), Setup { plain: true, cipher: None });
            if is_backed_up {
                run_under_backup(&engine, &folder.path().join("archive"), &script)
            } else {
                feed(engine.command("run").arg("--plain"), &script)
            }
        };
        let [us, alone] = in_turns(ROUNDS, [&|| run(true), &|| run(false)])?;
        report(
            &format!("backup, synchronous {synchronous}"),
            us,
            "the application alone",
            alone,
            GOAL,
        );
    }
    Ok(())
}

/// Stock Turso runs the script under `backup -- COMMAND`.
pub(crate) fn run_under_backup(engine: &Engine, archive: &Path, script: &str) -> Result<Usage> {
    let (application, mut backup) = (engine.command("run"), ours("backup"));
    backup.arg(&engine.db).arg(archive).arg("--");
    feed(backup.arg(application.get_program()).args(application.get_args()).arg("--plain"), script)
}

fn feed(command: &mut Command, input: &str) -> Result<Usage> {
    let mut file = tempfile::tempfile()?;
    file.write_all(input.as_bytes())?;
    file.rewind()?;
    process(command.stdin(file))
}

/// A first backup of 1 GB, one after a missed checkpoint, and a restore many generations later, against `cp` and `sync`.
pub(crate) fn large() -> Result<()> {
    let (folder, engine) = database(1000, 0)?;
    let archive = folder.path().join("archive");
    let copy = || {
        let out = scratch()?;
        let shell = ["-c", r#"cp "$0" "$1" && sync "$1""#];
        process(Command::new("sh").args(shell).arg(&engine.db).arg(out.path().join("out.db")))
    };
    let back_up = || process(ours("backup").arg(&engine.db).arg(&archive));
    fs::File::open(&engine.db)?.sync_all()?;
    let peer = copy()?;
    report("first backup, 1 GB", back_up()?, "cp and sync", peer, Goal::None);
    engine.run(&one_row_and_a_checkpoint(1));
    report("after a missed checkpoint", back_up()?, "cp and sync", peer, Goal::None);

    // Each changes 100 rows all over the file.
    let generation = |number: usize| {
        let ids = (0..100).map(|row| ((number * 100 + row) * 7919 % 1_000_000 + 1).to_string());
        let ids = Vec::from_iter(ids).join(", ");
        let rest = one_row_and_a_checkpoint(number + 2);
        format!("UPDATE large SET body = randomblob(1000) WHERE id IN ({ids})\n{rest}")
    };
    run_under_backup(&engine, &archive, &String::from_iter((0..GENERATIONS).map(generation)))?;
    let restore = || process(ours("restore").arg(&archive).arg(scratch()?.path().join("out.db")));
    let [us, peer] = in_turns(ROUNDS, [&restore, &copy])?;
    report(
        &format!("restore, {GENERATIONS} generations"),
        us,
        "cp and sync",
        peer,
        Goal::Within(2.0),
    );
    Ok(())
}

/// First backups with an archive key and without: of the `app` workload's log, and of pages that do not compress.
pub(crate) fn sealed() -> Result<()> {
    let (_folder, large) = database(200, 0)?;
    for (name, engine) in [(APP, workload(APP, None)?), ("200 MB", large)] {
        let back_up = |key: &str| {
            let mut backup = ours("backup");
            backup.arg(&engine.db).env("MVCC_LOG_ARCHIVE_KEY", key);
            process(backup.arg(scratch()?.path().join("archive"))).map(Usage::on_processor)
        };
        let [us, clear] = in_turns(15, [&|| back_up(&"1".repeat(64)), &|| back_up("")])?;
        report(
            &format!("sealed, processor, {name}"),
            us,
            "a clear backup",
            clear,
            Goal::Within(1.1),
        );
    }
    Ok(())
}
