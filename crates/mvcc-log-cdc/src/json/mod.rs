//! Events as JSON.

mod batch;
mod connect;
mod connect_type;
mod debezium;
mod encoder;
mod keyed;
mod lines;
mod names;
mod native;
mod options;
mod retraction;
mod short_row;
mod sink;
mod text;
mod writer;

pub use self::encoder::JsonEncoder;
pub use self::keyed::{KeyedEvent, Retract};
pub use self::lines::JsonLines;
pub use self::options::{JsonFormat, JsonOptions, Stamp};
pub use self::retraction::HeldRow;
pub use self::writer::{EventKind, EventPiece};
