//! A progress bar for long work, on a terminal only.

use std::io::{self, IsTerminal};
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use mvcc_log_cdc::Progress;
use mvcc_log_service::lock;

/// Work that ends sooner shows no bar.
const DELAY: Duration = Duration::from_millis(400);
const TICK: Duration = Duration::from_millis(100);

static SHOWN: Mutex<Option<ProgressBar>> = Mutex::new(None);

/// Shows a bar until it is dropped.
pub(crate) struct Bar(Option<(Sender<()>, JoinHandle<()>)>);

impl Bar {
    /// For a stream's bytes.
    pub(crate) fn of_stream(options: &mvcc_log_cdc::StreamOptions) -> Self {
        let progress = options.progress.clone();
        Self::start("{bytes}/{total_bytes}", move || match progress.bytes() {
            // A follower stays a torn frame or a header short of the end.
            (done, total) if done + 64 >= total => (total, total),
            counts => counts,
        })
    }

    /// For things that are counted one by one.
    pub(crate) fn of(things: &str, progress: &Arc<Progress>) -> Self {
        let progress = progress.clone();
        Self::start(&format!("{{pos}}/{{len}} {things}"), move || progress.bytes())
    }

    /// `read` gives what is done and what there is in all. The bar hides while nothing is left.
    pub(crate) fn start(counts: &str, read: impl Fn() -> (u64, u64) + Send + 'static) -> Self {
        let style = ProgressStyle::with_template(&format!("{{wide_bar}} {counts} {{eta}}"));
        let (Ok(style), true) = (style, io::stderr().is_terminal()) else { return Self(None) };
        let (stop, stopped) = channel();
        let draw = move || {
            let mut wait = DELAY;
            while stopped.recv_timeout(wait) == Err(RecvTimeoutError::Timeout) {
                wait = TICK;
                match read() {
                    (done, total) if done + total / 100 < total => {
                        let mut shown = lock(&SHOWN);
                        let bar = shown.get_or_insert_with(|| {
                            ProgressBar::new(total).with_style(style.clone())
                        });
                        bar.set_length(total);
                        bar.set_position(done);
                    }
                    _ => hide(),
                }
            }
            hide();
        };
        Self(std::thread::Builder::new().spawn(draw).ok().map(|thread| (stop, thread)))
    }
}

impl Drop for Bar {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

/// Runs `print` with the bar out of the way.
pub(crate) fn suspend(print: impl FnOnce()) {
    match &*lock(&SHOWN) {
        Some(bar) => bar.suspend(print),
        None => print(),
    }
}

fn hide() {
    if let Some(bar) = lock(&SHOWN).take() {
        bar.finish_and_clear();
    }
}
