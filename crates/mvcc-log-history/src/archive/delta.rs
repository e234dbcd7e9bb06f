//! The pages by which a generation's image differs from a copy of an earlier one.

use std::collections::{BTreeMap, HashMap};

use super::{Archive, Image, PageHashes, segment};
use crate::HistoryError;

impl Archive {
    /// Visits the pages of generation `to` that `own` lacks, and fetches only their chunks. If `own` is known to be the
    /// image of generation `from`, no list of pages before that is read. A page may come twice.
    pub fn for_each_differing_page(
        &self,
        (from, to): (Option<u64>, u64),
        own: &PageHashes,
        mut visit: impl FnMut(u32, &[u8]) -> Result<(), HistoryError>,
    ) -> Result<Image, HistoryError> {
        self.with_generation(to, |index, generation| {
            let (image, count) =
                index.image_of(generation).ok_or_else(|| self.lacks_part("the pages", to))?;
            let known = from
                .filter(|from| (image.base..=to).contains(from))
                .and_then(|from| Some((from, index.get(from)?.image()?.1)));
            let (first, skipped) = known.unwrap_or((image.base, 0));
            let chunks = index.page_chunks(first, to, count).skip(skipped);
            let chunks =
                Vec::from_iter(chunks.filter(|(_, chunk)| chunk.page_size == image.page_size));
            let mut latest = HashMap::new();
            for (ordinal, (segment, chunk)) in chunks.iter().enumerate() {
                let entries = self.entries(segment, chunk)?.into_iter().enumerate();
                latest
                    .extend(entries.map(|(slot, (number, hash))| (number, (hash, ordinal, slot))));
            }
            let unknown_from = if known.is_some() { own.page_count() + 1 } else { 1 };
            if !(unknown_from..=image.page_count).all(|number| latest.contains_key(&number)) {
                return Err(self.lacks_part("some pages", to));
            }
            let mut wanted = BTreeMap::<usize, Vec<_>>::new();
            for (number, (hash, ordinal, slot)) in latest {
                if number <= image.page_count && !own.has(number, hash) {
                    wanted.entry(ordinal).or_default().push((number, slot));
                }
            }
            for (ordinal, mut pages) in wanted {
                let ((segment, chunk), page_size) = (chunks[ordinal], image.page_size as usize);
                let read = || {
                    let object = self.open_object(&segment.object.name)?;
                    let stored = segment::read_stored_by(&*object, &chunk.bytes, |stored, at| {
                        object.read_only_at(stored, at)
                    })?;
                    segment::unpack(&chunk.bytes, stored, Vec::new())
                };
                let bytes = read().map_err(|error| self.unreadable(&segment.object.name, error))?;
                pages.sort_unstable();
                pages.into_iter().try_for_each(|(number, slot)| {
                    visit(number, &bytes[slot * page_size..][..page_size])
                })?;
            }
            Ok(image)
        })
    }
}
