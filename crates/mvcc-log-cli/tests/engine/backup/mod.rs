//! `backup` and `restore` beside the real engine.

mod application;
mod command;
mod copy;
mod durable;
mod failures;
mod fleet;
mod hold;
mod restores;
mod sealed;
mod standby;
mod timelines;
