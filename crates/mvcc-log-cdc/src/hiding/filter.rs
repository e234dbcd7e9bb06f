//! What a consumer asks to have hidden.

use std::collections::BTreeSet;
use std::fmt;

use hmac::{Hmac, KeyInit, Mac};
use mvcc_log_format::Value;
use serde::{Deserialize, Serialize};
use sha2::Sha256;
use zeroize::Zeroizing;

use super::imprint::Imprint;
use super::memory::{Memory, TaggedPosition};
use crate::filter::NamePattern;
use crate::{PatternError, Position, TableFilter};

/// No text starts with this byte, so no other value hashes as a text does.
const NOT_TEXT: u8 = 0xff;
const MIN_KEY_LEN: usize = 16;

/// The key of the hashes, which are HMAC-SHA-256 in lower-case hex.
///
/// Text is hashed as its UTF-8. An integer, or a real that equals one, is the bytes `ff 69` and then 8 bytes,
/// big-endian. Another real is `ff 72` and its 8 bytes, big-endian. A blob is `ff 62` and its bytes.
#[derive(Clone)]
pub struct HashKey {
    mac: Hmac<Sha256>,
    /// Whether the key is easy to guess. Only a target that uses it already may go on with it.
    is_weak: bool,
}

impl HashKey {
    /// Reads a secret as people save it: white space around it, a byte-order mark and UTF-16 do not matter. The key is
    /// the UTF-8 of what is left; `None` if that is nothing, or no text.
    pub fn from_text(text: &[u8]) -> Option<Self> {
        let (text, _, is_malformed) = encoding_rs::UTF_8.decode(text);
        let text = Zeroizing::new(text.into_owned());
        let secret = Some(text.trim()).filter(|secret| !secret.is_empty() && !is_malformed)?;
        // The name of a variable that nothing has expanded is no secret, however long it is.
        let is_variable = secret.strip_prefix('$').is_some_and(|name| {
            name.trim_matches(['{', '}'])
                .bytes()
                .all(|byte| byte.is_ascii_uppercase() || byte == b'_')
        });
        let is_weak = secret.len() < MIN_KEY_LEN || is_variable;
        Some(Self { mac: Hmac::new_from_slice(secret.as_bytes()).ok()?, is_weak })
    }

    /// `None` for NULL. Values that SQL calls equal have one hash, so a whole real has that of the integer.
    pub(super) fn hash(&self, value: Value<'_>) -> Option<[u8; 64]> {
        let is_whole =
            |real: f64| real.fract() == 0.0 && (i64::MIN as f64..i64::MAX as f64).contains(&real);
        Some(match value {
            Value::Null => return None,
            Value::Text(text) if text.first() != Some(&NOT_TEXT) => self.sum(&[], text),
            Value::Text(text) => self.sum(&[NOT_TEXT, b't'], text),
            Value::Blob(blob) => self.sum(&[NOT_TEXT, b'b'], blob),
            Value::Integer(integer) => self.sum(&[NOT_TEXT, b'i'], &integer.to_be_bytes()),
            Value::Real(real) if is_whole(real) => return self.hash(Value::Integer(real as i64)),
            Value::Real(real) => self.sum(&[NOT_TEXT, b'r'], &real.to_be_bytes()),
        })
    }

    fn sum(&self, tag: &[u8], bytes: &[u8]) -> [u8; 64] {
        let (sum, mut digits) =
            (self.mac.clone().chain_update(tag).chain_update(bytes).finalize(), [0; 64]);
        // This cannot fail: 32 bytes make 64 digits.
        let _ = hex::encode_to_slice(sum.into_bytes(), &mut digits);
        digits
    }

    /// Identifies the key without revealing it, and equals no value's hash.
    fn fingerprint(&self) -> String {
        String::from_utf8_lossy(&self.sum(&[NOT_TEXT, b'k'], &[])[..16]).into_owned()
    }
}

impl fmt::Debug for HashKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("HashKey(hidden)")
    }
}

/// What becomes of a hidden column. Where two patterns disagree, the greater counts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Treatment {
    Hash,
    Exclude,
}

/// What a pattern asks for the columns that it matches.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Effect {
    Hash,
    Exclude,
    /// Their tables show no other columns.
    Include,
    /// They are not hidden on suspicion.
    Show,
}

#[derive(Debug, Clone)]
pub(super) struct Pattern {
    pub(super) text: String,
    pub(super) effect: Effect,
    table: NamePattern,
    column: NamePattern,
}

impl Pattern {
    fn new(text: &str, effect: Effect) -> Result<Self, PatternError> {
        let dot = text.rmatch_indices('.').find(|&(at, _)| !text[..at].ends_with('\\'));
        let parts = dot.map(|(at, _)| (&text[..at], &text[at + 1..]));
        let Some((table, column)) =
            parts.filter(|(table, column)| !table.is_empty() && !column.is_empty())
        else {
            return Err(PatternError(format!("{text:?} is not of the form TABLE.COLUMN")));
        };
        Ok(Self {
            text: text.to_owned(),
            effect,
            table: NamePattern::new(table)?,
            column: NamePattern::new(column)?,
        })
    }

    pub(super) fn has_table(&self, table: &str) -> bool {
        self.table.matches(table)
    }

    pub(super) fn has_column(&self, column: &str) -> bool {
        self.column.matches(column)
    }

    pub(super) fn is_for_any_table(&self) -> bool {
        self.table.text() == "*"
    }

    pub(super) fn is_for_any_column(&self) -> bool {
        self.column.text() == "*"
    }
}

/// Which columns a consumer must not see. A pattern is `TABLE.COLUMN`, and both parts are globs in any letter case.
///
/// Hiding follows a column through renames, foreign keys and copies of its table. A pattern that matches no column is
/// an error, if its table is there or another has a column of its name. [`Transaction::frame`](crate::Transaction::frame) and
/// [`for_each_op`](crate::Transaction::for_each_op) give the log as it is, and hide nothing.
///
/// ```
/// use mvcc_log_cdc::{ChangeStream, ColumnFilter, Event, Source, StreamOptions};
///
/// # let path = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/shop.db");
/// let mut options = StreamOptions::new();
/// options.columns = ColumnFilter::new().excluding("orders.total")?;
/// for event in ChangeStream::open(&Source::open(path)?, options)?.into_events() {
///     if let Event::Row(row) = event? {
///         assert!(row.table.columns().unwrap().iter().all(|column| column.name() != "total"));
///     }
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone, Default)]
pub struct ColumnFilter {
    pub(super) patterns: Vec<Pattern>,
    pub(super) key: Option<HashKey>,
    /// Whether a target has the key already.
    is_key_in_use: bool,
    /// The filter whose excluded tables' copies are left out, if that is not the stream's own.
    pub(super) guarded: Option<TableFilter>,
    memory: Option<Memory>,
    /// Whether `memory` names the commit at which it was stored.
    memory_has_commit: bool,
}

impl ColumnFilter {
    /// Hides nothing.
    pub fn new() -> Self {
        Self::default()
    }

    fn with(mut self, pattern: &str, effect: Effect) -> Result<Self, PatternError> {
        self.patterns.push(Pattern::new(pattern, effect)?);
        Ok(self)
    }

    /// Allows these columns too. A table that such a pattern names has only the allowed columns and its rowid.
    pub fn including(self, pattern: &str) -> Result<Self, PatternError> {
        self.with(pattern, Effect::Include)
    }

    /// Leaves these columns out too.
    pub fn excluding(self, pattern: &str) -> Result<Self, PatternError> {
        self.with(pattern, Effect::Exclude)
    }

    /// Replaces the values of these columns too by their hashes. All hashes have the key that was given last, which
    /// has to have 16 bytes unless a target is [resumed](Self::resuming) with it.
    pub fn hashing(self, pattern: &str, key: &HashKey) -> Result<Self, PatternError> {
        Ok(self.with(pattern, Effect::Hash)?.with_key(key))
    }

    /// Does not hide these columns on suspicion. `TABLE.*` also keeps a table that looks like a copy of an excluded one.
    pub fn showing(self, pattern: &str) -> Result<Self, PatternError> {
        self.with(pattern, Effect::Show)
    }

    /// Supplies the hash key, for patterns that come from [`resuming`](Self::resuming).
    pub fn with_key(self, key: &HashKey) -> Self {
        Self { key: Some(key.clone()), ..self }
    }

    /// Whether it has no pattern.
    pub fn is_empty(&self) -> bool {
        self.patterns.is_empty()
    }

    /// The filter's patterns, in the form to store.
    pub fn to_hidden_columns(&self) -> HiddenColumns {
        let [exclude, hash, include, show] = EFFECTS.map(|effect| {
            let patterns = self.patterns.iter().filter(|pattern| pattern.effect == effect);
            Vec::from_iter(patterns.map(|pattern| pattern.text.clone()).collect::<BTreeSet<_>>())
        });
        let key = self.key.as_ref().filter(|_| !hash.is_empty()).map(HashKey::fingerprint);
        HiddenColumns { exclude, hash, include, show, key, ..HiddenColumns::default() }
    }

    /// Goes on hiding what an earlier stream did, under the names that it had followed the columns to. `None` if
    /// this filter has other patterns than that, or another key. One with no patterns takes the stored ones.
    pub fn resuming(&self, stored: &HiddenColumns) -> Option<Self> {
        let mut filter = self.clone();
        if filter.is_empty() {
            for (effect, texts) in EFFECTS.into_iter().zip(stored.lists()) {
                filter =
                    texts.iter().try_fold(filter, |filter, text| filter.with(text, effect)).ok()?;
            }
        }
        let filter = filter.remembering(stored, None);
        filter.to_hidden_columns().asks_as(stored).then_some(filter)
    }

    /// Goes on hiding what was hidden at this position.
    pub fn resuming_at(self, tagged: &TaggedPosition) -> Self {
        Self { memory: tagged.memory.clone(), memory_has_commit: true, ..self }
    }

    /// Like [`resuming`](Self::resuming) for a target at `position`, whatever patterns it had.
    #[doc(hidden)]
    pub fn remembering(self, stored: &HiddenColumns, position: Option<Position>) -> Self {
        let commit_ts = position.map(|position| position.commit_ts());
        Self {
            is_key_in_use: stored.key.is_some()
                && stored.key == self.key.as_ref().map(HashKey::fingerprint),
            memory: Some(Memory::of_state(stored, commit_ts.unwrap_or_default())),
            memory_has_commit: position.is_some(),
            ..self
        }
    }

    /// For a comparison with a target that has this table filter: hides just what the target does.
    #[doc(hidden)]
    pub fn comparing(self, filter: TableFilter) -> Self {
        Self { guarded: Some(filter), ..self }
    }

    pub(super) fn is_for_comparison(&self) -> bool {
        self.guarded.is_some()
    }

    /// What was hidden at the consumer's position, which is `start` unless that is known otherwise.
    pub(crate) fn memory(&self, start: Option<Position>) -> Option<Memory> {
        let mut memory = self.memory.clone()?;
        if let Some(start) = start.filter(|_| !self.memory_has_commit) {
            memory.commit_ts = start.commit_ts();
        }
        Some(memory)
    }

    pub(super) fn check_key(&self) -> Result<(), String> {
        let is_used = self.patterns.iter().any(|pattern| pattern.effect == Effect::Hash);
        match is_used && !self.is_key_in_use && self.key.as_ref().is_some_and(|key| key.is_weak) {
            true => Err(format!(
                "the hash key is too easy to guess: a new one needs at least {MIN_KEY_LEN} bytes, and cannot be the name of a variable"
            )),
            false => Ok(()),
        }
    }
}

/// In the order of [`HiddenColumns::lists`].
const EFFECTS: [Effect; 4] = [Effect::Exclude, Effect::Hash, Effect::Include, Effect::Show];

/// A [`ColumnFilter`] with the names that it has followed, for a consumer to store beside its position. It has no key.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct HiddenColumns {
    /// The patterns of the columns that are left out, sorted.
    pub exclude: Vec<String>,
    /// The patterns of the hashed columns, sorted.
    pub hash: Vec<String>,
    /// The patterns of the allowed columns, sorted.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub include: Vec<String>,
    /// The patterns of the columns that are not hidden on suspicion, sorted.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub show: Vec<String>,
    /// A fingerprint of the hashes' key.
    pub key: Option<String>,
    /// What is hidden.
    pub names: Vec<HiddenColumn>,
    /// Whether `names` lacks some that a pattern spells.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) is_abridged: bool,
    /// Digests of the names of the tables and of the columns that are in sight.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) in_sight: Option<[u32; 2]>,
    /// Digests of the names of the newest tables and columns that have had no value.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) unfilled: Option<Vec<u32>>,
    /// What was hidden of the tables that have given up their names, for those that take them next.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) departed: Vec<Imprint<u16>>,
}

impl HiddenColumns {
    /// Whether nothing is hidden.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Whether both have the same patterns and key.
    pub fn asks_as(&self, other: &Self) -> bool {
        (self.lists(), &self.key) == (other.lists(), &other.key)
    }

    fn lists(&self) -> [&Vec<String>; 4] {
        [&self.exclude, &self.hash, &self.include, &self.show]
    }
}

/// A hidden column or table.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct HiddenColumn {
    /// The pattern that hides it.
    pub pattern: String,
    /// Its table, in lower case.
    pub table: String,
    /// Its name, in lower case. It is empty where the pattern excludes the table, or lists its allowed columns.
    pub column: String,
    /// Whether the schema has it under this name now.
    pub is_present: bool,
    /// Whether it is hidden although the pattern does not name it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) is_followed: bool,
}
