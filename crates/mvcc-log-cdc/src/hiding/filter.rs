//! What a consumer asks to have hidden.

use std::fmt;

use globset::GlobMatcher;
use hmac::{Hmac, KeyInit, Mac};
use mvcc_log_format::Value;
use serde::{Deserialize, Serialize};
use sha2::Sha256;
use zeroize::Zeroizing;

use crate::PatternError;
use crate::filter::{compile_glob, is_match};

/// No text starts with this byte, so no other value hashes as a text does.
const NOT_TEXT: u8 = 0xff;

/// The key of the hashes, which are HMAC-SHA-256 in lower-case hex.
#[derive(Clone)]
pub struct HashKey(Hmac<Sha256>);

impl HashKey {
    /// Reads a secret as people save it: white space around it, a byte-order mark and UTF-16 do not matter. The key is
    /// the UTF-8 of what is left; `None` if that is nothing, or no text.
    pub fn from_text(text: &[u8]) -> Option<Self> {
        let (text, _, is_malformed) = encoding_rs::UTF_8.decode(text);
        let text = Zeroizing::new(text.into_owned());
        let secret = Some(text.trim()).filter(|secret| !secret.is_empty() && !is_malformed)?;
        Hmac::new_from_slice(secret.as_bytes()).ok().map(Self)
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
            (self.0.clone().chain_update(tag).chain_update(bytes).finalize(), [0; 64]);
        // The lengths fit.
        let _ = hex::encode_to_slice(sum.into_bytes(), &mut digits);
        digits
    }

    /// Tells one key from another, and is no value's hash.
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

#[derive(Debug, Clone)]
pub(super) struct Pattern {
    pub(super) text: String,
    pub(super) treatment: Treatment,
    table: GlobMatcher,
    column: GlobMatcher,
}

impl Pattern {
    fn new(text: &str, treatment: Treatment) -> Result<Self, PatternError> {
        let dot = text.rmatch_indices('.').find(|&(at, _)| !text[..at].ends_with('\\'));
        let parts = dot.map(|(at, _)| (&text[..at], &text[at + 1..]));
        let Some((table, column)) =
            parts.filter(|(table, column)| !table.is_empty() && !column.is_empty())
        else {
            return Err(PatternError(format!("{text:?} is not of the form TABLE.COLUMN")));
        };
        Ok(Self {
            text: text.to_owned(),
            treatment,
            table: compile_glob(table)?,
            column: compile_glob(column)?,
        })
    }

    pub(super) fn has_table(&self, table: &str) -> bool {
        is_match(&self.table, table)
    }

    pub(super) fn has_column(&self, column: &str) -> bool {
        is_match(&self.column, column)
    }

    pub(super) fn is_for_any_table(&self) -> bool {
        self.table.glob().glob() == "*"
    }

    pub(super) fn is_for_any_column(&self) -> bool {
        self.column.glob().glob() == "*"
    }
}

/// Which columns a consumer must not see. A pattern is `TABLE.COLUMN`, and both parts are globs in any letter case.
///
/// Hiding follows a column through renames, and through a rebuild of its table in one transaction. A pattern that
/// matches a table and none of its columns is an error. [`Transaction::frame`](crate::Transaction::frame) and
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
    remembered: Option<Vec<HiddenColumn>>,
}

impl ColumnFilter {
    /// Hides nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Leaves these columns out too.
    pub fn excluding(mut self, pattern: &str) -> Result<Self, PatternError> {
        self.patterns.push(Pattern::new(pattern, Treatment::Exclude)?);
        Ok(self)
    }

    /// Replaces the values of these columns too by their hashes. All hashes have the key that was given last.
    pub fn hashing(mut self, pattern: &str, key: &HashKey) -> Result<Self, PatternError> {
        self.patterns.push(Pattern::new(pattern, Treatment::Hash)?);
        Ok(self.with_key(key))
    }

    /// Has the key at hand, for patterns that come from [`resuming`](Self::resuming).
    pub fn with_key(self, key: &HashKey) -> Self {
        Self { key: Some(key.clone()), ..self }
    }

    /// Whether it hides nothing.
    pub fn is_empty(&self) -> bool {
        self.patterns.is_empty()
    }

    /// What it asks for, in the form to store.
    pub fn to_hidden_columns(&self) -> HiddenColumns {
        let sorted = |treatment| {
            let texts = self.patterns.iter().filter(|pattern| pattern.treatment == treatment);
            let texts: std::collections::BTreeSet<_> =
                texts.map(|pattern| pattern.text.clone()).collect();
            Vec::from_iter(texts)
        };
        let (exclude, hash) = (sorted(Treatment::Exclude), sorted(Treatment::Hash));
        let key = self.key.as_ref().filter(|_| !hash.is_empty()).map(HashKey::fingerprint);
        HiddenColumns { exclude, hash, key, names: Vec::new() }
    }

    /// Goes on hiding what an earlier stream did, under the names that it had followed the columns to. `None` if
    /// this filter has other patterns than that, or another key. One with no patterns takes the stored ones.
    pub fn resuming(&self, stored: &HiddenColumns) -> Option<Self> {
        let mut filter = self.clone();
        if filter.is_empty() {
            let exclude = stored.exclude.iter().map(|text| Pattern::new(text, Treatment::Exclude));
            let hash = stored.hash.iter().map(|text| Pattern::new(text, Treatment::Hash));
            filter.patterns = exclude.chain(hash).collect::<Result<_, _>>().ok()?;
        }
        filter.remembered = Some(stored.names.clone());
        filter.to_hidden_columns().asks_as(stored).then_some(filter)
    }

    pub(crate) fn is_resumed(&self) -> bool {
        self.remembered.is_some()
    }

    pub(super) fn remembered(&self) -> Option<&[HiddenColumn]> {
        self.remembered.as_deref()
    }
}

/// A [`ColumnFilter`] with the names that it has followed, for a consumer to store beside its position. It has no key.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct HiddenColumns {
    /// The patterns of the columns that are left out, sorted.
    pub exclude: Vec<String>,
    /// The patterns of the hashed columns, sorted.
    pub hash: Vec<String>,
    /// A fingerprint of the hashes' key.
    pub key: Option<String>,
    /// Every name that a hidden column has had.
    pub names: Vec<HiddenColumn>,
}

impl HiddenColumns {
    /// Whether nothing is hidden.
    pub fn is_empty(&self) -> bool {
        self.exclude.is_empty() && self.hash.is_empty()
    }

    /// Whether both have the same patterns and key.
    pub fn asks_as(&self, other: &Self) -> bool {
        (&self.exclude, &self.hash, &self.key) == (&other.exclude, &other.hash, &other.key)
    }
}

/// One name of a hidden column.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct HiddenColumn {
    /// The pattern that hides it.
    pub pattern: String,
    /// Its table, in lower case.
    pub table: String,
    /// Its name, in lower case.
    pub column: String,
    /// Whether the schema has it under this name now.
    pub is_present: bool,
}
