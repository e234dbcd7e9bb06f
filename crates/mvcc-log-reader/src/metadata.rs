//! One frame's string table, object map and key/value metadata, in buffers that later frames reuse.

use mvcc_log_format::portable::{self, Field, Stamp};
use mvcc_log_format::{FormatError, TableId};

use crate::Frame;

/// A range of [`Decoded::text`].
type Span = (u32, u32);
const NOT_UTF8: Span = (1, 0);

/// How many decoded maps are kept. An application's transactions take turns between a few sets of tables.
pub(crate) const KEPT: usize = 8;
/// Longer metadata always takes the first place, so that only one buffer grows large.
const LONGEST_KEPT: usize = 4096;

#[derive(Default)]
pub(crate) struct Metadata {
    portable: bool,
    kept: Box<[Decoded; KEPT]>,
    /// The index in `kept` of the current frame's metadata.
    place: usize,
    decodings: u64,
}

/// Finds a frame's metadata again without its bytes, for as long as that is kept.
#[derive(Clone, Copy)]
pub(crate) struct Bookmark {
    portable: bool,
    place: usize,
    revision: u64,
}

#[derive(Default)]
struct Decoded {
    /// The bytes that the fields below were decoded from. Equal bytes need no second decoding.
    from: Vec<u8>,
    reusable: bool,
    revision: u64,
    text: String,
    strings: Vec<Span>,
    /// Sorted by id. The references are checked indexes into `strings`.
    objects: Vec<(TableId, u32)>,
    meta: Vec<(u32, u32)>,
}

impl Metadata {
    #[inline(always)]
    pub(crate) fn load(&mut self, block: &[u8], frame: &Frame) -> Result<(), FormatError> {
        let message = portable::find_message(block, frame.header.extension_records)?;
        self.portable = message.is_some();
        let mut fields = message.unwrap_or_default();
        let expected = Stamp { end_offset: frame.end.offset, commit_ts: frame.header.commit_ts };
        if let Some((stamp, rest)) = Stamp::split(fields) {
            if stamp != expected {
                return Err(FormatError::MetadataMismatch);
            }
            fields = rest;
        }
        if self.present().is_of(fields) { Ok(()) } else { self.find_or_decode(fields, expected) }
    }

    #[inline(never)]
    fn find_or_decode(&mut self, fields: &[u8], expected: Stamp) -> Result<(), FormatError> {
        if let Some(place) = self.kept.iter().position(|kept| kept.is_of(fields)) {
            self.place = place;
            return Ok(());
        }
        self.decodings += 1;
        self.place = if fields.len() > LONGEST_KEPT { 0 } else { self.decodings as usize % KEPT };
        self.kept[self.place].revision = self.decodings;
        self.kept[self.place].decode(fields, expected)
    }

    pub(crate) fn bookmark(&self) -> Bookmark {
        Bookmark { portable: self.portable, place: self.place, revision: self.revision() }
    }

    /// Makes the bookmarked metadata current again; `false` if it is no longer kept.
    #[inline(always)]
    pub(crate) fn return_to(&mut self, bookmark: Bookmark) -> bool {
        (self.portable, self.place) = (bookmark.portable, bookmark.place);
        self.revision() == bookmark.revision
    }

    #[inline(always)]
    fn present(&self) -> &Decoded {
        &self.kept[self.place % KEPT]
    }

    #[inline]
    pub(crate) fn is_portable(&self) -> bool {
        self.portable
    }

    #[inline]
    pub(crate) fn revision(&self) -> u64 {
        self.present().revision
    }

    #[inline]
    pub(crate) fn name(&self, id: TableId) -> Option<&str> {
        let present = self.present();
        let index = present.objects.binary_search_by_key(&id, |&(id, _)| id).ok()?;
        Some(present.string(present.objects[index].1))
    }

    pub(crate) fn objects(&self) -> impl ExactSizeIterator<Item = (TableId, &str)> + Clone {
        let present = self.present();
        present.objects.iter().map(|&(id, name)| (id, present.string(name)))
    }

    #[inline]
    pub(crate) fn meta(&self) -> impl ExactSizeIterator<Item = (&str, &str)> + Clone {
        let present = self.present();
        present.meta.iter().map(|&(key, value)| (present.string(key), present.string(value)))
    }
}

impl Decoded {
    #[inline(always)]
    fn is_of(&self, fields: &[u8]) -> bool {
        self.reusable && fields == self.from
    }

    fn decode(&mut self, fields: &[u8], expected: Stamp) -> Result<(), FormatError> {
        self.reusable = false;
        self.text.clear();
        self.strings.clear();
        self.objects.clear();
        self.meta.clear();
        let narrow = |reference| u32::try_from(reference).map_err(|_| FormatError::StringReference);
        let (mut rest, mut has_stamp) = (fields, false);
        while let Some(field) = Field::take(&mut rest)? {
            match field {
                Field::EndOffset(offset) if offset == expected.end_offset => has_stamp = true,
                Field::CommitTs(ts) if ts == expected.commit_ts => has_stamp = true,
                Field::EndOffset(_) | Field::CommitTs(_) => {
                    return Err(FormatError::MetadataMismatch);
                }
                Field::String(bytes) => self.push_string(bytes),
                Field::Object { id, name_ref } => {
                    let id = i32::try_from(id).ok().and_then(TableId::new);
                    self.objects.push((id.ok_or(FormatError::ObjectMap)?, narrow(name_ref)?));
                }
                Field::Meta { key_ref, value_ref } => {
                    self.meta.push((narrow(key_ref)?, narrow(value_ref)?))
                }
                _ => {}
            }
        }
        self.check_references()?;
        self.from.clear();
        self.from.extend_from_slice(fields);
        self.reusable = !has_stamp;
        Ok(())
    }

    /// A string that is not UTF-8 is an error only if a field that we know refers to it.
    fn push_string(&mut self, bytes: &[u8]) {
        let start = self.text.len() as u32;
        self.strings.push(str::from_utf8(bytes).map_or(NOT_UTF8, |string| {
            self.text.push_str(string);
            (start, self.text.len() as u32)
        }));
    }

    fn check_references(&mut self) -> Result<(), FormatError> {
        let names = self.objects.iter().map(|&(_, name)| name);
        let mut references = names.chain(self.meta.iter().flat_map(|&(key, value)| [key, value]));
        if !references
            .all(|index| self.strings.get(index as usize).is_some_and(|&span| span != NOT_UTF8))
        {
            return Err(FormatError::StringReference);
        }
        self.objects.sort_unstable();
        self.objects.dedup();
        let ambiguous = self.objects.windows(2).any(|pair| pair[0].0 == pair[1].0);
        if ambiguous { Err(FormatError::ObjectMap) } else { Ok(()) }
    }

    #[inline]
    fn string(&self, index: u32) -> &str {
        let (start, end) = self.strings[index as usize];
        &self.text[start as usize..end as usize]
    }
}
