//! `cargo xtask`: the workspace's own tools.

mod ci;
mod clients;
mod codegen;
mod compat;
mod dependencies;
mod engine;
mod fuzz;
mod kafka;
mod notices;
mod package;
mod portable;
mod services;
mod shell;

use anyhow::Result;
use clap::Parser;

#[derive(Parser)]
enum Task {
    /// Generate the wire types from proto/.
    Codegen {
        /// Fail if the committed code is not what would be generated.
        #[arg(long)]
        check: bool,
    },
    /// Run every check that needs no server, or only the named ones.
    Ci {
        #[arg(value_enum)]
        checks: Vec<ci::Check>,
        /// Leave this check out.
        #[arg(long, value_enum)]
        skip: Vec<ci::Check>,
    },
    /// Run the suite of every target against real PostgreSQL, NATS and Kafka servers.
    Services,
    /// Build the wheel and the npm package, into target/packages. Needs Python and npm.
    Packages(clients::Packages),
    /// Run the Kafka tests at full size, with a cluster, Flink and Kafka Connect.
    Kafka {
        /// Measure the target against a bare producer instead.
        #[arg(long)]
        bench: bool,
    },
    /// Compare changes, replicas and conversions with the real engine on random workloads.
    Differential {
        /// A count, or a range such as 17..18.
        #[arg(long, default_value = "1000")]
        seeds: String,
    },
    /// Fuzz the parsers. Needs `cargo install cargo-fuzz`.
    Fuzz {
        /// Only these targets.
        targets: Vec<String>,
        /// How long to run each.
        #[arg(long, default_value_t = 300)]
        seconds: u64,
    },
    /// Run us and Turso's own tools side by side, and print the ratios.
    Bench {
        /// Only the jobs whose name contains one of these.
        jobs: Vec<String>,
    },
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Codegen { check } => codegen::run(check),
        Task::Ci { checks, skip } => ci::run(&checks, &skip),
        Task::Services => services::run().and_then(|()| kafka::check()),
        Task::Kafka { bench: false } => kafka::test_at_length(),
        Task::Kafka { bench: true } => kafka::bench(),
        Task::Packages(packages) => packages.run(),
        Task::Differential { seeds } => engine::differential(&seeds),
        Task::Fuzz { targets, seconds } => fuzz::run(&targets, seconds),
        Task::Bench { jobs } => engine::bench(&jobs),
    }
}
