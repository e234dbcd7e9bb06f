use std::borrow::Cow;
use std::fmt;

use mvcc_log_cdc::JsonOptions;

/// What to do about a [`ReplicateError`](crate::ReplicateError). It displays in words that fit any program.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Remedy {
    /// Run again with [`resync`](crate::ReplicateOptions::resync).
    Resync,
    /// Filter the table out.
    Exclude,
    /// Read the database file instead of a log by itself.
    GiveDatabase,
    /// Read the database file, or filter the table out.
    GiveDatabaseOrExclude,
    /// Rename the target's object that is in the table's way, or filter the table out.
    RenameOrExclude,
    /// Use the filter that the target was built with, or resync.
    SameFilterOrResync,
    /// Give the key of the target's hashes, and its own patterns for hidden columns or none.
    SameColumns,
    /// Check the filter's patterns.
    CheckFilter,
    /// Replicate to the target first.
    ReplicateFirst,
    /// Measure the target's [`lag`](crate::lag) instead of comparing it.
    MeasureLag,
    /// Use another PostgreSQL schema.
    OtherSchema,
    /// Grant the PostgreSQL user a right, or use another schema.
    GrantOrOtherSchema,
    /// Park the values that do not fit their PostgreSQL columns, or choose other types for those.
    ParkValues,
    /// Write events with these options, as the stream has them, or use another stream.
    SameEvents(JsonOptions),
    /// Let NATS take larger messages, or filter the table out and resync.
    RaiseMessageLimit,
    /// Check how many replicas the stream or topic is to have, and the account's limits.
    CheckReplicas,
    /// A step outside the program, such as freeing disk space.
    Other(Cow<'static, str>),
    /// Give the source, or the source's name, that the target has on record, or resync to change it.
    SameSourceOrResync,
    /// Checkpoint the source, so that its snapshot is past the change, and resync.
    CheckpointAndResync,
}

impl From<&'static str> for Remedy {
    fn from(step: &'static str) -> Self {
        Self::Other(step.into())
    }
}

impl fmt::Display for Remedy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Resync => "repair the replica with a resync",
            Self::CheckpointAndResync => "checkpoint the source, and then resync the replica",
            Self::Exclude => "exclude the table",
            Self::GiveDatabase => "give the database file",
            Self::GiveDatabaseOrExclude => "give the database file, or exclude the table",
            Self::RenameOrExclude => "rename that object, or exclude the source's table",
            Self::SameFilterOrResync => "give the same patterns, or change them with a resync",
            Self::SameSourceOrResync => "give the source or name that it has, or replace its rows with a resync",
            Self::SameColumns => "give the key of its hashes, and its own patterns for columns or none",
            Self::CheckFilter => "check the patterns",
            Self::ReplicateFirst => "replicate to it first",
            Self::MeasureLag => "measure its lag instead",
            Self::OtherSchema => "choose another schema",
            Self::GrantOrOtherSchema => "grant the user that right, or choose another schema",
            Self::ParkValues => "run again with such values parked, or give the column another type",
            Self::SameEvents(_) => "write the same, or choose another stream",
            Self::RaiseMessageLimit => {
                "raise the server's max_payload and the stream's max_msg_size, or exclude the table and resync"
            }
            Self::CheckReplicas => {
                "check the number of replicas and the account's limits, or create it yourself"
            }
            Self::Other(step) => step,
        })
    }
}
