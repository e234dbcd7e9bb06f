//! `backup` and `restore` beside the real engine.

mod application;
mod command;
mod failures;
mod hold;
mod restores;
mod timelines;
