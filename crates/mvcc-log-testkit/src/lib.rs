//! What the workspace's tests share: engine-written fixtures with their right answers, a strict model that folds
//! events, random workloads, and a handle on the real engine. It judges the product, so its answers use none of it
//! beyond the frame layout. Only [`synthetic`] and [`simulated`] use the writer, to make inputs.

mod contents;
mod corpus;
mod engine;
pub mod logs;
mod model;
#[allow(missing_docs, reason = "the names say it")]
pub mod proxy;
pub mod s3;
pub mod simulated;
#[allow(missing_docs, reason = "the names say it")]
pub mod sources;
pub mod synthetic;
pub mod wait;
mod workload;

pub use contents::Contents;
pub use corpus::{Case, KEY_128, KEY_256, case, corpus, crashed, fixtures};
pub use engine::{Engine, SchemaEntry, Setup};
pub use model::{Model, parse_events, row_events, values_of_event};
pub use workload::Workload;
