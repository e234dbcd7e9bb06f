//! What a SQLite replica takes for a very large schema, or one very long value.

use anyhow::Result;
use mvcc_log_bench::scratch;
use mvcc_log_testkit::{Engine, Setup};
use tempfile::TempDir;

use crate::measure::{Goal, in_turns, report, report_bytes};
use crate::replicate_once;

const VALUE_LEN: u64 = 100_000_000;

/// A database whose log has the whole script.
fn logged(script: &str) -> Result<(TempDir, Engine)> {
    let folder = scratch()?;
    let engine = Engine::new(folder.path(), Setup { plain: true, cipher: None });
    engine
        .run(&format!("PRAGMA synchronous = OFF\nPRAGMA mvcc_checkpoint_threshold = -1\n{script}"));
    Ok((folder, engine))
}

/// Each object comes in a transaction of its own.
pub(crate) fn schemas() -> Result<()> {
    type Step = fn(usize) -> String;
    let cases: [(&str, usize, Step); 3] = [
        ("tables", 200, |n| {
            format!(
                "CREATE TABLE t{n}(id INTEGER PRIMARY KEY, a, b)\nINSERT INTO t{n} VALUES(1, 2, 3)\n"
            )
        }),
        ("columns", 100, |n| format!("ALTER TABLE t ADD COLUMN c{n} TEXT\n")),
        ("indexes", 100, |n| format!("CREATE INDEX i{n} ON t(a, b)\n")),
    ];
    for (objects, count, step) in cases {
        let start = "CREATE TABLE t(id INTEGER PRIMARY KEY, a, b)\nINSERT INTO t VALUES(1, 2, 3)\n";
        let with = |count| logged(&(start.to_owned() + &String::from_iter((0..count).map(step))));
        let ((_few, few), (_many, many)) = (with(count)?, with(10 * count)?);
        let run = |engine| Ok(replicate_once(engine)?.on_processor());
        let [many, few] = in_turns(7, [&|| run(&many), &|| run(&few)])?;
        report(
            &format!("{} {objects}", 10 * count),
            many,
            &format!("{count}, in processor time"),
            few,
            Goal::Within(15.0),
        );
    }
    Ok(())
}

pub(crate) fn long_value() -> Result<()> {
    let half = VALUE_LEN / 2;
    for (kind, value) in
        [("BLOB", format!("randomblob({VALUE_LEN})")), ("TEXT", format!("hex(randomblob({half}))"))]
    {
        let (_folder, engine) =
            logged(&format!("CREATE TABLE t(v {kind})\nINSERT INTO t VALUES({value})\n"))?;
        for place in ["log", "file"] {
            let memory = replicate_once(&engine)?.memory();
            report_bytes(
                &format!("memory, {kind} in the {place}"),
                memory,
                "the value",
                VALUE_LEN,
                2.2,
            );
            engine.run("PRAGMA wal_checkpoint(TRUNCATE)\n");
        }
    }
    Ok(())
}
