use globset::{GlobBuilder, GlobMatcher};

/// Which tables a consumer wants. Indexes and triggers follow their table; views go by their own name.
#[derive(Debug, Clone, Default)]
pub struct TableFilter {
    include: Vec<GlobMatcher>,
    exclude: Vec<GlobMatcher>,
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
        let include = globs.filter_map(|glob| compile_glob(&glob).ok()).collect();
        Self { include, ..Self::default() }
    }

    /// Keeps no table.
    pub(crate) fn nothing() -> Self {
        Self { exclude: Vec::from_iter(compile_glob("*").ok()), ..Self::default() }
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
        let matches = |glob: &GlobMatcher| is_match(glob, table);
        (self.include.is_empty() || self.include.iter().any(matches))
            && !self.exclude.iter().any(matches)
            && self.outer.as_ref().is_none_or(|outer| outer.keeps(table))
    }

    /// Its own patterns that match none of these tables, and whether each excludes.
    pub(crate) fn unmatched(&self, tables: &[&str]) -> impl Iterator<Item = (&str, bool)> {
        let include = self.include.iter().map(|glob| (glob, false));
        let all = include.chain(self.exclude.iter().map(|glob| (glob, true)));
        all.filter(|(glob, _)| !tables.iter().any(|table| is_match(glob, table)))
            .map(|(glob, excludes)| (glob.glob().glob(), excludes))
    }

    /// The patterns that include tables.
    pub fn included(&self) -> impl Iterator<Item = &str> {
        self.include.iter().map(|glob| glob.glob().glob())
    }

    /// The patterns that exclude tables.
    pub fn excluded(&self) -> impl Iterator<Item = &str> {
        self.exclude.iter().map(|glob| glob.glob().glob())
    }
}

/// A pattern that missed its name would hide nothing, so it may also quote that as SQL does, or keep a shell's quotes.
pub(crate) fn is_match(glob: &GlobMatcher, name: &str) -> bool {
    let (text, is_quote) = (glob.glob().glob(), ['"', '\'', '`', ' ']);
    let (before, after) = (text.trim_start_matches(is_quote), text.trim_end_matches(is_quote));
    let (before, after) = (&text[..text.len() - before.len()], &text[after.len()..]);
    let bracketed = text.strip_prefix('[').and_then(|text| text.strip_suffix(']'));
    glob.is_match(name)
        || [Some(text), bracketed].into_iter().flatten().any(|it| it.eq_ignore_ascii_case(name))
        || (before.len() + after.len() > 0 && glob.is_match([before, name, after].concat()))
}

fn compile<S: AsRef<str>>(patterns: &[S]) -> Result<Vec<GlobMatcher>, PatternError> {
    patterns.iter().map(|pattern| compile_glob(pattern.as_ref())).collect()
}

pub(crate) fn compile_glob(pattern: &str) -> Result<GlobMatcher, PatternError> {
    let glob = GlobBuilder::new(pattern).case_insensitive(true).backslash_escape(true).build();
    glob.map(|glob| glob.compile_matcher()).map_err(|error| PatternError(error.to_string()))
}
