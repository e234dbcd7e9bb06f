//! The real engine through our storage, judged by the stock engine and by the change stream.

mod archive;
#[path = "../../examples/support/dump.rs"]
mod dump;
mod faults;
mod faulty_io;
mod kills;
mod opening;
mod pruning;
mod scenarios;
#[path = "../../examples/support/script.rs"]
mod script;
mod support;
