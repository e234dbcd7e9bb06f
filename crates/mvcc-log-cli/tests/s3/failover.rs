//! Two hosts with one bucket between them. `MVCC_LOG_FAILOVERS` sets the count, and `MVCC_LOG_SHELLS` names other
//! applications, apart by `;`: each gets a database's path, runs a statement for each line, and prints rows as JSON.

use std::collections::BTreeMap;
use std::os::unix::process::CommandExt;
use std::time::Instant;

use mvcc_log_testkit::Engine;
use mvcc_log_testkit::proxy::{Proxy, Then};
use rustix::process::{Pid, Signal, kill_process_group, test_kill_process};

use crate::application::{Application, STOCK, Site, TABLE, count, inserts};
use crate::common::eventually;
use crate::common::service::{LISTEN, Service};
use crate::{server, site};

/// Commits for ever, and after each prints the row that it has made.
const WRITER: &str = r#"echo $$; { echo "$1"; echo "PRAGMA mvcc_checkpoint_threshold = 4000"
    yes "INSERT INTO t(v) VALUES(hex(randomblob(8)))
SELECT id, v FROM t WHERE id = last_insert_rowid()"; } | $2 "$3""#;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Fault {
    Kill,
    /// Of the backup alone, while its command runs on.
    Pause,
    /// Of the whole machine.
    Freeze,
    Cut,
    Stop,
}

struct Host {
    site: Site,
    proxy: Proxy,
    shell: String,
    process: Option<Application>,
    command: Option<Pid>,
}

impl Host {
    fn start(&mut self) {
        let options =
            ["--standby", "--durable", "--lease", "2s", "--", "sh", "-c", WRITER, "sh", TABLE];
        let mut backup =
            self.site.backup().args(&options).arg(&self.shell).arg(&self.site.engine.db).0;
        self.process = Some(Application::start(backup.process_group(0)));
    }

    fn process(&self) -> &Application {
        self.process.as_ref().unwrap()
    }

    fn signal_all(&self, signal: Signal) {
        kill_process_group(self.process().id(), signal).unwrap();
    }

    /// Notes what it has acknowledged, and says how many commits that is.
    fn hear(&mut self, acknowledged: &mut BTreeMap<i64, String>) -> usize {
        let before = acknowledged.len();
        for line in self.process().take_lines() {
            if let Ok((id, value)) = serde_json::from_str::<(i64, String)>(&line) {
                assert_eq!(acknowledged.insert(id, value), None, "row {id} was acknowledged twice");
            }
            self.command = line.parse().ok().and_then(Pid::from_raw).or(self.command);
        }
        acknowledged.len() - before
    }

    fn times_standing_by(&self) -> usize {
        self.process().errors().matches("standing by while").count()
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        self.process.iter().for_each(|it| _ = kill_process_group(it.id(), Signal::KILL));
    }
}

#[test]
#[ignore = "needs the engine and an S3 server"]
fn failovers_lose_no_acknowledged_commit_and_never_have_two_primaries() {
    let (server, driver) =
        (server(), format!("{} run --plain", Engine::driver().get_program().display()));
    let shells = std::env::var("MVCC_LOG_SHELLS").unwrap_or(driver);
    let mut shells = shells.split(';').cycle();
    let mut hosts = [(); 2].map(|()| {
        let proxy = Proxy::counting(server.port());
        Host {
            site: site(STOCK, "failover", proxy.port),
            proxy,
            shell: shells.next().unwrap().into(),
            process: None,
            command: None,
        }
    });
    let (mut acknowledged, mut random, mut waits) =
        (BTreeMap::new(), fastrand::Rng::with_seed(1), BTreeMap::<_, Vec<_>>::new());
    // Both start at once, on an empty bucket.
    hosts.iter_mut().for_each(Host::start);
    let mut stood_by = [0; 2];
    for round in 0..count("MVCC_LOG_FAILOVERS", 10) {
        eventually("a standby", || (0..2).any(|it| hosts[it].times_standing_by() > stood_by[it]));
        let (mut counts, wanted) = ([0; 2], random.usize(3..60));
        hosts.iter_mut().for_each(|host| _ = host.hear(&mut acknowledged));
        eventually("commits", || {
            (0..2).for_each(|it| counts[it] += hosts[it].hear(&mut acknowledged));
            counts.iter().any(|&count| count > wanted)
        });
        let primary = usize::from(counts[1] > counts[0]);
        stood_by = [0, 1].map(|it| hosts[it].times_standing_by());
        let [old, new] = hosts.get_disjoint_mut([primary, 1 - primary]).unwrap();
        let fault =
            [Fault::Kill, Fault::Pause, Fault::Cut, Fault::Freeze, Fault::Stop][round as usize % 5];
        match fault {
            Fault::Kill => old.signal_all(Signal::KILL),
            Fault::Pause => old.process().signal(Signal::STOP),
            Fault::Freeze => old.signal_all(Signal::STOP),
            Fault::Cut => old.proxy.set_away(random.choice([Then::Silence, Then::Down])),
            Fault::Stop => old.process().signal(Signal::TERM),
        }
        let (since, earlier) = (Instant::now(), new.command);
        eventually("the command of the standby", || {
            (new.hear(&mut acknowledged), new.command != earlier).1
        });
        waits.entry(format!("{fault:?}")).or_default().push(since.elapsed());
        old.hear(&mut acknowledged);
        let is_running = old.command.is_some_and(|it| test_kill_process(it).is_ok());
        assert!(
            !is_running || [Fault::Freeze, Fault::Kill].contains(&fault),
            "two commands run after {fault:?}"
        );
        eventually("its first commit", || new.hear(&mut acknowledged) > 0);

        let loses_disk = round % 2 == 1;
        old.proxy.set_away(None);
        if loses_disk || [Fault::Kill, Fault::Stop].contains(&fault) {
            let _ = kill_process_group(old.process().id(), Signal::KILL);
            old.process.as_mut().unwrap().end();
            old.hear(&mut acknowledged);
            if loses_disk {
                old.site = old.site.twin();
            }
            old.start();
            stood_by[primary] = 0;
        } else {
            old.signal_all(Signal::CONT);
        }
    }
    for host in &mut hosts {
        host.signal_all(Signal::KILL);
        host.process.as_mut().unwrap().end();
        host.hear(&mut acknowledged);
    }
    let site = &hosts[0].site;
    site.reading(&["verify"]).ok();
    let (restored, listing) = (site.restore(&[]).engine.contents(), site.listing());
    for (id, value) in &acknowledged {
        assert!(
            restored.tables["t"].get(id).is_some_and(|row| format!("{row:?}").contains(value)),
            "row {id} is lost"
        );
    }
    assert_eq!(listing["breaks"], 0, "{listing:#}");
    println!("{} commits", acknowledged.len());
    for (fault, mut waits) in waits {
        waits.sort();
        println!(
            "{fault}: {} times, median {:?}, longest {:?}",
            waits.len(),
            waits[waits.len() / 2],
            waits[waits.len() - 1]
        );
    }
}

#[test]
#[ignore = "needs the engine and an S3 server"]
fn a_durable_commit_waits_while_the_store_is_away_and_health_says_why() {
    let server = server();
    let proxy = Proxy::counting(server.port());
    let (site, done) =
        (site(STOCK, "durable", proxy.port), |site: &Site| site.folder.path().join("done"));
    site.run(TABLE);
    let (folder, archive) = (site.folder.path(), site.archive.display());
    std::fs::write(
        folder.join("serve.toml"),
        format!("{LISTEN}[[database]]\npath = 'app.db'\nbackup = '{archive}'\ndurable = true"),
    )
    .unwrap();
    let script = r#"cd "$1"; touch ready; until [ -e go ]; do sleep 0.05; done; echo "$2" | "$3" run app.db --plain && touch done"#;
    let command = ["--", "sh", "-c", script, "sh"];
    let serve = site
        .ours(&["serve"])
        .arg(folder.join("serve.toml"))
        .args(&command)
        .arg(folder)
        .arg(inserts([1]));
    let service = Service::of(serve.arg(Engine::driver().get_program()), folder);
    service.awaits("the command", || folder.join("ready").exists());
    proxy.set_away(Some(Then::Down));
    std::fs::write(folder.join("go"), "").unwrap();
    service.awaits_failure("commits wait for the archive");
    assert!(!done(&site).exists() && service.metric("commit_wait_seconds", &[]) > Some(0.0));
    proxy.set_away(None);
    service.exits(0);
    assert!(done(&site).exists());
    assert_eq!(site.assert_whole().tables["t"].len(), 1);
}
