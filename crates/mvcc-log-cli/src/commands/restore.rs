use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use mvcc_log_archive::{Follower, RestoreOptions, RestoreTo, exists, is_blank, restore};

use super::archive::repeat_until;
use super::backup::describe_kept;
use crate::args::{KeyArgs, PointArgs, Until};
use crate::exit::Exit;
use crate::progress::Bar;
use crate::times::format_time;
use crate::{output, signals};

const EXAMPLES: &str = "\
Examples:
  mvcc-log restore s3://bucket/app app.db
  mvcc-log restore backups/app then.db --at '2026-03-01 14:05'
  mvcc-log restore backups/app app.db --before \"$position\" --force
  mvcc-log restore s3://bucket/app spare.db --follow";

/// Write a database that its engine opens, as it was at any commit in an archive.
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Restore {
    /// A folder, or s3://BUCKET/PREFIX, gs://… or az://… with that cloud's usual variables.
    archive: PathBuf,
    /// The database to write. It appears whole or not at all, with its log beside it.
    out: PathBuf,
    #[command(flatten)]
    point: PointArgs,
    /// Keep running, and keep OUT up to date. It waits while a program has OUT open.
    #[arg(long, short, conflicts_with_all = ["point", "if_missing", "if_archived", "dry_run", "json"])]
    follow: bool,
    /// Do nothing if OUT exists.
    #[arg(long, conflicts_with = "force")]
    if_missing: bool,
    /// Do nothing if there is no archive yet, as before an application's very first start.
    #[arg(long)]
    if_archived: bool,
    /// Replace OUT if it exists, with its log and its WAL. If it has commits that the archive lacks, it is kept beside.
    #[arg(long)]
    force: bool,
    /// Say which commit would be reached, and write nothing.
    #[arg(long)]
    dry_run: bool,
    /// Print one JSON object.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    key: KeyArgs,
}

impl Restore {
    pub(crate) fn run(self) -> Result<Exit> {
        if self.if_missing && self.out.is_file() && !is_blank(&self.out) {
            output::note(format!("{} exists, so nothing was restored", self.out.display()));
            return Ok(Exit::Done);
        }
        if self.if_archived && !exists(&self.archive)? {
            let archive = self.archive.display();
            output::note(format!("{archive} has no archive yet, so nothing was restored"));
            return Ok(Exit::Done);
        }
        let mut options = RestoreOptions::new();
        options.to = match self.point.until() {
            Some(Until::Position(position)) => RestoreTo::After(position),
            Some(Until::Time(time)) => RestoreTo::Time(time),
            None => self.point.before.map_or(RestoreTo::Latest, RestoreTo::Before),
        };
        (options.overwrite, options.dry_run) = (self.force, self.dry_run);
        options.reading.reader = self.key.reader()?;
        options.archive_key = self.key.archive.key()?;
        signals::stop_gently(&options.reading.stop)?;
        if self.follow {
            return self.follow(&options);
        }
        let bar = Bar::of_stream(&options.reading);
        let report = restore(&self.archive, &self.out, &options)?;
        drop(bar);
        if report.is_behind {
            output::warn(
                "the archive has later changes, but its backup has not stored all of their pages",
            );
        }
        if let Some(kept) = &report.kept {
            output::warn(format!(
                "{} may have had commits that the archive lacks, so its files are kept in {}",
                self.out.display(),
                kept.display()
            ));
        }
        let (position, time) = (report.position, report.time.map(format_time));
        let fields = serde_json::json!({
            "commit_ts": position.commit_ts().0,
            "position": position.to_string(),
            "time": time,
            "kept": report.kept.as_ref().map(|kept| kept.display().to_string()),
            "dry_run": self.dry_run,
        });
        let line = format!(
            "{} {} to commit {}{}, position {position}",
            if self.dry_run { "would restore" } else { "restored" },
            self.out.display(),
            position.commit_ts(),
            time.map(|time| format!(" of {time}")).unwrap_or_default(),
        );
        output::print_report(self.json, fields, [line])?;
        Ok(Exit::Done)
    }

    fn follow(&self, options: &RestoreOptions) -> Result<Exit> {
        let mut follower = Follower::open(&self.archive, &self.out, options)?;
        let (out, mut reached) = (self.out.display(), None);
        repeat_until(&options.reading.stop, |now| {
            let outcome = follower.turn(now);
            follower.take_kept().iter().for_each(|kept| output::warn(describe_kept(kept)));
            if let Some(position) = outcome?
                && reached.replace(position).is_none()
            {
                output::note(format!("{out} is at commit {}; following", position.commit_ts()));
            }
            Ok(())
        })?;
        if let Some(last) = reached {
            output::note(format!("{out} is at commit {}, position {last}", last.commit_ts()));
        }
        Ok(Exit::Done)
    }
}
