//! Two hosts and one archive, on a simulated engine, store and clock. The tests give each turn, so nothing waits.

mod application;
mod bucket;
mod checks;
mod host;
mod lease;
mod simulation;
mod timelines;
mod times;
