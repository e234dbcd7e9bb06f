//! The binary against the real engine. These need the engine driver, which takes minutes to build, so they are ignored
//! by default: `cargo test -p mvcc-log-cli --test engine -- --ignored`.

mod additions;
#[cfg(target_os = "linux")]
mod backup;
#[path = "../common/mod.rs"]
mod common;
mod copies;
mod differential;
mod follow;
mod hidden;
mod old_rows;
mod past;
mod recovery;
mod schema;
#[cfg(target_os = "linux")]
mod serve;
mod user_types;
