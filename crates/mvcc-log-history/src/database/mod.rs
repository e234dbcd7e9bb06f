//! The database file as a source: its schema, replay boundary and rows. It is read without any lock.

mod base;
mod btree;
mod image;
mod live;
mod wal;

pub use base::{Base, HeaderValues};
pub use image::DatabaseImage;
pub(crate) use image::is_database;
pub(crate) use live::{FileStamp, LiveDatabase, Stamp, present};
