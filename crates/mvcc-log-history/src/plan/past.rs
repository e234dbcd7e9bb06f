//! What a database held before a plan's first frame, for a consumer that wants old rows.

use super::{Generation, History, Plan, Snapshot};
use crate::archive::{Archive, Index, lacks_pages};
use crate::database::LiveDatabase;
use crate::{
    Base, DatabaseImage, ErrorKind, HistoryError, HistoryOptions, Position, Remedy, Start,
};

/// The pages that a [`Plan`] builds on. No checkpoint changes them.
#[allow(clippy::large_enum_variant, reason = "a stream has one")]
pub enum Past {
    /// A copy of them.
    Copied(Snapshot),
    /// The page image of an archived generation, and the generations from there up to the plan's.
    #[allow(missing_docs, reason = "the fields are explained by their variant")]
    Archived { archive: Archive, generations: std::ops::Range<u64> },
}

impl Past {
    /// The pages. Those of an archive are fetched as they are read.
    pub fn open(&self, options: &HistoryOptions) -> Result<Snapshot, HistoryError> {
        match self {
            Self::Copied(snapshot) => Ok(snapshot.clone()),
            Self::Archived { archive, generations } => {
                archive.lazy_snapshot(generations.start, options)
            }
        }
    }
}

impl History {
    /// Like [`plan`](Self::plan), with [`Plan::past`] filled in unless the source is a log by itself.
    pub fn plan_with_past(&self, start: Start) -> Result<Plan, HistoryError> {
        let mut history = self.clone();
        history.options.wants_past = true;
        let mut plan = history.plan(start)?;
        plan.past = plan.snapshot.clone().map(Past::Copied).or(plan.past);
        Ok(plan)
    }

    /// Runs `read` on the pages that the generation at `start` builds on, or else on the nearest that there are.
    ///
    /// A database's are read where they are, again if a checkpoint interferes. An archive's are fetched whole.
    pub fn read_pages<T>(
        &self,
        start: &Position,
        mut read: impl FnMut(&DatabaseImage, &Base) -> Result<T, HistoryError>,
    ) -> Result<T, HistoryError> {
        if let Some(Snapshot { image, base, .. }) = self.pages_in_wal_mode(start)? {
            return read(&image, &base);
        }
        let (mut live, mut is_current) = (None, false);
        if self.source.has_live_log() {
            let database = live.insert(LiveDatabase::new(self.source.path(), &self.options)?);
            is_current = Some(database.look()?.boundary) == start.boundary;
        }
        if let Some(archive) = self.source.archive().filter(|_| !is_current) {
            let index = archive.index()?;
            let with_image =
                || index.generations.iter().filter(|generation| index.has_image(generation));
            let earlier =
                with_image().rfind(|generation| Some(generation.boundary()) <= start.boundary);
            if let Some(nearest) = earlier.or_else(|| with_image().next()) {
                let snapshot = archive.snapshot(nearest.sequence(), &self.options)?;
                return read(&snapshot.image, &snapshot.base);
            }
        }
        let mut live = live.ok_or_else(|| lacks_pages(self.source.path()))?;
        Ok(live.read(|image, _| read(image, &image.base()?))?.1)
    }

    /// The generations whose frames lead from the pages of `past` to its plan.
    pub fn generations_after(
        &self,
        past: &Past,
    ) -> impl Iterator<Item = Result<Generation, HistoryError>> + use<> {
        let archived = match past {
            Past::Copied(_) => None,
            Past::Archived { archive, generations } => {
                Some((self.clone(), archive.clone(), generations.clone()))
            }
        };
        archived.into_iter().flat_map(|(history, archive, generations)| {
            generations.map(move |sequence| history.generation(&archive, sequence))
        })
    }
}

/// Waiting brings no pages for a generation that ended while a base was still being stored.
pub(super) fn explain_absence(
    error: HistoryError,
    archive: &Archive,
    index: &Index,
    sequence: u64,
) -> HistoryError {
    if error.kind() != ErrorKind::Busy || index.after(sequence).is_empty() {
        return error;
    }
    let cause = format!(
        "it has no old rows for generation {sequence}, which ended before all pages were stored"
    );
    HistoryError::new(ErrorKind::Gap, archive.path(), cause, Remedy::StartOver)
}
