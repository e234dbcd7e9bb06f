use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

/// The first Ctrl-C or SIGTERM sets `stop`, so that work ends on a transaction boundary. A second ends the process.
pub(crate) fn stop_gently(stop: &Arc<AtomicBool>) -> io::Result<()> {
    for signal in [SIGINT, SIGTERM] {
        flag::register_conditional_default(signal, stop.clone())?;
        flag::register(signal, stop.clone())?;
    }
    Ok(())
}

/// Sets `stop` once standard input ends. A parent that is killed sends no signal, but its end of the pipe closes.
pub(crate) fn stop_at_end_of_input(stop: &Arc<AtomicBool>) -> io::Result<()> {
    let stop = stop.clone();
    let watch = move || {
        // An input that cannot be read has ended too.
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        stop.store(true, Ordering::Relaxed);
    };
    std::thread::Builder::new().spawn(watch).map(drop)
}

/// Sets `stop` at Ctrl-C or SIGTERM, whatever else they do.
pub(crate) fn note_stop(stop: &Arc<AtomicBool>) -> io::Result<()> {
    flag::register(SIGINT, stop.clone())?;
    flag::register(SIGTERM, stop.clone()).map(drop)
}

/// Sets `is_seen` at SIGHUP, where there is one.
pub(crate) fn note_hang_up(is_seen: &Arc<AtomicBool>) -> io::Result<()> {
    #[cfg(unix)]
    flag::register(signal_hook::consts::SIGHUP, is_seen.clone())?;
    Ok(())
}

/// A follower ends by a signal, but a single run that was cut short must not look complete.
pub(crate) fn require_finished(
    options: &mvcc_log_cdc::StreamOptions,
    next_step: &str,
) -> anyhow::Result<()> {
    if !options.follow && options.stop.load(Ordering::Relaxed) {
        anyhow::bail!("interrupted after a whole transaction; {next_step}");
    }
    Ok(())
}

/// Makes a file size limit an error to report, like a full disk, instead of a sudden death.
pub(crate) fn survive_size_limit() -> io::Result<()> {
    #[cfg(unix)]
    flag::register(signal_hook::consts::SIGXFSZ, Arc::default())?;
    Ok(())
}
