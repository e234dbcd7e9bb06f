//! The database file as a source: its schema, replay boundary and rows. It is read without any lock.

mod base;
mod btree;
mod digest;
mod finder;
pub(crate) mod header;
mod image;
mod live;
pub(crate) mod page;
mod rest;
mod stamp;
pub(crate) mod wal;

pub use self::wal::WalWriter;
pub(crate) use base::meta_root;
pub use base::{Base, HeaderValues};
pub use btree::Walk;
pub use digest::Digester;
pub(crate) use digest::{Fingerprint, Scope};
pub use finder::{Direction, RowFinder};
pub use image::DatabaseImage;
pub(crate) use image::{RESTORE, looks_like_database, page_size_in};
pub use live::wal_of;
pub(crate) use live::{LiveDatabase, Look, Stamp};
pub(crate) use page::PageNumbers;
pub(crate) use rest::RestingFile;
pub(crate) use stamp::StatusDigest;
pub use stamp::{FileStamp, is_moved_since_written};
pub(crate) use wal::WalState;
