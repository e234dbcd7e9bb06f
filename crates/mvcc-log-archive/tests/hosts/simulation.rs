//! Random days in the life of two hosts. `MVCC_LOG_SEEDS` is a count, or a range like `7..8`.
//!
//! The bucket checks that one writer stores at a time. Here, each position and time has to restore to its own state or
//! be refused by name, and a backup that reports health has to restore its database.

use std::collections::BTreeMap;
use std::fs;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use fastrand::Rng;
use mvcc_log_archive::{
    ArchiveError, BackupEvent, BackupMode, Holder, RestoreTo, Standby, exists, report_damage,
};
use mvcc_log_cdc::{ErrorKind, Position};
use mvcc_log_testkit::simulated::Checkpoint;

use crate::application::{Rows, read};
use crate::host::*;

const SEEDS_THAT_HAVE_FAILED: [u64; 3] = [
    // After a fork and a prune, the host of the abandoned side passed for the archive's own file.
    4858,
    // Damage before a base seemed harmless, until the log that a crashed checkpoint had left went on.
    5599,
    // A segment that was still staged had arrived and was damaged, which kept every start from going on.
    9184,
];
const STEPS: usize = 120;

/// How often each thing has happened, over all seeds.
type Tally = BTreeMap<&'static str, u64>;

struct Run<'a> {
    world: World,
    random: Rng,
    tally: &'a mut Tally,
    next_row: i64,
    is_paused: [bool; 2],
    /// Whether a person has asked for the host's database to take the archive back or over.
    may_fork: [bool; 2],
    /// Each with its state, and whether a healthy backup has reported it.
    positions: Vec<(Position, Rows, bool)>,
    times: Vec<(SystemTime, Rows)>,
    /// The last state that was reported, from which every later one has to go on.
    reported: Rows,
    /// Whether hosts start as standbys, with no person's help.
    has_standbys: bool,
    harms_objects: bool,
    harms_clocks: bool,
    was_harmed: bool,
    /// Set from damage until a backup has had the check that must find it.
    has_unchecked_damage: bool,
}

#[test]
fn one_writer_stores_positions_keep_their_states_and_health_is_true() {
    let seeds = std::env::var("MVCC_LOG_SEEDS").unwrap_or("40".into());
    let (first, end) = seeds.split_once("..").unwrap_or(("0", &seeds));
    let mut tally = Tally::new();
    for seed in (first.parse().unwrap()..end.parse().unwrap()).chain(SEEDS_THAT_HAVE_FAILED) {
        println!("seed {seed}");
        Run::new(seed, &mut tally).play();
    }
    println!("{tally:#?}");
    assert!(tally["healthy reports"] > 0 && tally["positions restored"] > 0);
    assert!(
        end.parse::<u64>().unwrap() - first.parse::<u64>().unwrap() < 40 || tally["takeovers"] > 0
    );
}

fn files_of(db: &std::path::Path) -> [Option<Vec<u8>>; 3] {
    ["db", "db-log", "db-wal"].map(|extension| fs::read(db.with_extension(extension)).ok())
}

impl<'a> Run<'a> {
    fn new(seed: u64, tally: &'a mut Tally) -> Self {
        let mut random = Rng::with_seed(seed);
        let mut world = World::new(random.u8(..5) > 0);
        world.bucket.state().tells_ages = random.bool();
        let (retain, percent) =
            ((random.u8(..4) == 0).then_some(seconds(60)), random.choice([0, 100, 10_000]));
        for host in &mut world.hosts {
            (host.options.retain, host.options.archive.rebase_percent) = (retain, percent);
        }
        Self {
            world,
            has_standbys: seed % 3 == 2,
            harms_objects: random.u8(..3) == 0,
            harms_clocks: random.u8(..3) == 0,
            random,
            tally,
            next_row: 1,
            is_paused: [false; 2],
            may_fork: [false; 2],
            positions: Vec::new(),
            times: Vec::new(),
            reported: Vec::new(),
            was_harmed: false,
            has_unchecked_damage: false,
        }
    }

    fn count(&mut self, what: &'static str) {
        *self.tally.entry(what).or_default() += 1;
    }

    fn play(mut self) {
        for _ in 0..STEPS {
            let host = self.random.usize(..2);
            self.step(host);
        }
        self.check_the_past();
        self.recover();
        self.check_the_past();
    }

    fn step(&mut self, host: usize) {
        let (is_running, roll) = (self.world.hosts[host].backup.is_some(), self.random.u8(..100));
        let is_awake = is_running && !self.is_paused[host];
        println!("host {host}: {roll}, running: {is_running}, awake: {is_awake}");
        let is_standing_by = self.world.hosts[host].standby.is_some();
        match roll {
            0..28 if is_standing_by => self.stand_by(host),
            3..25 if !is_running && self.has_standbys => self.stand_by(host),
            66..69 if is_standing_by => self.world.hosts[host].standby = None,
            0..30 if is_awake => self.work(host),
            0..3 if !is_running && self.world.hosts[host].db.exists() => self.work(host),
            3..25 if !is_running => self.start(host),
            25..28 if !is_running => self.roll_back(host),
            28..30 if !is_running => {
                let folder = self.world.hosts[host].db.parent().unwrap().to_owned();
                fs::remove_dir_all(&folder).and_then(|()| fs::create_dir(&folder)).unwrap();
                (self.world.hosts[host].application, self.world.hosts[host].standby) = (None, None);
            }
            30..42 if is_awake => {
                self.work(host);
                self.pass(seconds(1));
            }
            42..62 => {
                let span = self.random.choice([0, 1, 1, 1, 5, 20, 45]).unwrap();
                self.pass(seconds(span));
            }
            62..66 if is_awake => self.end(host),
            66..69 if is_running => {
                self.count("kills");
                self.world.kill(host);
            }
            69..72 if is_running => self.is_paused[host] = true,
            72..78 => self.is_paused[host] = false,
            78..80 => self.world.bucket.state().away[host] = true,
            80..87 => self.world.bucket.state().away[host] = false,
            87..90 => {
                self.world.bucket.state().faults =
                    self.random.bool().then(|| (12, self.random.fork()))
            }
            90..93 => self.world.bucket.deliver_late(),
            93..96 if self.harms_clocks => {
                self.count("clock jumps");
                let error = self
                    .random
                    .choice([0, 0, 5, -5, 3600, -3600, 365 * 86_400, -365 * 86_400])
                    .unwrap();
                self.world.hosts[host].options.clock.set_wrong_by(LAG + error);
            }
            96..99 if self.harms_objects => self.harm_an_object(),
            99 => self.check_the_past(),
            _ => {}
        }
    }

    /// A commit, or some calls of a checkpoint.
    fn work(&mut self, host: usize) {
        let application = self.world.application(host);
        if application.engine.next_call().is_none() && self.random.u8(..3) > 0 {
            self.next_row += 1;
            let position = application.commit(self.next_row);
            return self.positions.push((position, application.rows.clone(), false));
        }
        if application.engine.next_call().is_none() {
            application.begin_checkpoint(if self.random.u8(..6) == 0 {
                Checkpoint::Crashed
            } else {
                Checkpoint::Whole
            });
        }
        for _ in 0..self.random.u8(1..16) {
            self.world.call(host);
        }
    }

    /// Starts as a container does, and does what a person would after a refusal.
    fn start(&mut self, host: usize) {
        if !self.world.hosts[host].db.exists()
            && exists(&self.world.archive).unwrap()
            && !self.restore(host, RestoreTo::Latest)
        {
            return;
        }
        let mode =
            if self.random.u8(..4) == 0 { BackupMode::Follow } else { BackupMode::AwaitAndFollow };
        (self.world.hosts[host].options.mode, self.is_paused[host]) = (mode, false);
        let mut outcome = self.world.start(host);
        for _ in 0..4 {
            if let Err(ArchiveError::Leased { .. }) = outcome {
                self.pass(seconds(5));
                outcome = self.world.start_in_same_process(host);
            }
        }
        println!("  start: {:?}", outcome.as_ref().map_err(ToString::to_string));
        self.world.hosts[host].options.adopt &= outcome.is_err();
        match outcome {
            Ok(()) => self.count("starts"),
            Err(ArchiveError::Taken { .. }) => self.count("newcomers refused"),
            Err(ArchiveError::Source(error)) if error.kind() == ErrorKind::Diverged => {
                self.count("databases refused");
                if self.random.u8(..5) == 0 {
                    (self.world.hosts[host].options.adopt, self.may_fork[host]) = (true, true);
                } else {
                    self.restore(host, RestoreTo::Latest);
                }
            }
            Err(_) => {}
        }
        self.hear(host);
    }

    /// One turn of a standby, which takes over once the archive is free.
    fn stand_by(&mut self, host: usize) {
        let store = self.world.store(host);
        let Host { db, options, standby, application, .. } = &mut self.world.hosts[host];
        let waiting = standby.get_or_insert_with(|| {
            (options.pulses, options.mode) = (Arc::default(), BackupMode::AwaitAndFollow);
            Standby::in_store(db, store, options).unwrap()
        });
        let before = files_of(db);
        let outcome =
            waiting.holder().and_then(|it| Ok((waiting.follow(&it, options.clock.instant())?, it)));
        println!("  standby {host}: {:?}", outcome.as_ref().map_err(ToString::to_string));
        let kept = waiting.take_kept();
        if files_of(db) != before {
            *application = None;
        }
        kept.iter().for_each(|kept| _ = read(&kept.database));
        kept.iter().for_each(|_| self.count("copies kept"));
        let (has_changed, holder) = match outcome {
            Ok(outcome) => outcome,
            Err(error) => return assert!(error.may_pass() || self.was_harmed, "{error}"),
        };
        if has_changed && !self.was_harmed {
            self.count("states followed");
            let rows = read(&self.world.hosts[host].db).0;
            assert!(
                rows.is_empty() || self.positions.iter().any(|(_, then, _)| *then == rows),
                "no host had {rows:?}"
            );
        }
        if holder == Holder::Nobody {
            (self.world.hosts[host].standby, self.is_paused[host]) = (None, false);
            match self.world.start_in_same_process(host) {
                Ok(()) => self.count("takeovers"),
                Err(ArchiveError::Source(error)) if error.kind() == ErrorKind::Diverged => {
                    assert!(
                        self.was_harmed || self.may_fork.contains(&true),
                        "a standby does not fit: {error}"
                    )
                }
                Err(_) => {}
            }
            self.hear(host);
        }
    }

    fn restore(&mut self, host: usize, to: RestoreTo) -> bool {
        let Ok(report) = self.world.restore(host, to) else { return false };
        println!("  restored {}", report.position);
        self.may_fork[host] |= report.is_behind || to != RestoreTo::Latest;
        true
    }

    fn roll_back(&mut self, host: usize) {
        if let Some(&(position, ..)) = self.random.choice(&self.positions) {
            self.restore(host, RestoreTo::After(position));
        }
    }

    /// Time passes, in steps that are short enough for a lease.
    fn pass(&mut self, span: Duration) {
        for _ in 0..span.as_secs().div_ceil(5).max(1) {
            self.world.skip(span.min(seconds(5)));
            for host in [A, B] {
                if self.world.hosts[host].standby.is_some() {
                    self.stand_by(host);
                } else if self.world.hosts[host].backup.is_some() && !self.is_paused[host] {
                    let outcome = self.world.turn(host);
                    self.hear(host);
                    let status =
                        self.world.hosts[host].backup.as_ref().map(|backup| backup.status());
                    match outcome {
                        Ok(_) if status.is_some_and(|status| status.behind_since.is_none()) => {
                            self.check_health(host)
                        }
                        Err(ArchiveError::Taken { .. }) => self.count("archives lost"),
                        _ => {}
                    }
                }
            }
        }
    }

    fn end(&mut self, host: usize) {
        let outcome = self.world.end(host);
        self.hear(host);
        if outcome.is_ok() {
            self.has_unchecked_damage = false;
            self.check_health(host);
        }
    }

    fn hear(&mut self, host: usize) {
        for event in std::mem::take(&mut self.world.hosts[host].events) {
            println!("  {host}: {event}");
            match event {
                BackupEvent::Fork { .. } => {
                    assert!(self.may_fork[host] || self.was_harmed, "a fork that nobody asked for");
                    self.count("forks");
                    self.reported.clear();
                }
                BackupEvent::Break { .. } => self.count("breaks"),
                BackupEvent::Restorable => self.count("healings"),
                _ => {}
            }
        }
    }

    fn harm_an_object(&mut self) {
        let Some(object) = self.random.choice(self.world.segments()) else { return };
        println!("  {}", object.display());
        (self.was_harmed, self.has_unchecked_damage) = (true, true);
        if self.random.bool() {
            self.count("objects lost");
            return fs::remove_file(object).unwrap();
        }
        self.count("objects damaged");
        flip(&object, |len| self.random.usize(..len));
        assert!(report_damage(&self.world.archive));
    }

    fn check_health(&mut self, host: usize) {
        let rows = self.world.application(host).rows.clone();
        if self.has_unchecked_damage || (rows == self.reported && self.random.u8(..8) > 0) {
            return;
        }
        self.count("healthy reports");
        let (restored, position) =
            self.world.restored(RestoreTo::Latest).expect("a healthy backup restores");
        assert_eq!(restored, rows, "a healthy backup restores its database");
        assert!(
            self.was_harmed || rows.starts_with(&self.reported),
            "{rows:?} does not go on from {:?}",
            self.reported
        );
        self.positions.push((position, rows.clone(), true));
        self.times.push((self.world.hosts[host].options.clock.now().into(), rows.clone()));
        self.reported = rows;
    }

    fn check_the_past(&mut self) {
        let is_whole = !self.was_harmed && self.world.hosts[A].options.retain.is_none();
        let archive = self.world.archive.display().to_string();
        for (position, rows, was_reported) in
            self.random.choose_multiple(self.positions.clone(), 12)
        {
            match self.world.restored(RestoreTo::After(position)) {
                Ok((restored, _)) => {
                    assert_eq!(restored, rows, "at {position}");
                    self.count("positions restored");
                }
                Err(error) => {
                    assert!(
                        !(was_reported && is_whole) && error.to_string().contains(&archive),
                        "{position}: {error}"
                    );
                    self.count("positions refused");
                }
            }
        }
        let is_comparable = !self.harms_clocks && !self.was_harmed;
        for (time, rows) in
            self.random.choose_multiple(self.times.clone(), 4).into_iter().filter(|_| is_comparable)
        {
            if let Ok((restored, _)) = self.world.restored(RestoreTo::Time(time)) {
                assert_eq!(restored, rows, "at {time:?}");
                self.count("times restored");
            }
        }
    }

    /// Once the faults are over, a host gets the archive and backs up to it.
    fn recover(&mut self) {
        [A, B].into_iter().for_each(|host| self.world.kill(host));
        self.world.hosts.iter_mut().for_each(|host| host.standby = None);
        self.world.bucket.deliver_late();
        let mut bucket = self.world.bucket.state();
        (bucket.away, bucket.faults) = ([false; 2], None);
        drop(bucket);
        let host = self.random.usize(..2);
        for attempt in 0.. {
            assert!(attempt < 4, "no backup starts: {:?}", self.world.start(host));
            if attempt == 2 {
                // The archive's end is damaged, so nothing can be restored without a person's choice.
                self.world.application(host);
                (self.world.hosts[host].options.adopt, self.may_fork[host]) = (true, true);
            }
            self.start(host);
            if self.world.hosts[host].backup.is_some() {
                break;
            }
        }
        self.work(host);
        self.world.end(host).unwrap();
        self.hear(host);
        (self.has_unchecked_damage, self.reported) =
            (false, self.reported.split_last().map_or(Vec::new(), |(_, most)| most.into()));
        self.check_health(host);
    }
}
