//! The library on SQLite replicas. The command line's suite kills processes, and has the real servers.

mod batching;
mod builder;
mod common;
mod first_load;
mod guards;
mod origin;
mod replica;
mod rivals;
mod selection;
mod types;
