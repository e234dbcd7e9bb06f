use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::{fs, io};

use mvcc_log_archive::{PruneOptions, prune};
use mvcc_log_format::{Op, OpBody, Rowid};
use mvcc_log_history::archive::Archive;
use mvcc_log_history::{Next, Source};
use mvcc_log_reader::ReadAt;
use mvcc_log_replicate::{
    Event, HEARTBEAT, Replica, ReplicateOptions, SqliteTarget, Target, TargetState,
};
use mvcc_log_store::{Folder, Listed, Short, Store};
use mvcc_log_testkit::Contents;
use mvcc_log_testkit::simulated::{Call, Checkpoint, Script};
use mvcc_log_testkit::synthetic::TABLE;

use crate::{Site, add_row, ms, rows, script};

type Job = Replica<Box<SqliteTarget>, fn(Event)>;

/// A folder that notes what it is asked for.
#[derive(Debug)]
struct Counting(Folder, Mutex<Vec<&'static str>>);

impl Counting {
    fn over(folder: &Path) -> Arc<Self> {
        Arc::new(Self(Folder::at(folder), Mutex::default()))
    }

    fn note<T>(&self, request: &'static str, answer: T) -> T {
        self.1.lock().unwrap().push(request);
        answer
    }

    fn take(&self) -> Vec<&'static str> {
        std::mem::take(&mut self.1.lock().unwrap())
    }
}

impl Store for Counting {
    fn location(&self) -> &Path {
        self.0.location()
    }

    fn list_after(&self, name: &str) -> io::Result<Vec<Listed>> {
        self.note(if name.is_empty() { "list" } else { "list the end" }, self.0.list_after(name))
    }

    fn has(&self, name: &str) -> io::Result<bool> {
        self.note("has", self.0.has(name))
    }

    fn open(&self, name: &str) -> io::Result<Arc<dyn ReadAt>> {
        self.note("open", self.0.open(name))
    }

    fn create(&self, _: &str, _: &dyn ReadAt) -> io::Result<()> {
        unreachable!("a reader stores nothing")
    }

    fn replace(&self, _: &str, _: &dyn ReadAt) -> io::Result<()> {
        unreachable!("a reader stores nothing")
    }

    fn read_short(&self, name: &str) -> io::Result<Option<Short>> {
        self.note("read a note", self.0.read_short(name))
    }

    fn delete(&self, _: &[String]) -> io::Result<()> {
        unreachable!("a reader removes nothing")
    }
}

impl Site {
    fn replica(&self) -> PathBuf {
        self.folder.path().join("replica.db")
    }

    fn job(&self, archive: Archive, options: &ReplicateOptions) -> Job {
        let target = Box::new(SqliteTarget::new(self.replica()));
        Job::new(Source::of_archive(archive), target, options, |event| println!("{event}")).unwrap()
    }

    /// A target that the backup feeds, and what it asks of the store.
    fn fed(&self, options: &ReplicateOptions) -> (Job, Arc<Counting>) {
        let store = Counting::over(&self.archive);
        let job = self.job(self.backup.archive().through(store.clone()), options);
        (job.fed_by_backup(&self.engine.db, 1.0), store)
    }

    fn catch_up(&self, job: &mut Job) {
        job.wake();
        while !job.is_caught_up() {
            job.turn(self.now).unwrap();
        }
    }

    fn rows(&self) -> usize {
        Contents::of_sqlite(&self.replica()).tables["t"].len()
    }

    fn state(&self) -> TargetState {
        SqliteTarget::new(self.replica()).state().unwrap().unwrap()
    }
}

#[test]
fn a_commit_costs_a_fed_target_its_own_segment_and_no_listing_or_page() {
    let mut script = script();
    for rowid in 1..=20 {
        add_row(&mut script, rowid, if rowid <= 10 { 100_000 } else { 1 });
    }
    for has_old_rows in [false, true] {
        let (mut site, mut options) = (Site::new(&script, |_| {}), ReplicateOptions::new());
        options.stream.before_images = has_old_rows;
        (0..10).for_each(|_| site.commit());
        let (mut job, store) = site.fed(&options);
        assert_eq!((job.turn(site.now).unwrap(), store.take()), (Next::WhenWoken, vec![]));
        site.catch_up(&mut job);
        store.take();
        for rows in 11..=20 {
            site.commit();
            // The stream outlasts the connection.
            if rows % 3 == 0 {
                job.disconnect();
            }
            site.catch_up(&mut job);
            assert_eq!((store.take(), site.rows(), job.rows()), (vec!["open"], rows, rows as u64));
        }
    }
}

#[test]
fn a_fed_target_goes_on_across_checkpoints_and_merges_whatever_it_has_let_go_of() {
    let mut script = script();
    for rowid in 1..=40 {
        add_row(&mut script, rowid, 1).checkpoint(Checkpoint::Whole);
    }
    let mut site = Site::new(&script, |_| {});
    let ((mut job, _), mut random) =
        (site.fed(&ReplicateOptions::new()), fastrand::Rng::with_seed(1));
    while site.engine.next_call().is_some() {
        site.engine.advance(1);
        site.turn_after(ms(400));
        site.backup.chores().unwrap().keep_up(site.now);
        match random.u8(..40) {
            0 => job.disconnect(),
            1 => job.close_stream(),
            2..8 => site.catch_up(&mut job),
            _ => {}
        }
    }
    site.catch_up(&mut job);
    assert!(fs::read_dir(&site.archive).unwrap().count() < 40, "nothing was merged");
    assert_eq!((site.rows(), job.rows()), (40, 40));
}

#[test]
fn old_rows_take_the_pages_once_even_if_the_first_base_is_pruned_before_they_are_needed() {
    let mut script = Script::new("CREATE TABLE t(v); INSERT INTO t VALUES(1), (2), (3)");
    (4..=6).for_each(|rowid| _ = add_row(&mut script, rowid, 1).checkpoint(Checkpoint::Whole));
    for rowid in 1..=3 {
        let delete = Op::new(TABLE, OpBody::DeleteRow { rowid: Rowid(rowid) });
        let sql = format!("DELETE FROM t WHERE rowid = {rowid}");
        script.commit(&sql, |commit| commit.push(delete).unwrap()).checkpoint(Checkpoint::Whole);
    }
    let mut site = Site::new(&script, |options| options.archive.rebase_percent = Some(0));
    let mut options = ReplicateOptions::new();
    options.stream.before_images = true;
    let (mut job, store) = site.fed(&options);
    site.catch_up(&mut job);
    job.close_stream();
    for commits in 1..=6 {
        store.take();
        let segments = site.backup.archive().refresh().unwrap().last_segment;
        site.commit();
        site.catch_up(&mut job);
        // A snapshot would add rows.
        assert_eq!(job.rows(), 3 + commits);
        if commits > 4 {
            assert_eq!(site.backup.archive().index().unwrap().last_segment, segments + 1);
            assert_eq!(store.take(), ["open"]);
        }
        while site.engine.next_call().is_some_and(|call| call != Call::Append) {
            site.engine.advance(1);
            site.turn_after(ms(400));
        }
        site.catch_up(&mut job);
        if commits == 3 {
            let mut keeping = PruneOptions::new();
            keeping.before = job.summary().position;
            assert_eq!(prune(&site.archive, &keeping).unwrap().generations, 2);
        }
    }
}

#[test]
fn an_idle_target_reports_without_reading_and_records_its_backups_failure() {
    let mut site = Site::new(&rows(1), |_| {});
    site.commit();
    let (mut job, store) = site.fed(&ReplicateOptions::new());
    site.catch_up(&mut job);
    job.close_stream();
    store.take();
    assert_eq!(job.turn(site.now + ms(1000)).unwrap(), Next::In(HEARTBEAT - ms(1000)));
    job.set_heartbeat(ms(60_000));
    assert_eq!(job.turn(site.now + HEARTBEAT).unwrap(), Next::In(ms(60_000)));
    assert_eq!(site.state().heartbeat.unwrap().interval, 60);

    for failure in [Some("the disk is full".to_owned()), None] {
        job.set_backup_failure(failure.clone());
        job.turn(site.now + HEARTBEAT).unwrap();
        assert_eq!(site.state().last_error, failure);
    }
    assert!(store.take().is_empty());
}

#[test]
fn a_replica_that_is_deleted_under_a_kept_connection_is_noticed_at_the_next_heartbeat() {
    let mut site = Site::new(&rows(2), |_| {});
    site.commit();
    let (mut job, _) = site.fed(&ReplicateOptions::new());
    site.catch_up(&mut job);
    fs::remove_file(site.replica()).unwrap();
    site.commit();
    job.wake();
    assert_eq!(job.turn(site.now + HEARTBEAT).unwrap(), Next::Done);
}

#[test]
fn a_follower_in_another_process_never_lists_the_whole_archive_for_a_commit() {
    let mut site = Site::new(&rows(20), |_| {});
    let (store, mut options) = (Counting::over(&site.archive), ReplicateOptions::new());
    let stream = &mut options.stream;
    (stream.follow, stream.never_waits, stream.poll) = (true, true, Some(ms(0)));
    let mut job = site.job(Archive::in_store(store.clone()), &options);
    // The first turn ends with the snapshot.
    (0..2).for_each(|_| _ = job.turn(site.now).unwrap());
    for commits in 1..=20 {
        store.take();
        site.commit();
        while job.summary().position.unwrap().commit_ts().0 < commits {
            job.turn(site.now).unwrap();
        }
        let mut requests = store.take();
        requests.retain(|&request| request != "list the end");
        assert_eq!(requests, ["open"; 2], "the next segment, and the one after");
    }
    assert_eq!(site.rows(), 20);
}
