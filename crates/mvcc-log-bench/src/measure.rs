use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use wait4::{ResUse, Wait4};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Usage {
    time: Duration,
    processor: Duration,
    /// Peak resident bytes, where they were measured.
    memory: Option<u64>,
}

impl Usage {
    /// Waits for a process that has run since `start`.
    pub(crate) fn of(mut child: Child, start: Instant) -> Result<(Self, ExitStatus)> {
        let ResUse { status, rusage } = child.wait4()?;
        let (time, processor) = (start.elapsed(), rusage.utime + rusage.stime);
        Ok((Self { time, processor, memory: Some(rusage.maxrss) }, status))
    }

    fn of_time(time: Duration) -> Self {
        Self { time, processor: time, memory: None }
    }

    pub(crate) fn share_of_a_core(self) -> f64 {
        self.processor.div_duration_f64(self.time)
    }

    /// Counts processor time in place of elapsed time.
    pub(crate) fn on_processor(self) -> Self {
        Self { time: self.processor, ..self }
    }

    pub(crate) fn memory(self) -> u64 {
        self.memory.unwrap_or_default()
    }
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
    let child = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
    let (usage, status) = Usage::of(child, start)?;
    ensure!(status.success(), "{command:?} failed: {status}");
    Ok(usage)
}

pub(crate) fn timed(work: impl FnOnce() -> Result<()>) -> Result<Usage> {
    let start = Instant::now();
    work().map(|()| Usage::of_time(start.elapsed()))
}

/// For a process that prints the seconds that count.
pub(crate) fn self_timed(command: &mut Command) -> Result<Usage> {
    let output = command.stderr(Stdio::inherit()).output()?;
    Ok(Usage::of_time(Duration::from_secs_f64(str::from_utf8(&output.stdout)?.trim().parse()?)))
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

/// Compares bytes with at most `goal` times the peer's.
pub(crate) fn report_bytes(job: &str, us: u64, peer: &str, them: u64, goal: f64) {
    let (us, them) = (us as f64 / 1e6, them as f64 / 1e6);
    let (ratio, met) = (us / them, verdict(us / them <= goal));
    println!(
        "{job:<26} {us:15.1} MB | {peer:<31} {them:15.1} MB | {ratio:.2} times as much (goal {goal}): {met}"
    );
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
