use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use wait4::Wait4;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Usage {
    time: Duration,
    /// Peak resident bytes, where they were measured.
    memory: Option<u64>,
}

pub(crate) enum Goal {
    /// So many times as fast as the peer.
    Faster(f64),
    /// At most so many times the peer's time.
    Within(f64),
    None,
}

/// The `mvcc-log` that was built beside this program.
pub(crate) fn ours(command: &str) -> Command {
    let mut ours =
        Command::new(std::env::current_exe().unwrap_or_default().with_file_name("mvcc-log"));
    ours.arg(command);
    ours
}

pub(crate) fn process(command: &mut Command) -> Result<Usage> {
    let start = Instant::now();
    let ended = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn()?.wait4()?;
    let time = start.elapsed();
    ensure!(ended.status.success(), "{command:?} failed: {}", ended.status);
    Ok(Usage { time, memory: Some(ended.rusage.maxrss) })
}

pub(crate) fn timed(work: impl FnOnce() -> Result<()>) -> Result<Usage> {
    let start = Instant::now();
    work().map(|()| Usage { time: start.elapsed(), memory: None })
}

/// For a process that prints the seconds that count.
pub(crate) fn self_timed(command: &mut Command) -> Result<Usage> {
    let output = command.stderr(Stdio::inherit()).output()?;
    Ok(Usage {
        time: Duration::from_secs_f64(str::from_utf8(&output.stdout)?.trim().parse()?),
        memory: None,
    })
}

/// The median of each. Taking turns spreads the machine's moods evenly.
pub(crate) fn in_turns<const N: usize>(
    rounds: usize,
    runs: [&dyn Fn() -> Result<Usage>; N],
) -> Result<[Usage; N]> {
    let mut samples = [const { Vec::new() }; N];
    for _ in 0..rounds {
        for (run, samples) in runs.iter().zip(&mut samples) {
            samples.push(run()?);
        }
    }
    Ok(samples.map(|mut samples| *samples.select_nth_unstable(rounds / 2).1))
}

pub(crate) fn report(job: &str, us: Usage, peer: &str, them: Usage, goal: Goal) {
    let speed = them.time.as_secs_f64() / us.time.as_secs_f64();
    let ratio = match goal {
        Goal::Faster(goal) => {
            format!("{speed:.1} times as fast (goal {goal}): {}", verdict(speed >= goal))
        }
        Goal::Within(goal) => format!(
            "{:.2} times the time (goal {goal}): {}",
            1.0 / speed,
            verdict(1.0 / speed <= goal)
        ),
        Goal::None => format!("{speed:.1} times as fast"),
    };
    println!("{job:<26} {us} | {peer:<31} {them} | {ratio}");
}

pub(crate) fn verdict(is_met: bool) -> &'static str {
    if is_met { "met" } else { "MISSED" }
}

impl std::fmt::Display for Usage {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let memory = self.memory.map(|bytes| format!("{} MiB", bytes >> 20)).unwrap_or_default();
        write!(f, "{:7.3} s {memory:>8}", self.time.as_secs_f64())
    }
}
