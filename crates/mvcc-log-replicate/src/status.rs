use std::time::{Duration, SystemTime};

use mvcc_log_cdc::{
    CdcError, ChangeStream, ErrorKind, Position, Source, SourceKind, Start, Step, StreamOptions,
};

use crate::{Address, TargetState};

/// How far a position is behind its source.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Lag {
    /// The source has so many transactions after it, in so many bytes of log. A count of 0 means up to date.
    #[non_exhaustive]
    Transactions {
        /// The number of transactions.
        count: u64,
        /// Their stored size.
        bytes: u64,
        /// A moment by which the first of them had been made: when a backup saw it, or else the log's last write.
        since: Option<SystemTime>,
    },
    /// A checkpoint has removed what follows it, for this reason, so catching up takes a snapshot.
    Gap(String),
}

/// Counts what the source has after `position`. A position of another history is an error.
pub fn lag(source: &Source, position: Position, options: &StreamOptions) -> Result<Lag, CdcError> {
    let mut options = options.plainly(Start::After(position));
    options.only_logged_rows = true;
    let count = || {
        let mut stream = ChangeStream::open(source, options)?;
        let (mut count, mut bytes, mut since) = (0, 0, None);
        while let Some(step) = stream.next_step()? {
            if let Step::Transaction(transaction) = step {
                if count == 0 {
                    since = transaction.time()?.or_else(|| log_written_at(source));
                }
                count += 1;
                if let Some(frame) = transaction.frame() {
                    bytes += frame.position().offset - frame.frame().offset;
                }
            }
        }
        Ok(Lag::Transactions { count, bytes, since })
    };
    count().or_else(|error: CdcError| {
        if error.kind() == ErrorKind::Gap { Ok(Lag::Gap(error.cause())) } else { Err(error) }
    })
}

fn log_written_at(source: &Source) -> Option<SystemTime> {
    let log = match source.kind() {
        SourceKind::Database => source.path().canonicalize().ok()?.with_extension("db-log"),
        SourceKind::Log => source.path().to_owned(),
        _ => return None,
    };
    log.metadata().ok()?.modified().ok()
}

/// Why a target is not healthy.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Ailment {
    /// Its latest run failed with this error.
    #[error("its last run failed: {0}")]
    Failed(String),
    /// The source no longer has what follows its position, for this reason.
    #[error("it is behind a gap: {0}")]
    Gap(String),
    /// It lacks commits, and has not been up to date for this long.
    #[error("its lag is {} s", .0.as_secs())]
    Behind(Duration),
    /// Its follower has not reported for this long, and is dead, stuck or far behind.
    #[error("its follower has stopped reporting, {} s ago", .0.as_secs())]
    Silent(Duration),
}

/// All that is wrong with a target at `now`. A follower's report may be late by `max_lag`, and so may a commit.
///
/// A log has no times, so a target that lacks commits and has no follower counts as behind since its last update.
pub fn check_health(
    state: &TargetState,
    lag: Option<&Lag>,
    max_lag: Duration,
    now: SystemTime,
) -> Vec<Ailment> {
    let age = |time| now.duration_since(time).unwrap_or_default();
    let age_of_stored =
        |seconds| age(SystemTime::UNIX_EPOCH).saturating_sub(Duration::from_secs(seconds));
    let behind = match lag {
        Some(Lag::Gap(reason)) => Some(Ailment::Gap(reason.clone())),
        Some(&Lag::Transactions { count: 1.., since, .. }) => {
            let untended = state.updated_at.filter(|_| state.heartbeat.is_none());
            let time = since.map(age).max(untended.map(age_of_stored));
            time.filter(|&time| time > max_lag).map(Ailment::Behind)
        }
        _ => None,
    };
    let silent = state.heartbeat.and_then(|heartbeat| {
        // The stored time is rounded down to a second.
        let (silence, due) = (age_of_stored(heartbeat.at), heartbeat.interval.saturating_add(1));
        (silence > max_lag.saturating_add(Duration::from_secs(due)))
            .then_some(Ailment::Silent(silence))
    });
    [state.last_error.clone().map(Ailment::Failed), behind, silent].into_iter().flatten().collect()
}

/// Records an error that kept a run from starting, such as a missing source. Only a replica takes it.
pub fn record_failure(address: &Address, message: &str) {
    // With no source to compare with, this may be a Turso database that was given in the wrong place.
    let has_log = |path: &std::path::Path| {
        path.canonicalize().is_ok_and(|path| path.with_extension("db-log").exists())
    };
    let mut target = address.target();
    if !address.path().is_some_and(has_log) && matches!(target.state(), Ok(Some(_))) {
        target.record_error(Some(message));
    }
}

#[cfg(test)]
mod tests {
    use mvcc_log_format::CommitTs;

    use super::*;
    use crate::{Heartbeat, Selection};

    #[test]
    fn each_ailment_begins_just_past_its_limit() {
        let (seconds, epoch) = (Duration::from_secs, SystemTime::UNIX_EPOCH);
        let check = |state: &TargetState, lag: Option<&Lag>, now| {
            check_health(state, lag, seconds(30), epoch + seconds(now))
        };
        let lacking = |count, since| Lag::Transactions {
            count,
            bytes: 9,
            since: Some(epoch + seconds(since)),
        };
        let mut state =
            TargetState::new(Position::at_base(CommitTs(1), None), Selection::default(), 1);
        state.updated_at = Some(100);
        assert_eq!(check(&state, None, 9999), []);
        assert_eq!(check(&state, Some(&lacking(0, 0)), 9999), []);
        assert_eq!(check(&state, Some(&lacking(1, 120)), 130), []);
        assert_eq!(check(&state, Some(&lacking(1, 120)), 131), [Ailment::Behind(seconds(31))]);
        assert_eq!(check(&state, Some(&Lag::Gap("cut".into())), 100), [Ailment::Gap("cut".into())]);

        state.heartbeat = Some(Heartbeat { at: 500, interval: 5 });
        assert_eq!(check(&state, Some(&lacking(1, 510)), 536), []);
        assert_eq!(check(&state, Some(&lacking(1, 400)), 500), [Ailment::Behind(seconds(100))]);
        assert_eq!(check(&state, None, 537), [Ailment::Silent(seconds(37))]);
        state.last_error = Some("full".into());
        assert_eq!(check(&state, None, 0), [Ailment::Failed("full".into())]);
    }
}
