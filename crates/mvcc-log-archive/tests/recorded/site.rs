use std::fs;
use std::path::{Path, PathBuf};
use std::time::Instant;

use mvcc_log_archive::{
    ArchiveError, Backup, BackupEvent, BackupMode, BackupOptions, BackupReport, Location,
    RestoreOptions, RestoreTo, list, restore,
};
use mvcc_log_cdc::{
    CdcError, ChangeStream, ErrorKind, Position, Source, Start, Step, StreamOptions,
};
use mvcc_log_history::Next;
use mvcc_log_history::archive::is_guard;
use mvcc_log_testkit::simulated::{Call, Checkpoint, Script, Simulation};
use tempfile::TempDir;

/// So many generations of two commits each, and one more commit. Each adds a row to a table that has many.
pub(crate) fn script(checkpoints: &[Checkpoint]) -> Script {
    let mut script = Script::new(
        "CREATE TABLE t(v); WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 200)
         INSERT INTO t SELECT printf('%0200d', i) FROM n",
    );
    for &how in checkpoints {
        add_row(add_row(&mut script)).checkpoint(how);
    }
    add_row(&mut script);
    script
}

pub(crate) fn add_row(script: &mut Script) -> &mut Script {
    script.commit("INSERT INTO t VALUES('new')", |_| {})
}

/// Gives a backup its turns until it is done.
pub(crate) fn backup(
    database: &Path,
    archive: &Path,
    options: &BackupOptions,
    report: impl FnMut(BackupEvent),
) -> Result<BackupReport, ArchiveError> {
    let mut backup = Backup::new(database, &Location::Folder(archive.into()), options, drop)?;
    while backup.turn(Instant::now())? != Next::Done {}
    backup
        .take_events()
        .into_iter()
        .filter(|it| !matches!(it, BackupEvent::Stored { .. }))
        .for_each(report);
    Ok(backup.report())
}

/// A database at work, and its archive.
pub(crate) struct Site {
    pub(crate) engine: Simulation,
    pub(crate) archive: PathBuf,
    pub(crate) options: BackupOptions,
    _folder: TempDir,
}

impl Site {
    pub(crate) fn new(script: &Script) -> Self {
        let folder = tempfile::tempdir().unwrap();
        Self {
            engine: script.start(),
            archive: folder.path().join("archive"),
            options: BackupOptions::new(),
            _folder: folder,
        }
    }

    pub(crate) fn try_back_up(&self) -> Result<BackupReport, ArchiveError> {
        backup(&self.engine.db, &self.archive, &self.options, drop)
    }

    #[track_caller]
    pub(crate) fn back_up(&self) -> BackupReport {
        self.try_back_up().unwrap()
    }

    /// Runs the engine to its end, with a backup before and after each of its system calls.
    pub(crate) fn run_backed_up(self) -> Self {
        let mut site = self;
        site.back_up();
        while site.engine.next_call().is_some() {
            site.engine.advance(1);
            site.back_up();
        }
        site
    }

    /// Runs the engine to its end under one backup, which looks after each call. `before` hears of each.
    pub(crate) fn follow(&mut self, mut before: impl FnMut(Call)) {
        self.options.mode = BackupMode::Follow;
        let mut backup = Backup::new(
            &self.engine.db,
            &Location::Folder(self.archive.clone()),
            &self.options,
            drop,
        )
        .unwrap();
        backup.start(Instant::now()).unwrap();
        while let Some(call) = self.engine.next_call() {
            before(call);
            self.engine.advance(1);
            backup.turn(Instant::now()).unwrap();
        }
        backup.end();
        while backup.turn(Instant::now()).unwrap() != Next::Done {}
    }

    pub(crate) fn breaks(&self) -> usize {
        list(&self.archive).unwrap().spans.len() - 1
    }

    /// The database file and its log as they are now.
    pub(crate) fn live_files(&self) -> [Vec<u8>; 2] {
        files_of(&self.engine.db)
    }
}

fn files_of(database: &Path) -> [Vec<u8>; 2] {
    ["db", "db-log"].map(|extension| fs::read(database.with_extension(extension)).unwrap())
}

/// The restored database file and log, and the position that they are at. A failure has to leave nothing behind.
pub(crate) fn restored(
    archive: &Path,
    to: RestoreTo,
) -> Result<([Vec<u8>; 2], Position), ArchiveError> {
    let (folder, mut options) = (tempfile::tempdir().unwrap(), RestoreOptions::new());
    let out = folder.path().join("app.db");
    options.to = to;
    let report = restore(archive, &out, &options);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), if report.is_ok() { 2 } else { 0 });
    report.map(|report| (files_of(&out), report.position))
}

/// The position of each commit from `start` on.
pub(crate) fn commits(archive: &Path, start: Start) -> Result<Vec<Position>, CdcError> {
    let (mut stream, mut positions) = (
        ChangeStream::open(&Source::open(archive)?, StreamOptions::new().starting(start))?,
        Vec::new(),
    );
    while let Some(step) = stream.next_step()? {
        if let Step::Transaction(transaction) = step {
            positions.push(transaction.position());
        }
    }
    Ok(positions)
}

pub(crate) fn timestamps(positions: &[Position]) -> Vec<u64> {
    positions.iter().map(|position| position.commit_ts().0).collect()
}

pub(crate) fn kind(error: &ArchiveError) -> Option<ErrorKind> {
    if let ArchiveError::Source(error) = error { Some(error.kind()) } else { None }
}

/// The archive's objects but for its guard, in order of name.
pub(crate) fn objects(archive: &Path) -> Vec<PathBuf> {
    let mut files: Vec<_> =
        fs::read_dir(archive).unwrap().map(|file| file.unwrap().path()).collect();
    files.retain(|file| {
        !file.ends_with("writer.lock") && !is_guard(&file.file_name().unwrap().to_string_lossy())
    });
    files.sort();
    files
}
