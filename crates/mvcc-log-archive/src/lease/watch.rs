//! What a reader can learn from a writer's pulse: that an idle database has had no commit since the last segment.

use std::time::{Duration, Instant};

use mvcc_log_history::HistoryError;
use mvcc_log_history::archive::{Archive, Time};

use super::notes::{Beat, Claims, LOCK_FILE, Signature, end_token, length_of, read};
use crate::clock::between;

const POLL: Duration = Duration::from_millis(250);

/// The latest time at which the archive's writer has said that its last segment has every commit.
///
/// If that is before `wanted`, which has passed, this waits for the next beat of a writer that lives.
pub(crate) fn known_until(archive: &Archive, wanted: Time) -> Result<Option<Time>, HistoryError> {
    let (started, may_come) = (Instant::now(), wanted <= Time::now());
    while archive.index()?.confirmed_at() < Some(wanted) {
        // A reader may have no right to the pulse, which leaves it with the segments' own times.
        let beat = latest_beat(archive).ok().flatten();
        let index = archive.refresh()?;
        let Some((beat, age)) = beat else { break };
        let token = index.last_label().map(|last| end_token(last.writer, last.numbers.last));
        let until = token.filter(|token| beat.complete.contains(token)).map(|_| beat.time);
        let silence = age.max(between(beat.time, Time::now())).max(started.elapsed());
        if until >= Some(wanted) || !may_come || silence > length_of(beat.millis) {
            return Ok(until);
        }
        std::thread::sleep(POLL);
    }
    Ok(None)
}

fn latest_beat(archive: &Archive) -> Result<Option<(Beat, Duration)>, HistoryError> {
    let store = archive.store();
    if let Some((Signature { beat, .. }, age)) = read(&**store, LOCK_FILE)? {
        return Ok(beat.map(|beat| (beat, age)));
    }
    let claim = Claims::read(&**store)?.latest.filter(|claim| !claim.is_released);
    claim.map_or(Ok(None), |claim| claim.beat(store))
}
