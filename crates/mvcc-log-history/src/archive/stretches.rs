//! The times for which an archive knows its database's state.
//!
//! A stretch is a while in which one backup watched by one clock. Times rise within it, and need not from one stretch to
//! the next, so a clock that was wrong spoils only its own.

use super::{Archived, Record, Time};

/// A state: a generation, and the offset in its log up to which commits count.
pub(super) type Spot = (u64, u64);

/// A while in which every commit was seen as it was made.
#[derive(Debug, Clone, Copy)]
pub struct Stretch {
    /// When it begins.
    pub from: Time,
    /// When it ends.
    pub to: Time,
    pub(super) first: Spot,
    pub(super) last: Spot,
    pub(super) lead_up: LeadUp,
    /// Format 2 did not tell its runs apart, and kept its times from going back.
    is_of_format_2: bool,
    /// It is only the moment at which a backup found changes that nothing had watched.
    is_finding: bool,
}

/// What happened between a stretch and the one before.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum LeadUp {
    Nothing,
    /// Commits that the archive has, without their times.
    Commits,
    /// A break, damage, or all that is before the archive.
    Break,
}

/// An archive's stretches, in the order of its history.
#[derive(Debug, Clone, Default)]
pub struct Stretches(Vec<Stretch>);

impl Stretch {
    /// The numbers of the generations that it begins and ends in.
    pub fn generations(&self) -> std::ops::RangeInclusive<u64> {
        self.first.0..=self.last.0
    }

    /// Its state at the end, as a stretch that goes on to `to`.
    fn lasting(&self, to: Time) -> Self {
        Self { from: self.to, to, first: self.last, ..*self }
    }
}

impl Stretches {
    /// All of them.
    pub fn all(&self) -> &[Stretch] {
        &self.0
    }

    /// Takes note of a record, which `newest` has taken in already.
    pub(super) fn add(&mut self, record: &Record, newest: &Archived) {
        let Some(begin) = newest.begin() else { return };
        let spot =
            (newest.sequence(), begin.repeats.max(newest.end.map(|end| end.offset)).unwrap_or(0));
        let (time, lead_up, is_finding) = match record {
            Record::Begin(_) if newest.follows_break() || self.0.is_empty() => {
                (begin.time, Some(LeadUp::Break), begin.is_unwatched)
            }
            Record::Begin(_) if begin.is_unwatched => (Time(0), None, false),
            Record::Begin(_) => (begin.time, None, false),
            Record::Frames(chunk) => match chunk.commits {
                Some(commits) if Some(commits.end) > begin.repeats => {
                    let is_unwatched = chunk.unwatched_since.is_some();
                    (commits.time, is_unwatched.then_some(LeadUp::Commits), is_unwatched)
                }
                _ => return,
            },
            Record::Watch(time) => (*time, Some(LeadUp::Nothing), false),
            Record::Seen(seen) => (seen.time, None, false),
            Record::Pages(_) | Record::Image(_) => return,
        };
        if let Some(lead_up) = lead_up {
            // What a backup finds comes in several steps, and only the last one is a state of that moment.
            let earlier = self.0.pop_if(|last| is_finding && last.is_finding);
            let is_begin = matches!(record, Record::Begin(_));
            self.0.push(Stretch {
                from: time,
                to: time,
                first: spot,
                last: spot,
                lead_up: earlier.map_or(lead_up, |earlier| earlier.lead_up.max(lead_up)),
                is_of_format_2: begin.lineage.is_none() && is_begin && !is_finding,
                is_finding,
            });
        } else if let Some(last) = self.0.last_mut() {
            (last.to, last.last) = (last.to.max(time), spot);
        }
    }

    /// The stretches that have `time`. There are several only if a clock was wrong. `known_until` extends the last one.
    pub(super) fn covering(&self, time: Time, known_until: Option<Time>) -> Vec<Stretch> {
        // A client that has only milliseconds rounds a commit's time up.
        let is_rounded_from = |end: Time| end.0.checked_next_multiple_of(1000) == Some(time.0);
        let has_it = |stretch: &Stretch| (stretch.from..=stretch.to).contains(&time);
        let rounded =
            self.0.iter().rfind(|it| is_rounded_from(it.to)).filter(|_| !self.0.iter().any(has_it));
        if let Some(rounded) = rounded {
            return vec![*rounded];
        }
        let newer = || self.0.iter().filter(|stretch| !stretch.is_of_format_2);
        let idle = self.0.last().zip(known_until).map(|(last, until)| last.lasting(until));
        let mut watched: Vec<_> = newer().copied().chain(idle).filter(has_it).collect();
        // One may end at the very moment at which the next begins.
        if let Some(last) = watched.last().copied().filter(|last| last.from == time) {
            watched.retain(|stretch| stretch.to != time || stretch.last == last.last);
        }
        if !watched.is_empty() {
            return watched;
        }
        // Another stretch within a range shows that a wrong clock has widened it.
        let is_clear = |from: Time, to: Time| !newer().any(|it| from < it.to && it.from < to);
        let old =
            self.0.iter().filter(|it| it.is_of_format_2 && has_it(it) && is_clear(it.from, time));
        let pauses = self.0.windows(2).filter(|pair| pair[1].lead_up == LeadUp::Nothing);
        let pauses = pauses.map(|pair| pair[0].lasting(pair[1].from));
        // A pause that ends in the future has ended earlier, by a clock that was ahead.
        let pauses =
            pauses.filter(|it| has_it(it) && it.to <= Time::now() && is_clear(it.from, it.to));
        Vec::from_iter(old.copied().next_back().into_iter().chain(pauses))
    }

    /// For a time that no stretch has: the one that ends last before it, and the one after that in the history.
    pub(super) fn around(&self, time: Time) -> (Option<&Stretch>, Option<&Stretch>) {
        let before = self.0.iter().enumerate().filter(|(_, stretch)| stretch.to < time);
        match before.max_by_key(|(_, stretch)| stretch.to) {
            Some((index, before)) => (Some(before), self.0.get(index + 1)),
            None => (None, self.0.first()),
        }
    }
}
