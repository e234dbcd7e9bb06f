//! Stands in for seccomp where there is none.

use std::io;
use std::process::{Child, Command};
use std::sync::Arc;

use super::Held;

#[derive(Debug)]
pub(super) enum Listener {}

impl Listener {
    pub(super) fn install(_holds_syncs: bool) -> io::Result<Self> {
        Err(io::Error::new(io::ErrorKind::Unsupported, "that needs Linux on x86_64 or aarch64"))
    }

    pub(super) fn spawn_sharing(&self, _command: &mut Command) -> io::Result<Child> {
        match *self {}
    }

    pub(super) fn take(self: &Arc<Self>) -> io::Result<Option<Held>> {
        match **self {}
    }

    pub(super) fn answer(&self, _id: u64, _is_released: bool) {
        match *self {}
    }
}
