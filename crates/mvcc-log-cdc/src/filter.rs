use globset::{GlobBuilder, GlobMatcher};

/// Which tables a consumer wants. Indexes and triggers follow their table; views go by their own name.
#[derive(Debug, Clone, Default)]
pub struct TableFilter {
    include: Vec<NamePattern>,
    exclude: Vec<NamePattern>,
    outer: Option<Box<Self>>,
}

/// A pattern is not a glob.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{0}")]
pub struct PatternError(pub(crate) String);

impl TableFilter {
    /// Keeps the tables that match any of `include`, or all if that is empty, and none of `exclude`.
    /// As in SQL, the case of ASCII letters does not matter. A pattern also matches the table that it spells or quotes.
    pub fn new<S: AsRef<str>>(include: &[S], exclude: &[S]) -> Result<Self, PatternError> {
        Ok(Self { include: compile(include)?, exclude: compile(exclude)?, outer: None })
    }

    /// Keeps the tables with just these names, of which there is at least one.
    pub(crate) fn of_names<'n>(names: impl Iterator<Item = &'n str>) -> Self {
        let globs = names.map(|name| globset::escape(name).replace('\\', "[\\]"));
        let include = globs.filter_map(|glob| NamePattern::new(&glob).ok()).collect();
        Self { include, ..Self::default() }
    }

    /// Keeps no table.
    pub(crate) fn nothing() -> Self {
        Self { exclude: Vec::from_iter(NamePattern::new("*").ok()), ..Self::default() }
    }

    /// Keeps only the tables that `outer` keeps too.
    pub fn within(mut self, outer: Self) -> Self {
        self.outer = Some(Box::new(match self.outer {
            Some(inner) => inner.within(outer),
            None => outer,
        }));
        self
    }

    /// The filter that this one is [`within`](Self::within).
    pub fn outer(&self) -> Option<&Self> {
        self.outer.as_deref()
    }

    /// Whether it may leave any table out.
    pub(crate) fn is_selective(&self) -> bool {
        !self.include.is_empty()
            || !self.exclude.is_empty()
            || self.outer().is_some_and(Self::is_selective)
    }

    /// Whether this table is wanted.
    pub fn keeps(&self, table: &str) -> bool {
        let matches = |pattern: &NamePattern| pattern.matches(table);
        (self.include.is_empty() || self.include.iter().any(matches))
            && !self.exclude.iter().any(matches)
            && self.outer.as_ref().is_none_or(|outer| outer.keeps(table))
    }

    /// Its own patterns that match none of these tables, and whether each excludes.
    pub(crate) fn unmatched(&self, tables: &[&str]) -> impl Iterator<Item = (&str, bool)> {
        let include = self.include.iter().map(|glob| (glob, false));
        let all = include.chain(self.exclude.iter().map(|glob| (glob, true)));
        all.filter(|(glob, _)| !tables.iter().any(|table| glob.matches(table)))
            .map(|(glob, excludes)| (glob.text(), excludes))
    }

    /// The patterns that include tables.
    pub fn included(&self) -> impl Iterator<Item = &str> {
        self.include.iter().map(NamePattern::text)
    }

    /// The patterns that exclude tables.
    pub fn excluded(&self) -> impl Iterator<Item = &str> {
        self.exclude.iter().map(NamePattern::text)
    }
}

/// A glob for the name of a table or a column, in any letter case.
///
/// A pattern that missed its name would hide nothing. So it also matches the name that it spells, and it may quote that
/// as SQL does, or keep a shell's quotes.
#[derive(Debug, Clone)]
pub(crate) struct NamePattern {
    glob: GlobMatcher,
    /// The quotes and spaces that it begins and ends with, if there are any.
    quotes: Option<(String, String)>,
}

impl NamePattern {
    pub(crate) fn new(text: &str) -> Result<Self, PatternError> {
        let glob = GlobBuilder::new(text).case_insensitive(true).backslash_escape(true).build();
        let glob = glob.map_err(|error| PatternError(error.to_string()))?.compile_matcher();
        let marks = ['"', '\'', '`', ' '];
        let before = &text[..text.len() - text.trim_start_matches(marks).len()];
        let after = &text[text.trim_end_matches(marks).len()..];
        let is_quoted = !before.is_empty() || !after.is_empty();
        Ok(Self { glob, quotes: is_quoted.then(|| (before.into(), after.into())) })
    }

    pub(crate) fn text(&self) -> &str {
        self.glob.glob().glob()
    }

    pub(crate) fn matches(&self, name: &str) -> bool {
        let bracketed = self.text().strip_prefix('[').and_then(|text| text.strip_suffix(']'));
        let is_quoted = |(before, after): &(String, String)| {
            self.glob.is_match(format!("{before}{name}{after}"))
        };
        self.glob.is_match(name)
            || self.text().eq_ignore_ascii_case(name)
            || bracketed.is_some_and(|text| text.eq_ignore_ascii_case(name))
            || self.quotes.as_ref().is_some_and(is_quoted)
    }
}

fn compile<S: AsRef<str>>(patterns: &[S]) -> Result<Vec<NamePattern>, PatternError> {
    patterns.iter().map(|pattern| NamePattern::new(pattern.as_ref())).collect()
}
