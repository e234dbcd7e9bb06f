//! One suite for every target, through the library, and what is particular to each server.
//!
//! Tests that need a server or the engine are ignored unless asked for; `cargo xtask services` runs them, except
//! for the modules `kafka_at_length`, which `cargo xtask kafka` runs, and `newer_nats`.

mod common;
#[cfg(feature = "kafka")]
mod kafka;
#[cfg(feature = "kafka")]
mod kafka_at_length;
mod nats;
mod nats_resuming;
mod postgres;
mod postgres_additions;
mod postgres_connection;
mod postgres_types;
mod suite;

/// A module with each of the suite's named tests, run against one sink.
macro_rules! run_suite {
    ($module:ident, $sink:ty, $($(#[$attribute:meta])* $test:ident),* $(,)?) => {
        mod $module {
            $(#[test] $(#[$attribute])* fn $test() { crate::suite::$test::<$sink>() })*
        }
    };
}

macro_rules! run_suite_on_server {
    ($module:ident, $sink:ty) => {
        run_suite!(
            $module,
            $sink,
            #[ignore = "needs a server"]
            every_scenario_arrives,
            #[ignore = "needs a server"]
            a_log_that_grows_frame_by_frame_arrives,
            #[ignore = "needs a server"]
            another_history_is_refused_until_resync,
            #[ignore = "needs a server"]
            other_data_is_refused,
            #[ignore = "needs a server"]
            a_newer_replicator_fences_the_older,
            #[ignore = "needs a server"]
            replicators_that_start_together_double_nothing,
            #[ignore = "needs a server"]
            random_workloads_with_gaps_arrive,
            #[ignore = "needs a server"]
            wide_workloads_with_gaps_arrive,
            #[ignore = "needs a server"]
            another_source_is_not_taken_for_a_gap,
            #[ignore = "needs a server"]
            custom_types_arrive_as_select_returns_them,
            #[ignore = "needs a server"]
            rows_that_change_with_no_frame_are_sent_anew,
            #[ignore = "needs a server"]
            server_restarts_lose_and_double_nothing,
            #[ignore = "needs a server"]
            lost_acknowledgements_lose_and_double_nothing,
            #[ignore = "needs a server"]
            a_silent_server_is_an_error,
        );
    };
}

run_suite!(
    on_sqlite,
    mvcc_log_servers::sinks::Sqlite,
    every_scenario_arrives,
    a_log_that_grows_frame_by_frame_arrives,
    another_history_is_refused_until_resync,
    other_data_is_refused,
    a_newer_replicator_fences_the_older,
    replicators_that_start_together_double_nothing,
    another_source_is_not_taken_for_a_gap,
    custom_types_arrive_as_select_returns_them,
    #[ignore = "needs the engine"]
    rows_that_change_with_no_frame_are_sent_anew,
    #[ignore = "needs the engine"]
    random_workloads_with_gaps_arrive,
    #[ignore = "needs the engine"]
    wide_workloads_with_gaps_arrive,
);
run_suite_on_server!(on_postgres, mvcc_log_servers::Postgres);
run_suite_on_server!(on_nats, mvcc_log_servers::Nats);
#[cfg(feature = "kafka")]
run_suite_on_server!(on_kafka, mvcc_log_servers::sinks::Kafka);
