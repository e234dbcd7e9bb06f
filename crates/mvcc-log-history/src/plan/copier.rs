//! Gets a live database's pages as of one moment, by the cheapest means that will do.

use std::sync::Arc;

use super::History;
use crate::HistoryError;
use crate::capture::{Capture, Need, SNAPSHOT_MEMORY};
use crate::copy_updater::CopyUpdater;
use crate::database::{LiveDatabase, RestingFile, Scope, StatusDigest};

pub(super) struct Copier {
    pub(super) database: LiveDatabase,
    pub(super) is_whole: bool,
    means: Means,
    /// The file's stamp from before any page was read, if it was at rest.
    stamp: Option<StatusDigest>,
}

enum Means {
    /// A small database is copied anew in one look.
    Memory,
    InPlace(Arc<RestingFile>),
    Updated(Box<CopyUpdater>),
}

impl Copier {
    /// With `may_stay`, a database at rest is not copied.
    pub(super) fn new(
        History { source, options }: &History,
        may_stay: bool,
    ) -> Result<Self, HistoryError> {
        let mut database = LiveDatabase::new(source.path(), options)?;
        if database.read(|image, _| Ok(image.byte_len() <= SNAPSHOT_MEMORY))?.1 {
            return Ok(Self { database, is_whole: true, means: Means::Memory, stamp: None });
        }
        let stamp = StatusDigest::at_rest(&database.path);
        // A log that is being written will soon bring a checkpoint. A network file system may tell of that late.
        let will_stay = |_: &StatusDigest| {
            may_stay
                && options.poll.is_none()
                && StatusDigest::at_rest(&database.log_path).is_some()
        };
        let resting = stamp.filter(will_stay).and_then(|it| RestingFile::open(&database.path, it));
        let means = match resting {
            Some(file) => Means::InPlace(file.into()),
            None => Self::updated_copy(&database)?,
        };
        Ok(Self { database, is_whole: options.tables.is_none(), means, stamp })
    }

    fn updated_copy(database: &LiveDatabase) -> Result<Means, HistoryError> {
        Ok(Means::Updated(CopyUpdater::start(database.clone())?.into()))
    }

    /// The pages as they are now, with a look at the database and log that they are equal to.
    pub(super) fn catch_up(&mut self) -> Result<(Capture, Scope), HistoryError> {
        let file = match &mut self.means {
            Means::Memory => {
                return Ok((Capture::take(&mut self.database, Need::Snapshot)?, Scope::ALL));
            }
            Means::Updated(updater) => return updater.catch_up(),
            Means::InPlace(file) => file.clone(),
        };
        let mut capture = Capture::take(&mut self.database, Need::Nothing)?;
        if self.stamp_for(&capture).is_none() {
            self.means = Self::updated_copy(&self.database)?;
            return self.catch_up();
        }
        capture.image = capture.image.over(file);
        let tables = self.database.options.tables.as_ref();
        let scope = tables.map_or(Scope::ALL, |choice| Scope::of(&capture.base, &*choice.0));
        Ok((capture, scope))
    }

    /// The file's stamp, if the file has had all the captured pages ever since that was taken.
    pub(super) fn stamp_for(&self, capture: &Capture) -> Option<StatusDigest> {
        self.stamp.filter(|_| capture.look.committed().is_none())?.if_still_of(&self.database.path)
    }

    pub(super) fn is_in_place(&self) -> bool {
        matches!(self.means, Means::InPlace(_))
    }
}
