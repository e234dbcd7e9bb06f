//! The TARGET argument and the options that go with it.

use std::ffi::OsString;

use anyhow::Result;
use clap::Args;
use mvcc_log_cdc::Source;
use mvcc_log_replicate::Address;

use crate::exit::{Exit, Failure, usage};

#[derive(Args)]
pub(crate) struct TargetArgs {
    /// A SQLite file.
    target: OsString,
}

impl TargetArgs {
    pub(crate) fn address(&self, source: Option<&Source>) -> Result<Address> {
        let address = Address::parse(&self.target).map_err(|error| usage(error.to_string()))?;
        if address.path().zip(source).is_some_and(|(path, source)| source.owns(path)) {
            let message = format!(
                "{address}: the target is a file of the source, which is never written; choose another"
            );
            return Err(Failure(Exit::Failed, message).into());
        }
        Ok(address)
    }
}
