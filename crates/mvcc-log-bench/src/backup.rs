//! What a backup costs its application, and what it and a restore take for a large database.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use mvcc_log_testkit::{Engine, Setup};

use crate::large::database;
use crate::measure::{Goal, in_turns, ours, process, report};

const ROUNDS: usize = 5;
/// 0.9 of the commits per second.
const GOAL: Goal = Goal::Within(1.0 / 0.9);

/// The engine on the `small` workload with default checkpoints, alone and under `backup -- COMMAND`.
pub(crate) fn overhead() -> Result<()> {
    fs::create_dir_all(mvcc_log_bench::data_folder())?;
    let scripts = tempfile::tempdir_in(mvcc_log_bench::data_folder())?;
    for (synchronous, scale) in [("OFF", "1"), ("FULL", "0.25")] {
        let printed = Command::new("python3")
            .arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("workload.py"))
            .args(["small", scale])
            .output()?;
        let statements = String::from_utf8(printed.stdout)?;
        let statements = statements
            .lines()
            .filter(|line| !line.starts_with("PRAGMA"))
            .collect::<Vec<_>>()
            .join("\n");
        let script = scripts.path().join(synchronous);
        fs::write(&script, format!("PRAGMA synchronous = {synchronous}\n{statements}\n"))?;
        let run = |is_backed_up: bool| {
            let folder = tempfile::tempdir_in(scripts.path())?;
            let engine = Engine::new(folder.path(), Setup { plain: true, cipher: None });
            let mut application = engine.command("run");
            application.arg("--plain");
            let mut command =
                if is_backed_up { under_backup(&engine, &application) } else { application };
            process(command.stdin(File::open(&script)?))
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

fn under_backup(engine: &Engine, application: &Command) -> Command {
    let mut backup = ours("backup");
    backup.arg(&engine.db).arg(engine.db.with_extension("archive")).arg("--");
    backup.arg(application.get_program()).args(application.get_args());
    backup
}

/// A first backup of 1 GB, one after a missed checkpoint, and a restore, each against `cp` and `sync`.
pub(crate) fn large() -> Result<()> {
    let (folder, engine) = database(1000, 0)?;
    let (archive, out) = (folder.path().join("archive"), folder.path().join("out.db"));
    let copy = || {
        process(
            Command::new("sh")
                .args(["-c", r#"cp "$0" "$1" && sync "$1""#])
                .arg(&engine.db)
                .arg(&out),
        )
    };
    let back_up = || process(ours("backup").arg(&engine.db).arg(&archive));
    let peer = copy()?;
    report("first backup, 1 GB", back_up()?, "cp and sync", peer, Goal::None);
    engine.run("INSERT INTO hot VALUES(1, 1)\nPRAGMA wal_checkpoint(TRUNCATE)\n");
    report("after a missed checkpoint", back_up()?, "cp and sync", peer, Goal::None);
    fs::remove_file(&out)?;
    report(
        "restore, 1 GB",
        process(ours("restore").arg(&archive).arg(&out))?,
        "cp and sync",
        peer,
        Goal::None,
    );
    Ok(())
}
