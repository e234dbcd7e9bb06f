//! Keeps an archive's index up to date.
//!
//! A listing costs more the longer the archive is. So a follower asks for the next segment by its name, and adds that to
//! the index. In the process that writes the archive, it is told how many there are.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use mvcc_log_reader::ReadAt;
use mvcc_log_store::Listed;

use super::catalog::MIN_SEGMENTS;
use super::segment::Unreadable;
use super::{ATTEMPTS, Archive, Contents, Damage, Index, Numbers, Segment, current_segments};
use crate::HistoryError;
use crate::lock;

/// The next segment may have been merged away before it was asked for, so the archive's end is listed this often.
const END_LISTING_IN_FOLDER: Duration = Duration::from_secs(1);
const END_LISTING_IN_S3: Duration = Duration::from_secs(15);
/// With more new segments than this, some have probably been merged, and a listing finds them in fewer requests.
const MAX_ADDED_AT_ONCE: u64 = 32;
/// Added segments stay in the index after they are merged. It is built anew after this many, or as many as it had objects.
const MIN_ADDED_BEFORE_REBUILD: usize = 1024;

/// What all readers of one archive in a process share.
#[derive(Default)]
pub(super) struct Listing {
    known: Mutex<Known>,
    /// Held while the store is asked, so that an older answer never replaces a newer one.
    asking: Mutex<()>,
}

#[derive(Default)]
struct Known {
    index: Option<Arc<Index>>,
    listed_at: Option<Instant>,
    /// How many segments were added since the index was built.
    added: usize,
    /// The last segment that is stored, while this process writes the archive.
    written: Option<u64>,
    trusts_catalog: bool,
}

impl Listing {
    pub(super) fn trust_catalog(&self, trusts: bool) {
        lock(&self.known).trusts_catalog = trusts;
    }
}

impl Archive {
    /// What it held when it was last looked at.
    pub fn index(&self) -> Result<Arc<Index>, HistoryError> {
        let known = self.known().index.clone();
        known.map_or_else(|| self.refresh(), Ok)
    }

    /// What a listing shows now. That is the same `Arc` as before if nothing has changed.
    pub fn refresh(&self) -> Result<Arc<Index>, HistoryError> {
        let _asking = lock(&self.listing.asking);
        let (earlier, mut damaged, mut attempts) = (self.known().index.clone(), None::<Index>, 1..);
        loop {
            let objects = self.list_after("")?;
            self.known().listed_at = Some(Instant::now());
            if let Some(earlier) = earlier.clone().filter(|earlier| earlier.objects == objects) {
                self.known().added = 0;
                return Ok(earlier);
            }
            // A listing beside a merge or a prune can miss an object, so damage counts only when it repeats.
            let is_final = attempts.next() >= Some(ATTEMPTS)
                || damaged.as_ref().is_some_and(|before| before.objects == objects);
            let index = self.read_index(&objects, damaged.as_ref().or(earlier.as_deref()))?;
            if is_final || index.damage().next().is_none() {
                let mut known = self.known();
                known.added = 0;
                return Ok(known.index.insert(Arc::new(index)).clone());
            }
            damaged = Some(index);
        }
    }

    /// Like [`refresh`](Self::refresh), but reads the segments themselves and not their catalog.
    pub fn reread(&self) -> Result<Arc<Index>, HistoryError> {
        let mut known = self.known();
        if std::mem::take(&mut known.trusts_catalog) {
            known.index = None;
        }
        drop(known);
        self.refresh()
    }

    /// Says that this process writes the archive and has stored up to this segment, which is then all that
    /// readers in this process look for.
    pub fn set_written(&self, segment: u64) {
        self.known().written = Some(segment);
    }

    /// What it holds now, with no listing if this process writes it.
    pub fn latest(&self) -> Result<Arc<Index>, HistoryError> {
        if self.add_written()?.is_some() { self.index() } else { self.refresh() }
    }

    /// Whether this process has written more; `None` if it does not write the archive.
    pub(crate) fn add_written(&self) -> Result<Option<bool>, HistoryError> {
        let Some(written) = self.known().written else { return Ok(None) };
        let lacking = || Ok::<_, HistoryError>(written.saturating_sub(self.index()?.last_segment));
        let has_more = lacking()? > 0;
        while let count @ 1.. = lacking()? {
            if count > MAX_ADDED_AT_ONCE || !self.add_next_segment()? {
                self.refresh()?;
                break;
            }
        }
        Ok(Some(has_more))
    }

    /// Whether another process has written more. The cost does not depend on the archive's length.
    pub fn look_for_more(&self, now: Instant) -> Result<bool, HistoryError> {
        if self.add_next_segment()? {
            return Ok(true);
        }
        let interval = if self.is_remote() { END_LISTING_IN_S3 } else { END_LISTING_IN_FOLDER };
        if self.known().listed_at.is_some_and(|at| now < at + interval) {
            return Ok(false);
        }
        let index = self.index()?;
        // The newest segment is listed too, which shows an archive that was removed or made anew.
        let newest = index.segments.last().map(|newest| &newest.object.name);
        let after = newest.and_then(|name| name.strip_suffix(".segment")).unwrap_or_default();
        let end = self.list_after(after)?;
        self.known().listed_at = Some(now);
        let known_end =
            &index.objects[index.objects.partition_point(|known| *known.name <= *after)..];
        Ok(end != known_end && !Arc::ptr_eq(&self.refresh()?, &index))
    }

    /// The objects that hold history, after this name.
    fn list_after(&self, after: &str) -> Result<Vec<Listed>, HistoryError> {
        let mut objects = self.store.list_after(after).map_err(HistoryError::io(self.path()))?;
        if objects.iter().any(|object| super::is_keys(&object.name)) {
            return Err(super::needs_key(self.path()));
        }
        objects.retain(|object| super::is_numbered(&object.name));
        Ok(objects)
    }

    /// Reads a segment's contents from this store, whatever is known of it.
    pub fn read_segment(&self, object: &Listed) -> Result<Arc<Segment>, HistoryError> {
        let read = || {
            let numbers =
                Numbers::parse(&object.name).ok_or(io::Error::from(io::ErrorKind::NotFound))?;
            read_segment(object, numbers, &*self.open_object(&object.name)?)
        };
        read().map_err(|error| self.unreadable(&object.name, error))
    }

    /// `false` if the next segment is not there under its own name, or cannot be understood. A listing then tells more.
    fn add_next_segment(&self) -> Result<bool, HistoryError> {
        let asking = lock(&self.listing.asking);
        let Some(next) = self.known().index.as_ref().map(|index| index.last_segment + 1) else {
            return Ok(false);
        };
        let numbers = Numbers::single(next);
        let read = || {
            let bytes = self.open_object(&numbers.name())?;
            read_segment(&Listed { name: numbers.name(), len: bytes.size()? }, numbers, &*bytes)
        };
        let Ok(segment) = self.as_damage(&numbers.name(), read())? else { return Ok(false) };
        let mut known = self.known();
        let Known { index: Some(index), added, .. } = &mut *known else { return Ok(false) };
        let index = Arc::make_mut(index);
        let place = index.objects.partition_point(|object| *object < segment.object);
        index.objects.insert(place, segment.object.clone());
        index.add_segment(numbers, Ok(segment));
        *added += 1;
        if *added > MIN_ADDED_BEFORE_REBUILD.max(index.objects.len() - *added) {
            drop((known, asking));
            self.refresh()?;
        }
        Ok(true)
    }

    /// An object never changes, so what `earlier` has of one is not read again.
    fn read_index(
        &self,
        objects: &[Listed],
        earlier: Option<&Index>,
    ) -> Result<Index, HistoryError> {
        let current = current_segments(objects);
        if earlier.is_none() && current.len() >= MIN_SEGMENTS && self.known().trusts_catalog {
            let (mut copies, _) = self.read_catalog();
            // The last segment is read, and shows by its label whether the copies are of this archive.
            copies.remove(current[current.len() - 1].1);
            let index = self.index_of(objects, None, copies.iter().collect())?;
            if index.damage().next().is_none() {
                return Ok(index);
            }
        }
        let segments = earlier.iter().flat_map(|earlier| &earlier.segments);
        let known = segments.map(|segment| (&segment.object, segment));
        self.index_of(objects, earlier, known.collect())
    }

    fn index_of(
        &self,
        objects: &[Listed],
        earlier: Option<&Index>,
        known: HashMap<&Listed, &Arc<Segment>>,
    ) -> Result<Index, HistoryError> {
        let mut index = Index::of(objects);
        if index.pruned_to.is_none() {
            self.add_manifests(&mut index, objects, earlier)?;
        }
        for (numbers, object) in current_segments(objects) {
            let read = || read_segment(object, numbers, &*self.open_object(&object.name)?);
            let segment = known.get(object).map_or_else(read, |&segment| Ok(segment.clone()));
            index.add_segment(numbers, self.as_damage(&object.name, segment)?);
        }
        index.finish();
        Ok(index)
    }

    /// An object that is missing or damaged goes into the index as such. Any other failure is an error.
    pub(super) fn as_damage<T>(
        &self,
        name: &str,
        read: Result<T, Unreadable>,
    ) -> Result<Result<T, Damage>, HistoryError> {
        let cause = match read {
            Ok(read) => return Ok(Ok(read)),
            Err(Unreadable::Damaged(cause)) => cause,
            Err(Unreadable::Io(error)) if error.kind() == io::ErrorKind::NotFound => {
                "it is missing".into()
            }
            Err(error) => return Err(self.unreadable(name, error)),
        };
        Ok(Err(Damage { name: name.into(), cause }))
    }

    fn known(&self) -> MutexGuard<'_, Known> {
        lock(&self.listing.known)
    }
}

fn read_segment(
    object: &Listed,
    numbers: Numbers,
    bytes: &dyn ReadAt,
) -> Result<Arc<Segment>, Unreadable> {
    let contents = Contents::read(bytes, object.len)?;
    if contents.label.numbers != numbers {
        let cause = format!("it is {} under another name", contents.label.numbers.name());
        return Err(Unreadable::Damaged(cause));
    }
    Ok(Arc::new(Segment { object: object.clone(), contents, page_steps: Default::default() }))
}
