//! What only the real binary can show of each target: kills, flags, variables, its log and `serve`. What the targets do
//! with a source is tested in `mvcc-log-replicate`.
//!
//! Tests that need a server or the engine are ignored unless asked for; `cargo xtask services` runs them, except
//! for the module `kafka_at_length`, which `cargo xtask kafka` runs.

#[path = "../common/mod.rs"]
mod common;
mod driven;
#[cfg(feature = "kafka")]
mod kafka;
#[cfg(feature = "kafka")]
mod kafka_at_length;
mod nats;
mod postgres;
mod sqlite;
mod suite;

/// A module with each of the suite's named tests, run against one server.
macro_rules! run_suite {
    ($module:ident, $sink:ty, $($test:ident),*) => {
        mod $module {
            run_suite!(@tests $sink, kills_lose_and_double_nothing, no_file_has_a_hidden_value);
            run_suite!(@tests $sink, a_backup_of_sqlite_feeds_it);
            run_suite!(@tests $sink, the_log_tells_of_the_run_and_of_no_value, $($test),*);
        }
    };
    (@tests $sink:ty, $($test:ident),*) => {
        $(#[test] #[ignore = "needs a server"] fn $test() { crate::suite::$test::<$sink>() })*
    };
}

run_suite!(
    on_postgres,
    mvcc_log_servers::Postgres,
    a_follower_reports_and_a_missing_source_is_recorded
);
run_suite!(
    on_nats,
    mvcc_log_servers::Nats,
    a_follower_reports_and_a_missing_source_is_recorded,
    serve_sends_each_event_once
);
#[cfg(feature = "kafka")]
run_suite!(on_kafka, mvcc_log_servers::sinks::Kafka, serve_sends_each_event_once);
