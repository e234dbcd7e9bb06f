//! What `/metrics` and `/health` say.

use std::sync::atomic::AtomicU64;
use std::time::{Duration, SystemTime};

use mvcc_log_service::Status;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use crate::text;

/// A new database's first pages take a moment, which is no failure.
const TIME_FOR_PAGES: Duration = Duration::from_secs(2);

/// A durable commit takes one request.
const TIME_FOR_COMMIT: Duration = Duration::from_secs(2);

type Labels = [(&'static str, String); 2];

/// The whole service at one moment.
#[derive(Clone, Default)]
pub(crate) struct Picture {
    pub(crate) parts: Vec<Status>,
    /// Why something is not served, or cannot follow.
    pub(crate) refused: Vec<String>,
    pub(crate) databases: usize,
    pub(crate) is_file_refused: bool,
    /// Who has the archives, while this is a standby.
    pub(crate) holder: Option<String>,
}

impl Picture {
    /// One line for each part that is failing.
    pub(crate) fn failures(&self) -> Vec<String> {
        let failing = self.parts.iter().filter_map(|status| {
            let waiting =
                if status.commit_wait.is_some() { "commits wait for the archive: " } else { "" };
            Some(format!("{}: {waiting}{}", status.part, failure(status)?))
        });
        failing.chain(self.refused.iter().cloned()).map(|line| text::escaped(&line)).collect()
    }

    pub(super) fn health(&self) -> Result<String, Vec<String>> {
        match (self.failures(), &self.holder) {
            (failures, _) if !failures.is_empty() => Err(failures),
            (_, Some(holder)) => {
                Ok(text::escaped(&format!("standing by while {holder} has the lease")))
            }
            _ => Ok("ok".into()),
        }
    }

    /// Whether every database that was found has a backup that works.
    pub(crate) fn is_backed_up(&self) -> bool {
        self.refused.is_empty()
            && self.parts.iter().all(|status| status.held.is_none() || failure(status).is_none())
    }

    pub(super) fn metrics(&self) -> Result<String, std::fmt::Error> {
        let (mut registry, now) = (Registry::with_prefix("mvcc_log"), SystemTime::now());
        let age = |time| now.duration_since(time).unwrap_or_default().as_secs_f64();
        let mut gauge = |name: &str, help: &str, read: &dyn Fn(&Status) -> Option<f64>| {
            let family = Family::<Labels, Gauge<f64, AtomicU64>>::default();
            self.each(read)
                .for_each(|(labels, value)| _ = family.get_or_create(&labels).set(value));
            registry.register(name, help, family);
        };
        gauge("up", "0 while it is failing", &|status| {
            Some(f64::from(u8::from(failure(status).is_none())))
        });
        gauge("lag_seconds", "The age of the oldest commit that it lacks", &|status| {
            Some(status.behind_since.map_or(0.0, age))
        });
        gauge("lag_bytes", "The length of the log that it lacks", &|status| {
            Some(status.behind_bytes as f64)
        });
        gauge("last_commit_timestamp_seconds", "When it last took a commit", &|status| {
            Some(status.last_commit_at?.duration_since(SystemTime::UNIX_EPOCH).ok()?.as_secs_f64())
        });
        gauge(
            "backup_age_seconds",
            "How long ago the backup was last known to have every commit",
            &|status| status.held.and(status.complete_at.or(status.behind_since)).map(age),
        );
        gauge(
            "commit_wait_seconds",
            "How long the oldest durable commit has waited for the archive",
            &|status| status.held.map(|_| status.commit_wait.unwrap_or_default().as_secs_f64()),
        );
        let mut counter = |name: &str, help: &str, read: &dyn Fn(&Status) -> Option<f64>| {
            let family = Family::<Labels, Counter<f64, AtomicU64>>::default();
            self.each(read)
                .for_each(|(labels, value)| _ = family.get_or_create(&labels).inc_by(value));
            registry.register(name, help, family);
        };
        counter("rows", "Rows that the target has committed", &|status| {
            status.rows.map(|rows| rows as f64)
        });
        counter(
            "gaps",
            "Breaks in a backup, and gaps that a target bridged with a snapshot",
            &|status| Some(status.gaps as f64),
        );
        counter("errors", "Failed attempts", &|status| Some(status.errors as f64));
        counter(
            "checkpoint_hold_seconds",
            "How long the application has waited in checkpoints",
            &|status| status.held.map(|held| held.as_secs_f64()),
        );
        for (name, help, value) in [
            ("databases", "Databases that are served", self.databases),
            ("standby", "1 while another service has the archives", self.holder.is_some().into()),
            (
                "refused_databases",
                "Databases that were found, and cannot be served",
                self.refused.len(),
            ),
            (
                "reload_failed",
                "1 if the file was refused when it was last read",
                self.is_file_refused.into(),
            ),
        ] {
            let gauge = Gauge::<i64>::default();
            gauge.set(value as i64);
            registry.register(name, help, gauge);
        }
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &registry).map(|()| text)
    }

    fn each<'a>(
        &'a self,
        read: &'a dyn Fn(&Status) -> Option<f64>,
    ) -> impl Iterator<Item = (Labels, f64)> + 'a {
        self.parts.iter().filter_map(move |status| {
            Some((
                [("database", status.part.database.clone()), ("target", status.part.name.clone())],
                read(status)?,
            ))
        })
    }
}

fn failure(status: &Status) -> Option<&str> {
    let lacks_pages = status
        .lacks_pages_since
        .is_some_and(|since| since.elapsed().is_ok_and(|age| age > TIME_FOR_PAGES));
    (status.failure.as_deref())
        .or(lacks_pages
            .then_some("the newest commit cannot be restored until all pages are stored"))
        .or(status
            .commit_wait
            .filter(|&wait| wait > TIME_FOR_COMMIT)
            .map(|_| "its store is slow, or does not answer"))
}
