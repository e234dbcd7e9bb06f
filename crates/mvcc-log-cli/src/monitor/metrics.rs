//! What `/metrics` and `/health` say.

use std::sync::atomic::AtomicU64;
use std::time::{Duration, SystemTime};

use mvcc_log_service::{Part, Status};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;

use crate::text;

/// A new database's first pages take a moment, which is no failure.
const TIME_FOR_PAGES: Duration = Duration::from_secs(2);

/// A durable commit takes one request, so a longer wait is a failure.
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
            let family = self.family(read, Gauge::<f64, AtomicU64>::set);
            registry.register(name, help, family);
        };
        gauge("up", "0 while it is failing", &|it| Some(f64::from(failure(it).is_none())));
        gauge("lag_seconds", "The age of the oldest commit that it lacks", &|it| {
            Some(it.behind_since.map_or(0.0, age))
        });
        gauge("lag_bytes", "The length of the log that it lacks", &|it| {
            Some(it.behind_bytes as f64)
        });
        gauge("last_commit_timestamp_seconds", "When it last took a commit", &|it| {
            Some(it.last_commit_at?.duration_since(SystemTime::UNIX_EPOCH).ok()?.as_secs_f64())
        });
        gauge(
            "backup_age_seconds",
            "How long ago the backup was last known to have every commit",
            &|it| it.held.and(it.complete_at.or(it.behind_since)).map(age),
        );
        gauge(
            "commit_wait_seconds",
            "How long the oldest durable commit has waited for the archive",
            &|it| it.held.map(|_| it.commit_wait.unwrap_or_default().as_secs_f64()),
        );

        let mut counter = |name: &str, help: &str, read: &dyn Fn(&Status) -> Option<f64>| {
            registry.register(name, help, self.family(read, Counter::<f64, AtomicU64>::inc_by));
        };
        counter("rows", "Rows that the target has committed", &|it| Some(it.rows? as f64));
        counter(
            "gaps",
            "Breaks in a backup, and gaps that a target bridged with a snapshot",
            &|it| Some(it.gaps as f64),
        );
        counter("errors", "Failed attempts", &|it| Some(it.errors as f64));
        counter(
            "checkpoint_hold_seconds",
            "How long the application has waited in checkpoints",
            &|it| Some(it.held?.as_secs_f64()),
        );

        let mut overall = |name: &str, help: &str, value: usize| {
            registry.register(name, help, ConstGauge::new(value as i64));
        };
        let (refused, reload_failed) = (self.refused.len(), self.is_file_refused.into());
        overall("databases", "Databases that are served", self.databases);
        overall(
            "standby",
            "1 while another service has the archives",
            self.holder.is_some().into(),
        );
        overall("refused_databases", "Databases that were found, and cannot be served", refused);
        overall("reload_failed", "1 if the file was refused when it was last read", reload_failed);

        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &registry).map(|()| text)
    }

    /// One metric for each backup or target that `read` has a value for.
    fn family<M: Default>(
        &self,
        read: &dyn Fn(&Status) -> Option<f64>,
        set: fn(&M, f64) -> f64,
    ) -> Family<Labels, M> {
        let family = Family::<Labels, M>::default();
        for status in &self.parts {
            let Some(value) = read(status) else { continue };
            let Part { database, name } = status.part.clone();
            set(&family.get_or_create(&[("database", database), ("target", name)]), value);
        }
        family
    }
}

fn failure(status: &Status) -> Option<&str> {
    let is_late = |since: SystemTime| since.elapsed().is_ok_and(|age| age > TIME_FOR_PAGES);
    if status.failure.is_some() {
        status.failure.as_deref()
    } else if status.lacks_pages_since.is_some_and(is_late) {
        Some("the newest commit cannot be restored until all pages are stored")
    } else if status.commit_wait.is_some_and(|wait| wait > TIME_FOR_COMMIT) {
        Some("its store is slow, or does not answer")
    } else {
        None
    }
}
