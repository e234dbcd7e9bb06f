//! What `/metrics` and `/health` say.

use std::sync::atomic::AtomicU64;
use std::time::SystemTime;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use super::roster::Roster;
use super::served::{Tally, lock};
use crate::text;

/// The `target` label of a database's backup.
const BACKUP: &str = "backup";

type Labels = [(&'static str, String); 2];

/// A backup or a target, as it stands.
#[derive(Default)]
pub(super) struct Part {
    database: String,
    target: String,
    tally: Tally,
    behind_since: Option<SystemTime>,
    behind_bytes: u64,
    last_commit_at: Option<SystemTime>,
    rows: Option<u64>,
    complete_at: Option<SystemTime>,
    held_seconds: Option<f64>,
}

/// The whole service at one moment.
pub(super) struct Picture {
    parts: Vec<Part>,
    refused: Vec<String>,
    databases: usize,
    is_file_refused: bool,
}

impl Picture {
    pub(super) fn of(roster: &Roster) -> Self {
        let mut parts = Vec::new();
        for served in roster.served.values() {
            let (backup, heard) = (served.backup.status(), lock(&served.heard));
            parts.push(Part {
                database: served.label.clone(),
                target: BACKUP.into(),
                tally: heard.tally.clone(),
                behind_since: backup.behind_since,
                behind_bytes: backup.behind_bytes,
                last_commit_at: backup.last_commit_at,
                complete_at: backup.complete_at,
                held_seconds: Some(backup.held.as_secs_f64()),
                ..Part::default()
            });
            parts.extend(heard.targets.iter().map(|target| {
                let status = target.replica.status();
                Part {
                    database: served.label.clone(),
                    target: target.label.clone(),
                    tally: target.tally(),
                    // A target also lacks what its backup lacks.
                    behind_since: status.behind_since.into_iter().chain(backup.behind_since).min(),
                    behind_bytes: status.behind_bytes + backup.behind_bytes,
                    last_commit_at: status.last_commit_at,
                    rows: Some(status.rows),
                    ..Part::default()
                }
            }));
        }
        let refused =
            roster.refused.iter().map(|(path, reason)| format!("{}: {reason}", path.display()));
        let (databases, is_file_refused) = (roster.served.len(), roster.is_file_refused);
        Self { parts, refused: refused.collect(), databases, is_file_refused }
    }

    /// One line for each part that is failing.
    pub(super) fn failures(&self) -> Vec<String> {
        let failing = self.parts.iter().filter_map(|part| {
            Some(format!("{}: {}: {}", part.database, part.target, part.tally.failure.as_ref()?))
        });
        failing.chain(self.refused.iter().cloned()).map(|line| text::escaped(&line)).collect()
    }

    pub(super) fn metrics(&self) -> Result<String, std::fmt::Error> {
        let (mut registry, now) = (Registry::with_prefix("mvcc_log"), SystemTime::now());
        let age = |time| now.duration_since(time).unwrap_or_default().as_secs_f64();
        let mut gauge = |name: &str, help: &str, read: &dyn Fn(&Part) -> Option<f64>| {
            let family = Family::<Labels, Gauge<f64, AtomicU64>>::default();
            self.each(read)
                .for_each(|(labels, value)| _ = family.get_or_create(&labels).set(value));
            registry.register(name, help, family);
        };
        gauge("up", "0 while it is failing", &|part| {
            Some(f64::from(u8::from(part.tally.failure.is_none())))
        });
        gauge("lag_seconds", "The age of the oldest commit that it lacks", &|part| {
            Some(part.behind_since.map_or(0.0, age))
        });
        gauge("lag_bytes", "The length of the log that it lacks", &|part| {
            Some(part.behind_bytes as f64)
        });
        gauge("last_commit_timestamp_seconds", "When it last took a commit", &|part| {
            Some(part.last_commit_at?.duration_since(SystemTime::UNIX_EPOCH).ok()?.as_secs_f64())
        });
        gauge(
            "backup_age_seconds",
            "How long ago the backup was last known to have every commit",
            &|part| part.held_seconds.and(part.complete_at.or(part.behind_since)).map(age),
        );
        let mut counter = |name: &str, help: &str, read: &dyn Fn(&Part) -> Option<f64>| {
            let family = Family::<Labels, Counter<f64, AtomicU64>>::default();
            self.each(read)
                .for_each(|(labels, value)| _ = family.get_or_create(&labels).inc_by(value));
            registry.register(name, help, family);
        };
        counter("rows", "Rows that the target has committed", &|part| {
            part.rows.map(|rows| rows as f64)
        });
        counter(
            "gaps",
            "Breaks in a backup, and gaps that a target bridged with a snapshot",
            &|part| Some(part.tally.gaps as f64),
        );
        counter("errors", "Failed attempts", &|part| Some(part.tally.errors as f64));
        counter(
            "checkpoint_hold_seconds",
            "How long the application has waited in checkpoints",
            &|part| part.held_seconds,
        );
        for (name, help, value) in [
            ("databases", "Databases that are served", self.databases),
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
        read: &'a dyn Fn(&Part) -> Option<f64>,
    ) -> impl Iterator<Item = (Labels, f64)> + 'a {
        self.parts.iter().filter_map(move |part| {
            Some((
                [("database", part.database.clone()), ("target", part.target.clone())],
                read(part)?,
            ))
        })
    }
}
