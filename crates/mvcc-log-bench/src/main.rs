//! Runs `mvcc-log` and its peers as whole processes, in turns, and prints ratios. `cargo xtask bench` starts it.

#[cfg(target_os = "linux")]
mod backup;
#[cfg(target_os = "linux")]
mod bucket;
mod extremes;
mod floors;
mod follow;
#[cfg(target_os = "linux")]
mod large;
#[cfg(target_os = "linux")]
mod litestream;
mod measure;
#[cfg(target_os = "linux")]
mod serve;

use std::cell::RefCell;
use std::fs;
use std::process::Command;

use anyhow::Result;
use mvcc_log_bench::frames::{Rewriter, read};
use mvcc_log_bench::{APP, LARGE_APP, WORKLOADS, scratch, tenfold, workload};
use mvcc_log_testkit::Engine;

use crate::measure::{Goal, Usage, in_turns, ours, process, report, timed};

const CIPHERS: [(&str, Goal); 2] = [("aes256gcm", Goal::Faster(2.0)), ("aegis256", Goal::None)];

/// Measures one thing on the named workload.
type Job = fn(&str) -> Result<()>;
/// Measures something on data of its own choice.
type OtherJob = fn() -> Result<()>;

const OTHER_JOBS: &[(&str, OtherJob)] = &[
    ("schemas", extremes::schemas),
    ("long-value", extremes::long_value),
    ("follow", follow::run),
    #[cfg(target_os = "linux")]
    ("gaps", large::gaps),
    #[cfg(target_os = "linux")]
    ("snapshots", large::snapshots),
    #[cfg(target_os = "linux")]
    ("restarts", large::restarts),
    #[cfg(target_os = "linux")]
    ("backup", backup::overhead),
    #[cfg(target_os = "linux")]
    ("restore", backup::large),
    #[cfg(target_os = "linux")]
    ("serve-idle", serve::idle),
    #[cfg(target_os = "linux")]
    ("serve-busy", serve::busy),
    #[cfg(target_os = "linux")]
    ("sealed", backup::sealed),
    #[cfg(target_os = "linux")]
    ("durable", bucket::durable),
    #[cfg(target_os = "linux")]
    ("fleet", bucket::fleet),
    #[cfg(target_os = "linux")]
    ("lookup", bucket::lookup),
    // The last three make this process large, which would count in the peak memory of any later child.
    #[cfg(target_os = "linux")]
    ("litestream", litestream::run),
    #[cfg(target_os = "linux")]
    ("merged", litestream::merged),
    ("writer", || WORKLOADS.into_iter().try_for_each(writer)),
];

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match &arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["--floor", log] => return floors::read_and_checksum(log),
        ["--bare", log, target] => return floors::bare_statements(log, target),
        #[cfg(target_os = "linux")]
        ["--sqlite", statements, path] => return litestream::sqlite_application(statements, path),
        ["--prepare"] => return prepare(),
        _ => {}
    }
    let all = &[LARGE_APP, APP, WORKLOADS[0], WORKLOADS[1]][..];
    let jobs: [(&str, Job, &[&str]); 6] = [
        ("verify", verify, all),
        ("encrypted", encrypted, &WORKLOADS),
        ("changes", changes, all),
        ("before-images", before_images, &all[1..3]),
        ("replicate", replicate, &all[1..]),
        ("tenfold", scaling, &WORKLOADS),
    ];
    let is_wanted =
        |job: &str| arguments.is_empty() || arguments.iter().any(|wanted| job.contains(wanted));
    if jobs.iter().any(|(name, ..)| is_wanted(name)) || is_wanted("writer") {
        // A child's peak memory starts at its parent's, so this process leaves the heavy work to another.
        anyhow::ensure!(
            Command::new(std::env::current_exe()?).arg("--prepare").status()?.success(),
            "the workloads were not written"
        );
    }
    for (_, job, workloads) in jobs.into_iter().filter(|(name, ..)| is_wanted(name)) {
        workloads.iter().copied().try_for_each(job)?;
    }
    OTHER_JOBS.iter().filter(|(name, _)| is_wanted(name)).try_for_each(|(_, job)| job())
}

fn prepare() -> Result<()> {
    workload(APP, None)?;
    workload(LARGE_APP, None)?;
    for name in WORKLOADS {
        tenfold(name)?;
        CIPHERS.iter().try_for_each(|&(cipher, _)| workload(name, Some(cipher)).map(drop))?;
    }
    Ok(())
}

fn faster(workload: &str, on_app: f64, on_others: f64) -> Goal {
    Goal::Faster(if workload.starts_with(APP) { on_app } else { on_others })
}

fn myself(option: &str, engine: &Engine) -> Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.arg(option).arg(engine.log());
    Ok(command)
}

fn decode(engine: &Engine) -> Result<Usage> {
    process(Engine::driver().arg("decode").arg(engine.log()))
}

fn verify(name: &str) -> Result<()> {
    let engine = workload(name, None)?;
    let [us, decode, floor] = in_turns(
        21,
        [&|| process(ours("verify").arg(engine.log())), &|| decode(&engine), &|| {
            process(&mut myself("--floor", &engine)?)
        }],
    )?;
    let job = format!("verify, {name}");
    let goal = faster(name, if name == LARGE_APP { 25.0 } else { 13.0 }, 10.0);
    report(&job, us, "the sync engine's decode", decode, goal);
    report(&job, us, "read and one CRC32C pass", floor, Goal::Within(2.5));
    Ok(())
}

fn encrypted(name: &str) -> Result<()> {
    for (cipher, goal) in CIPHERS {
        let engine = workload(name, Some(cipher))?;
        let log = Engine { db: engine.log(), setup: engine.setup };
        let verify = || {
            process(
                ours("verify")
                    .arg(engine.log())
                    .envs(engine.setup.key().map(|key| ("MVCC_LOG_KEY", key))),
            )
        };
        let [us, scan] = in_turns(21, [&verify, &|| process(&mut log.command("scan"))])?;
        report(&format!("verify {cipher}, {name}"), us, "the engine's scan", scan, goal);
    }
    Ok(())
}

fn changes(name: &str) -> Result<()> {
    let engine = workload(name, None)?;
    let [us, decode] =
        in_turns(9, [&|| process(ours("changes").arg(engine.log())), &|| decode(&engine)])?;
    report(
        &format!("changes, {name}"),
        us,
        "the sync engine's decode",
        decode,
        faster(name, 5.0, 2.0),
    );
    Ok(())
}

fn before_images(name: &str) -> Result<()> {
    let engine = workload(name, None)?;
    let changes = || process(ours("changes").arg(&engine.db).arg("--before-images"));
    let [us, decode] = in_turns(15, [&changes, &|| decode(&engine)])?;
    report(&format!("old rows, {name}"), us, "the sync engine's decode", decode, Goal::Faster(2.0));
    Ok(())
}

/// Runs `work` with the path of a target that does not exist yet.
fn into_new_target(work: impl FnOnce(&std::path::Path) -> Result<Usage>) -> Result<Usage> {
    work(&scratch()?.path().join("target.db"))
}

fn replicate_once(engine: &Engine) -> Result<Usage> {
    into_new_target(|target| process(ours("replicate").arg(&engine.db).arg(target)))
}

fn replicate(name: &str) -> Result<()> {
    let engine = workload(name, None)?;
    let replay = || {
        into_new_target(|target| {
            process(Engine::driver().arg("replay").arg(engine.log()).arg(target))
        })
    };
    let bare =
        || into_new_target(|target| measure::self_timed(myself("--bare", &engine)?.arg(target)));
    let [us, replay] = in_turns(5, [&|| replicate_once(&engine), &replay])?;
    let job = format!("replicate, {name}");
    report(&job, us, "the sync engine's replay", replay, faster(name, 20.0, 6.0));
    // The bare statements know only the one table of the other workloads.
    if name != APP {
        let [us, bare] = in_turns(5, [&|| replicate_once(&engine), &bare])?;
        report(&job, us, "bare prepared statements", bare, Goal::Within(1.5));
    }
    Ok(())
}

fn scaling(name: &str) -> Result<()> {
    let (once, tenfold) = (workload(name, None)?, tenfold(name)?);
    let bytes = |engine: &Engine| fs::metadata(engine.log()).map(|metadata| metadata.len());
    let peer =
        format!("an input of 1/{:.1} the bytes", bytes(&tenfold)? as f64 / bytes(&once)? as f64);
    for job in ["verify", "changes", "replicate"] {
        let run = |engine: &Engine| {
            if job == "replicate" {
                replicate_once(engine)
            } else {
                process(ours(job).arg(engine.log()))
            }
        };
        let [large, small] = in_turns(5, [&|| run(&tenfold), &|| run(&once)])?;
        report(&format!("{job} tenfold, {name}"), large, &peer, small, Goal::Within(11.0));
    }
    Ok(())
}

fn writer(name: &str) -> Result<()> {
    let log = fs::read(workload(name, None)?.log())?;
    let rewriter = RefCell::new(Rewriter::new(&log)?);
    let [us, reader] =
        in_turns(21, [&|| timed(|| rewriter.borrow_mut().write()), &|| timed(|| read(&log))])?;
    report(&format!("writer, {name}"), us, "our reader, on one thread", reader, Goal::Within(2.0));
    Ok(())
}
