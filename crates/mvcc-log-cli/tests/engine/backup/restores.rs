//! A restore equals what the engine held then.

use jiff::Timestamp;
use mvcc_log_testkit::{Contents, Setup, Workload};
use rustix::process::Signal;
use serde_json::json;

use super::application::{Application, CHECKPOINT, STOCK, Site, TABLE, count, inserts};
use crate::common::eventually;

const SECRET: &str = "secret";
const MARKS: &str = "CREATE TABLE secret_marks(id INTEGER PRIMARY KEY AUTOINCREMENT, v)\n";
const MARK: &str = "INSERT INTO secret_marks(v) VALUES('a secret')\n";

#[derive(Debug, Clone, Copy, PartialEq)]
enum Mode {
    Once,
    Follow,
    Command,
    /// Under a command, with a disk that is full for a part of each round.
    FullDisk,
}

impl Mode {
    fn has_command(self) -> bool {
        matches!(self, Self::Command | Self::FullDisk)
    }
}

/// A commit that added a mark, and a time between it and the next.
struct Moment {
    position: String,
    time: Timestamp,
    contents: Contents,
}

/// A time that is over, to the archive's precision, and came after all that happened before this call.
fn a_moment() -> Timestamp {
    let tick = || {
        let start = Timestamp::now().as_millisecond();
        eventually("the clock", || Timestamp::now().as_millisecond() > start + 1);
        Timestamp::now()
    };
    (tick(), tick()).0
}

#[test]
#[ignore = "needs the engine"]
fn restores_equal_the_engine_under_a_command() {
    run_seeds(Mode::Command);
}

#[test]
#[ignore = "needs the engine"]
fn restores_equal_the_engine_after_refused_checkpoints() {
    run_seeds(Mode::FullDisk);
}

#[test]
#[ignore = "needs the engine"]
fn restores_equal_the_engine_when_it_is_followed() {
    run_seeds(Mode::Follow);
}

#[test]
#[ignore = "needs the engine"]
fn restores_equal_the_engine_after_single_backups() {
    run_seeds(Mode::Once);
}

fn run_seeds(mode: Mode) {
    let (seeds, mut cut_short) = (count("MVCC_LOG_BACKUP_SEEDS", 2), 0);
    for seed in (0..seeds).map(|seed| seed + 1000 * mode as u64) {
        let cipher = [None, Some("aes256gcm"), None, Some("aegis128l")][seed as usize % 4];
        let site = Site::new(Setup { plain: seed % 3 != 2, cipher });
        println!("seed {seed}");
        match work(&site, seed, mode) {
            Ok(moments) => check(&site, &moments, mode),
            Err(fault) => {
                println!("seed {seed} was cut short by the engine: {fault}");
                cut_short += 1;
            }
        }
    }
    println!("{mode:?}: {seeds} seeds, {cut_short} cut short by the engine");
    assert!(cut_short * 4 <= seeds, "too few seeds ran to their end");
}

/// The error is the engine's own: it panicked, or cannot recover its files.
fn work(site: &Site, seed: u64, mode: Mode) -> Result<Vec<Moment>, String> {
    let mut application = site.start_restarting(mode.has_command());
    application.run(MARKS);
    let follower =
        (mode == Mode::Follow).then(|| Application::start(&mut site.backup().arg("--follow").0));
    let (mut workload, mut rng) = (Workload::new(seed), fastrand::Rng::with_seed(seed));
    let mut moments = Vec::new();
    for round in 0..5 {
        let mut has_run = true;
        if mode == Mode::FullDisk {
            application.set_full(true);
            has_run = application.try_run(&(next_script(&mut workload, &mut rng) + CHECKPOINT));
            application.set_full(false);
        }
        let mut script = next_script(&mut workload, &mut rng);
        if round == 2 {
            script += &format!("{CHECKPOINT}-- restart\nVACUUM\n");
        }
        if !has_run || !application.try_run(&(script + MARK)) {
            let errors = application.end().1;
            assert!(
                errors.contains("turso_core") || site.engine.try_contents().is_err(),
                "{errors}"
            );
            return Err(errors);
        }
        let contents = site.engine.try_contents()?;
        if mode == Mode::Once {
            site.backup().ok();
        }
        moments.push(Moment { position: site.await_archive(), time: a_moment(), contents });
    }
    let errors = application.finish();
    assert!(mode == Mode::FullDisk || !errors.contains("warning"), "{errors}");
    if let Some(follower) = follower {
        follower.signal(Signal::TERM);
        follower.finish();
    }
    Ok(moments)
}

/// A checkpoint can bring back a dropped view or trigger beside its namesake, and Turso then refuses its own files.
fn next_script(workload: &mut Workload, rng: &mut fastrand::Rng) -> String {
    let script = workload.script(rng.usize(1..40));
    let is_safe = |line: &&str| !line.starts_with("DROP VIEW") && !line.starts_with("DROP TRIGGER");
    script.split_inclusive('\n').filter(is_safe).collect()
}

fn check(site: &Site, moments: &[Moment], mode: Mode) {
    site.reading(&["verify"]).ok();
    let listing = site.listing();
    assert!(!mode.has_command() || listing["breaks"] == 0, "{listing:#}");
    let spans = listing["spans"].as_array().unwrap();
    let time_of = |time: &serde_json::Value| time.as_str().unwrap().parse::<Timestamp>().unwrap();
    for (mark, Moment { position, time, contents }) in (1..).zip(moments) {
        let Site { folder: _folder, engine: restored, .. } = site.restore(&["--until", position]);
        restored.contents().assert_is(contents, format!("until mark {mark}"));
        // A mark that was deleted must not come again, which only the sequence can tell.
        restored.run(&format!("DELETE FROM secret_marks\n{MARK}{CHECKPOINT}"));
        let marks = restored.contents().tables.remove("secret_marks").unwrap();
        assert_eq!(marks.into_keys().collect::<Vec<_>>(), [marks_after(contents)]);

        let mut before = contents.clone();
        before.tables.get_mut("secret_marks").unwrap().pop_last();
        let restored = site.restore(&["--before", position]).engine.contents();
        restored.assert_is(&before, format!("before mark {mark}"));

        let is_in_break = spans
            .windows(2)
            .any(|pair| time_of(&pair[0]["to"]) < *time && *time < time_of(&pair[1]["from"]));
        let at = ["--at", &time.to_string()];
        // Between single runs, nothing has seen when the commits were made.
        if is_in_break || mode == Mode::Once {
            let (out, words) = (
                site.folder.path().join("out.db"),
                if is_in_break { "inside a break" } else { "nearest time" },
            );
            site.reading(&["restore"]).arg(out).args(&at).fails(5, words);
        } else {
            site.restore(&at).engine.contents().assert_is(contents, format!("at mark {mark}"));
        }
    }
    assert_eq!(shows_secret(site), site.engine.setup.cipher.is_none());
}

fn marks_after(contents: &Contents) -> i64 {
    contents.tables["secret_marks"].keys().next_back().unwrap() + 1
}

/// In the objects as they are, or in anything compressed within them.
fn shows_secret(site: &Site) -> bool {
    let has_secret = |bytes: &[u8]| bytes.windows(SECRET.len()).any(|at| at == SECRET.as_bytes());
    site.objects().values().any(|bytes| {
        let frames = (0..bytes.len()).filter(|&at| bytes[at..].starts_with(b"\x28\xb5\x2f\xfd"));
        has_secret(bytes) || { frames }.any(|at| {
            let mut plain = Vec::new();
            // What follows the frame is an error, by when the frame has been written.
            let _ = zstd::stream::copy_decode(&bytes[at..], &mut plain);
            has_secret(&plain)
        })
    })
}

#[test]
#[ignore = "needs the engine"]
fn a_missed_checkpoint_is_one_break_that_costs_only_the_changed_pages() {
    for cipher in [None, Some("aegis256")] {
        let site = Site::new(Setup { cipher, ..STOCK });
        let rows = "INSERT INTO t SELECT value, randomblob(1000) FROM generate_series(1, 2000)";
        site.engine.run(&format!("{TABLE}{rows}\n{CHECKPOINT}"));
        site.backup().ok();
        let (first, bytes_before) =
            (site.engine.contents(), site.listing()["bytes"].as_u64().unwrap());
        site.engine.run("UPDATE t SET v = 0 WHERE id = 7\n");
        let missed = a_moment().to_string();
        site.engine.run(&format!("{CHECKPOINT}UPDATE t SET v = 1 WHERE id = 1500\n{CHECKPOINT}"));
        site.backup().ok().says("with 1 new break");
        assert!(!site.backup().ok().stderr.contains("break"));

        let listing = site.listing();
        let added = listing["bytes"].as_u64().unwrap() - bytes_before;
        assert!(bytes_before > 2_000_000 && added < 40_000, "{bytes_before}, then {added}");
        assert_eq!(listing["breaks"], 1);
        let [end, start] = [&listing["spans"][0]["to"], &listing["spans"][1]["from"]]
            .map(|time| time.as_str().unwrap());
        let out = site.folder.path().join("out.db");
        let inside = site.reading(&["restore"]).arg(&out).args(&["--at", &missed]);
        inside.fails(5, "inside a break").says(end).says(start);
        let too_early = site.reading(&["restore"]).arg(&out).args(&["--at", "1d ago"]);
        too_early.fails(5, "before the archive's oldest base");
        assert!(!out.exists());
        site.restore(&["--at", end]).engine.contents().assert_is(&first, "before the break");
        site.restore(&["--at", start])
            .engine
            .contents()
            .assert_is(&site.engine.contents(), "after");
    }
}

#[test]
#[ignore = "needs the engine"]
fn a_backup_goes_on_from_a_restored_database() {
    // The newest state has commits in its log, or has none.
    for ending in ["", CHECKPOINT] {
        let site = Site::new(STOCK);
        site.run(&format!("{TABLE}{}{CHECKPOINT}{}{ending}", inserts(1..=3), inserts(4..=6)));
        let moved = Site { archive: site.archive.clone(), ..site.restore(&[]) };
        assert_eq!(moved.run(&format!("{}{CHECKPOINT}{}", inserts([7]), inserts([8]))), "");
        assert_eq!(moved.assert_whole().tables["t"].len(), 8);
    }
}

#[test]
#[ignore = "needs the engine"]
fn going_back_is_one_break_and_both_histories_can_be_restored() {
    // Back to the middle of a log, to the start of one, and to the start of the newest.
    for first_undone in [2, 4, 7] {
        let site = Site::new(STOCK);
        let script = [inserts(1..=3), inserts(4..=6), inserts(7..=9)].join(CHECKPOINT);
        site.run(&format!("{TABLE}{script}"));
        let (abandoned, its_end) = (site.engine.contents(), site.position());
        let events = site.reading(&["changes", "--times"]).ok().events();
        let bad = events.iter().position(|event| event["rowid"] == json!(first_undone)).unwrap();
        let bad = events[bad + 1]["position"].as_str().unwrap();
        site.reading(&["restore", "--force", "--before", bad]).arg(&site.engine.db).ok();

        let errors = site.run(&format!("{}{CHECKPOINT}{}", inserts([20]), inserts([21])));
        assert_eq!(errors.matches("break").count(), 1, "{errors}");
        assert_eq!(site.listing()["breaks"], 1);
        let up_to_the_break = site.reading(&["changes", "--times"]).fails(5, "history breaks");
        assert_eq!(up_to_the_break.events(), events, "the old commits keep their times");
        let latest = site.restore(&[]).engine.contents();
        assert!(latest.tables["t"].keys().copied().eq((1..first_undone).chain([20, 21])));
        site.restore(&["--until", &its_end]).engine.contents().assert_is(&abandoned, "the old one");
        site.reading(&["verify"]).ok();
    }
}
