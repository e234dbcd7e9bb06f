//! The binary on files that the real engine wrote, and on logs from our writer where size or damage is the point.

#[path = "../common/mod.rs"]
mod common;

#[cfg(target_os = "linux")]
mod backup;
mod changes;
mod convert;
mod crashes;
mod debezium;
mod follow;
mod hidden;
mod inspect;
#[cfg(target_os = "linux")]
mod keeper;
mod ledger;
mod limits;
mod logging;
mod old_rows;
mod places;
mod query;
mod replicate;
#[cfg(target_os = "linux")]
mod serve;
mod status;
mod stored;

mod unhappy;
