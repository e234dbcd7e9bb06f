//! Making the engine write.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use clap::Args;
use turso_core::Connection;

use crate::database::{Files, dump, query};

/// Besides SQL, a line may be `.conn NAME`, `.meta KEY [VALUE]`, `.portable on|off`, `.sleep MS`, or `.dump`,
/// which prints what is committed.
#[derive(Args)]
pub(crate) struct Script {
    #[command(flatten)]
    files: Files,
    /// Start connections with portable logging off.
    #[arg(long)]
    plain: bool,
    /// Report a failing statement and go on.
    #[arg(long)]
    keep_going: bool,
}

impl Script {
    pub(crate) fn run(&self) -> Result<()> {
        let database = self.files.open()?;
        let mut current = self.files.connect(&database, !self.plain)?;
        current.execute("PRAGMA journal_mode = 'mvcc'")?;
        let mut named = HashMap::from([("0".to_owned(), current.clone())]);
        let mut reader = None;
        for (number, line) in (1..).zip(std::io::stdin().lines()) {
            let line = line?;
            match line.split_once(' ').unwrap_or((&line, "")) {
                ("" | "--", _) => {}
                (".conn", name) => {
                    current = match named.entry(name.to_owned()) {
                        Entry::Occupied(known) => known.get().clone(),
                        Entry::Vacant(new) => {
                            new.insert(self.files.connect(&database, !self.plain)?).clone()
                        }
                    }
                }
                (".meta", entry) => {
                    let (key, value) = entry
                        .split_once(' ')
                        .map_or((entry, None), |(key, value)| (key, Some(value.to_owned())));
                    current.set_mvcc_log_meta(key.to_owned(), value);
                }
                (".portable", switch) => {
                    current.set_portable_logical_changes_enabled(switch == "on")
                }
                (".dump", _) => dump(match &mut reader {
                    Some(reader) => reader,
                    absent => absent.insert(self.files.connect(&database, false)?),
                })?,
                (".sleep", millis) => std::thread::sleep(Duration::from_millis(millis.parse()?)),
                _ => match query(&current, &line).with_context(|| format!("line {number}")) {
                    Ok(rows) => rows.iter().for_each(|row| println!("{row}")),
                    Err(error) if self.keep_going => eprintln!("{error:#}"),
                    Err(error) => return Err(error),
                },
            }
        }
        Ok(())
    }
}

/// The table is `load(id INTEGER PRIMARY KEY, padding)`, and has to exist.
#[derive(Args)]
pub(crate) struct Load {
    #[command(flatten)]
    files: Files,
    #[arg(long)]
    threads: u64,
    /// Commits of each thread.
    #[arg(long)]
    commits: u64,
    /// Bytes that each commit adds to the log.
    #[arg(long)]
    padding: u64,
}

impl Load {
    /// Each thread keeps rewriting its own rows, so the log grows and the database does not.
    const ROWS_PER_THREAD: u64 = 100;

    pub(crate) fn run(&self) -> Result<()> {
        let database = self.files.open()?;
        let connections: Vec<_> = (0..self.threads)
            .map(|_| self.files.connect(&database, false))
            .collect::<Result<_>>()?;
        std::thread::scope(|scope| {
            let writers: Vec<_> = (0..)
                .zip(&connections)
                .map(|(thread, connection)| scope.spawn(move || self.write(thread, connection)))
                .collect();
            writers
                .into_iter()
                .try_for_each(|writer| writer.join().map_err(|_| anyhow!("a writer panicked"))?)
        })
    }

    fn write(&self, thread: u64, connection: &Arc<Connection>) -> Result<()> {
        for commit in 0..self.commits {
            let id = thread * Self::ROWS_PER_THREAD + commit % Self::ROWS_PER_THREAD;
            let upsert = format!(
                "INSERT OR REPLACE INTO load VALUES({id}, '{commit}' || hex(zeroblob({})))",
                self.padding / 2
            );
            let mut attempts = 0;
            while let Err(error) = ["BEGIN CONCURRENT", &upsert, "COMMIT"]
                .into_iter()
                .try_for_each(|sql| connection.execute(sql))
            {
                attempts += 1;
                anyhow::ensure!(attempts < 100_000, "commit {commit} of thread {thread}: {error}");
                let _no_transaction_open = connection.execute("ROLLBACK");
                std::thread::sleep(Duration::from_millis(1));
            }
            // A checkpoint needs a moment with no transaction open.
            std::thread::sleep(Duration::from_millis(2));
        }
        Ok(())
    }
}
