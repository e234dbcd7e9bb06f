//! The options that choose tables and columns.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use mvcc_log_cdc::{ColumnFilter, HashKey, PatternError, StreamOptions, TableFilter};

use crate::args::{HASH_KEY_VARIABLE, read_secret};
use crate::exit::{Exit, usage};

#[derive(Args)]
#[command(next_help_heading = "Tables and columns")]
pub(crate) struct FilterArgs {
    /// Only tables that match this glob. Can be repeated.
    #[arg(long, value_name = "GLOB")]
    table: Vec<String>,
    /// No tables that match this glob, nor copies of them. Can be repeated.
    #[arg(long, value_name = "GLOB")]
    exclude: Vec<String>,
    /// In a table that such a pattern names, only these columns and the rowid. Both parts are globs. Can be repeated.
    #[arg(long, value_name = "TABLE.COLUMN")]
    include_column: Vec<String>,
    /// Leave these columns out. Both parts are globs. Can be repeated.
    #[arg(long, value_name = "TABLE.COLUMN")]
    exclude_column: Vec<String>,
    /// Replace these columns' values by keyed hashes, which still join. Can be repeated.
    #[arg(long, value_name = "TABLE.COLUMN")]
    hash_column: Vec<String>,
    /// Show these columns, which would be hidden as a copy of a hidden one. TABLE.* does so for a whole table.
    #[arg(long, value_name = "TABLE.COLUMN")]
    show_column: Vec<String>,
    /// Read the hashes' key, a secret text of 16 bytes or more, from this file instead of MVCC_LOG_HASH_KEY.
    #[arg(long, value_name = "FILE")]
    hash_key_file: Option<PathBuf>,
    /// Pass on the stored form of a user-defined type that cannot be decoded, instead of refusing it.
    #[arg(long)]
    as_stored: bool,
}

impl FilterArgs {
    pub(crate) fn apply(&self, options: &mut StreamOptions) -> Result<()> {
        let malformed = |error: PatternError| {
            usage(format!("{error}; put a backslash before a character that is meant as it is"))
        };
        let mut columns = ColumnFilter::new();
        for pattern in &self.exclude_column {
            columns = columns.excluding(pattern).map_err(malformed)?;
        }
        for pattern in &self.include_column {
            columns = columns.including(pattern).map_err(malformed)?;
        }
        for pattern in &self.show_column {
            columns = columns.showing(pattern).map_err(malformed)?;
        }
        if let Some(key) = self.hash_key()? {
            columns = columns.with_key(&key);
            for pattern in &self.hash_column {
                columns = columns.hashing(pattern, &key).map_err(malformed)?;
            }
        } else if !self.hash_column.is_empty() {
            return Err(Exit::Key.because(format!("--hash-column needs a secret key; give it with --hash-key-file or {HASH_KEY_VARIABLE}")));
        }
        options.filter = TableFilter::new(&self.table, &self.exclude).map_err(malformed)?;
        (options.columns, options.as_stored) = (columns, self.as_stored);
        Ok(())
    }

    fn hash_key(&self) -> Result<Option<HashKey>> {
        let secret = read_secret(self.hash_key_file.as_deref(), HASH_KEY_VARIABLE)?;
        let Some((text, origin)) = secret else { return Ok(None) };
        let cause = "not a key: it has to be text, such as what `openssl rand -hex 32` prints";
        let key = HashKey::from_text(&text);
        key.map(Some).ok_or_else(|| Exit::Key.because(format!("{origin}: {cause}")))
    }
}
