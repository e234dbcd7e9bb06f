//! The libraries' errors and notices, with the next step worded for the command line.

use std::error::Error;

use mvcc_log_archive::ArchiveError;
use mvcc_log_cdc::{CdcError, HidingNotice, JsonFormat, Notice, Remedy};
use mvcc_log_replicate::{Assumption, Event, Remedy as TargetRemedy, ReplicateError};

const TAKE_SNAPSHOT: &str = "read the database file or its archive with --snapshot or --on-gap snapshot; for a database file, --archive can give the missing commits from a backup";

/// An error as one line. A library's error displays its own cause, so the chain ends at the first of those.
pub(crate) fn explain(error: &anyhow::Error) -> String {
    let mut parts = Vec::new();
    for link in error.chain() {
        parts.push(reworded(link).unwrap_or_else(|| link.to_string()));
        if is_from_a_library(link) {
            break;
        }
    }
    parts.join(": ")
}

/// Like [`explain`], for a library's error.
pub(crate) fn cause(error: impl Into<anyhow::Error>) -> String {
    explain(&error.into())
}

fn is_from_a_library(error: &(dyn Error + 'static)) -> bool {
    error.is::<CdcError>()
        || error.is::<ArchiveError>()
        || error.is::<ReplicateError>()
        || error.is::<mvcc_log_ledger::Error>()
}

fn reworded(error: &(dyn Error + 'static)) -> Option<String> {
    if let Some(error) = error.downcast_ref::<ReplicateError>() {
        return match error.source_error() {
            Some(error) => reworded(error),
            None => Some(format!("{}; {}", error.problem(), target_remedy(error.remedy()?))),
        };
    }
    match (error.downcast_ref::<CdcError>(), error.downcast_ref()) {
        (Some(error), _) | (_, Some(ArchiveError::Source(error))) => {
            Some(format!("{}; {}", error.problem(), remedy(error.remedy())))
        }
        (_, Some(ArchiveError::Refused { path, reason, remedy: step, .. })) => {
            Some(format!("{}: {reason}; {}", path.display(), remedy(*step)))
        }
        _ => None,
    }
}

fn remedy(remedy: Remedy) -> String {
    match remedy {
        Remedy::GiveKey => "give its key with --key-file or MVCC_LOG_KEY".into(),
        Remedy::TakeSnapshot => TAKE_SNAPSHOT.into(),
        Remedy::TakeSnapshotOrDeclareSingleWriter => format!(
            "if writers never overlap and the database has not left MVCC mode, --single-writer accepts this; \
             otherwise {TAKE_SNAPSHOT}"
        ),
        Remedy::TakeSnapshotOrHoldCheckpoints => format!(
            "{TAKE_SNAPSHOT}. If checkpoints are often too quick to watch, `mvcc-log backup DATABASE ARCHIVE -- COMMAND` holds each until it is saved"
        ),
        Remedy::StartOver => "start again with --snapshot, or with --resync for a replica".into(),
        Remedy::ExcludeTable => "`changes` and `replicate` can leave it out with --exclude".into(),
        Remedy::InspectFrames => "`mvcc-log inspect --frames` shows the frames around it".into(),
        Remedy::ListArchive => "`mvcc-log archive list` shows what it holds".into(),
        Remedy::Overwrite => "choose another output, or replace it with --force".into(),
        Remedy::Adopt => {
            "give each database its own archive, or let this one take it over with --adopt".into()
        }
        Remedy::CatchUpOrAdopt => "bring it up to date with `mvcc-log restore ARCHIVE DATABASE --force`, which keeps the old files if they have anything else; or let it take the archive over with --adopt".into(),
        Remedy::ChooseStaging => "choose a folder with --staging".into(),
        Remedy::RestoreBefore => "`mvcc-log restore ARCHIVE OUT --before POSITION` gives the database as it was just before".into(),
        Remedy::NameHiddenColumn => "check the patterns against today's table and column names, or give --show-column for what is not secret; an existing replica then needs --resync".into(),
        Remedy::AcceptStoredForm => "pass on its stored form with --as-stored, or leave it out with --exclude-column or --exclude".into(),
        Remedy::GiveArchiveKey => "give its key with --archive-key-file or MVCC_LOG_ARCHIVE_KEY".into(),
        Remedy::SealCopy => "go without --archive-key-file and MVCC_LOG_ARCHIVE_KEY, or make a sealed copy with `mvcc-log archive copy ARCHIVE NEW --to-key-file FILE`".into(),
        Remedy::SealArchive => "to encrypt the archive, give the key with --archive-key-file or MVCC_LOG_ARCHIVE_KEY; otherwise go without --key-file and MVCC_LOG_KEY".into(),
        Remedy::RestoreFirst => "restore it first with --restore, or `restore = true` in the file of `serve`; if it is no longer wanted, move its archive away".into(),
        Remedy::ReadBackup => "run `mvcc-log backup DATABASE ARCHIVE -- COMMAND`, and give ARCHIVE as the source; without --follow, `changes --snapshot`, `replicate` and `query` read its present rows".into(),
        Remedy::GiveNewKey => "give one with --new-key-file".into(),
        other => other.to_string(),
    }
}

fn target_remedy(remedy: &TargetRemedy) -> String {
    let words = match remedy {
        TargetRemedy::Resync => "repair the replica with --resync",
        TargetRemedy::CheckpointAndResync => {
            "run PRAGMA wal_checkpoint(TRUNCATE) in the source, and then replicate its database file with --resync"
        }
        TargetRemedy::Exclude => "leave the table out with --exclude",
        TargetRemedy::GiveDatabaseOrExclude => {
            "give the database file, or leave the table out with --exclude"
        }
        TargetRemedy::RenameOrExclude => {
            "rename that object, or leave the source's table out with --exclude"
        }
        TargetRemedy::SameColumns => {
            "give its key with --hash-key-file or MVCC_LOG_HASH_KEY, and its own --exclude-column and --hash-column or none"
        }
        TargetRemedy::SameFilterOrResync => {
            "give the same --table and --exclude, and hide the same columns with the same key, or change them with --resync"
        }
        TargetRemedy::SameSourceOrResync => {
            "give the source or --source-name that it has, or replace its rows with this source's with --resync"
        }
        TargetRemedy::CheckFilter => "check the pattern of --table",
        TargetRemedy::ReplicateFirst => "run `mvcc-log replicate` first",
        TargetRemedy::MeasureLag => "use `mvcc-log status`",
        TargetRemedy::OtherSchema => "choose another --schema",
        TargetRemedy::GrantOrOtherSchema => "grant the user that right, or give another --schema",
        TargetRemedy::ParkValues => {
            "run again with --on-bad-value park, or give the column another type with --type TABLE.COLUMN=TYPE, where `any` holds every value"
        }
        TargetRemedy::SameEvents(events) => {
            let format = if events.format == JsonFormat::Debezium { "debezium" } else { "json" };
            let integers = if events.int_strings { " --int-strings" } else { "" };
            let schemas = if events.schemas { " --schemas" } else { "" };
            return format!("give --format {format}{integers}{schemas}, or choose another stream");
        }
        TargetRemedy::RaiseMessageLimit => {
            "raise the server's max_payload and the stream's max_msg_size, or leave the table out with --exclude and --resync"
        }
        TargetRemedy::CheckReplicas => {
            "check --replicas and the account's limits, or create it yourself"
        }
        other => return other.to_string(),
    };
    words.into()
}

pub(crate) fn event(event: &Event) -> String {
    match event {
        Event::NotNative { .. } => format!("{event}; --types native converts them"),
        Event::Assumed { assumption, .. } => {
            let step = match assumption {
                Assumption::JulianDays | Assumption::Seconds | Assumption::Milliseconds => {
                    "to give their unit, use --type TABLE.COLUMN=timestamp:s, or :ms, :us, :ns or :julian"
                }
                Assumption::FifteenDigits => "--type TABLE.COLUMN=numeric keeps all digits",
                _ => "--type TABLE.COLUMN=any keeps them as they are",
            };
            format!("{event}; {step}")
        }
        Event::DefaultChanged { .. } | Event::Respelled { .. } => format!(
            "{event}; check with `mvcc-log diff`, and repair with --resync after a checkpoint"
        ),
        Event::Retrying { problem, remedy: Some(remedy), delay, .. } => {
            format!("{problem}; {}; trying again in {delay:?}", target_remedy(remedy))
        }
        other => other.to_string(),
    }
}

pub(crate) fn notice(notice: &Notice) -> String {
    match notice {
        Notice::Hiding(HidingNotice::ColumnFollowed { table, column, .. }) => {
            format!("{notice}; --show-column {:?} shows it", format!("{table}.{column}"))
        }
        Notice::Hiding(HidingNotice::TableFollowed { table, .. }) => {
            format!("{notice}; --show-column {:?} keeps it", format!("{table}.*"))
        }
        Notice::FilterKeepsNothing => "no table matches --table yet; check the pattern".into(),
        other => other.to_string(),
    }
}
