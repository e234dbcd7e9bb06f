//! The `path` of a database: a glob, and the files that it finds.

use std::ffi::OsStr;
use std::io;
use std::io::ErrorKind::{NotADirectory, NotFound};
use std::path::{Component, Path, PathBuf};
use std::time::SystemTime;

use globset::{Glob, GlobMatcher};
use mvcc_log_cdc::{Source, SourceKind};

use crate::place::NAME;

/// What Turso and SQLite keep beside a database.
pub(super) const COMPANIONS: [&str; 4] = ["-log", "-wal", "-shm", "-journal"];

pub(super) const WILDCARDS: &str =
    "it takes a file's path with the wildcards *, ?, [ab], {a,b} and {name}; not ** or a URL";
const WILDCARD_STARTS: [char; 4] = ['*', '?', '[', '{'];

/// What a pattern has found.
#[derive(Default)]
pub(super) struct Found {
    /// In order. A path with no wildcard counts even while it is missing.
    pub(super) databases: Vec<PathBuf>,
    /// The files and folders that would match, but for their leading dot.
    pub(super) dotted: Vec<PathBuf>,
}

pub(super) struct Pattern {
    /// The path up to its first wildcard.
    root: PathBuf,
    parts: Vec<Part>,
}

/// One component of a pattern, from its first wildcard on.
struct Part {
    glob: GlobMatcher,
    /// Set if it has [`NAME`].
    around: Option<Around>,
}

impl Part {
    fn new(text: &str) -> Result<Self, String> {
        let around = Around::of(text);
        if around.is_some() && text.replacen(NAME, "", 1).contains(WILDCARD_STARTS) {
            return Err(format!("{NAME} cannot share a part of the path with another wildcard"));
        }
        let glob = Glob::new(&text.replace(NAME, "*")).map_err(|error| error.kind().to_string())?;
        Ok(Self { glob: glob.compile_matcher(), around })
    }

    fn text(&self) -> &str {
        self.glob.glob().glob()
    }

    /// As in a shell, a wildcard does not match a leading dot.
    fn skips_for_dot(&self, name: &OsStr) -> bool {
        name.as_encoded_bytes().starts_with(b".") && !self.text().starts_with('.')
    }
}

/// What stands before and after [`NAME`] in one part of a path.
pub(super) struct Around(String, String);

impl Around {
    pub(super) fn of(part: &str) -> Option<Self> {
        part.split_once(NAME).map(|(before, after)| Self(before.into(), after.into()))
    }

    pub(super) fn name_in<'a>(&self, part: &'a str) -> Option<&'a str> {
        part.strip_prefix(&self.0)?.strip_suffix(&self.1).filter(|name| !name.is_empty())
    }
}

/// Each folder that was listed, and its time before that.
pub(super) type Listed = Vec<(PathBuf, Option<SystemTime>)>;

pub(super) fn modified(folder: &Path) -> Option<SystemTime> {
    folder.metadata().ok()?.modified().ok()
}

impl Pattern {
    pub(super) fn new(folder: &Path, path: &Path) -> Result<Self, String> {
        if path.to_string_lossy().contains("**") {
            return Err(WILDCARDS.into());
        }
        let mut pattern = Self { root: folder.to_owned(), parts: Vec::new() };
        for part in path.components().filter(|part| *part != Component::CurDir) {
            let name = part.as_os_str().to_string_lossy();
            if pattern.parts.is_empty() && !name.contains(WILDCARD_STARTS) {
                pattern.root.push(part);
            } else {
                pattern.parts.push(Part::new(&name)?);
            }
        }
        Ok(pattern)
    }

    /// The one path that it stands for, if it has no wildcard.
    pub(super) fn literal(&self) -> Option<&Path> {
        self.parts.is_empty().then_some(&self.root)
    }

    /// The folder that its wildcards search, if that is not there.
    pub(super) fn missing_folder(&self) -> Option<&Path> {
        (!self.parts.is_empty() && matches!(self.root.try_exists(), Ok(false)))
            .then_some(&self.root)
    }

    /// A file that it could find, to try the settings on.
    pub(super) fn example(&self, name: &str) -> PathBuf {
        self.path_with(|part| Some(part.map_or(format!("{name}.db"), str::to_owned)), name)
            .unwrap_or_default()
    }

    /// The one file that it would find under this name, if the name tells that.
    pub(super) fn path_of(&self, name: &str) -> Option<PathBuf> {
        let is_literal =
            |text: &&str| !text.contains(WILDCARD_STARTS) && !text.contains([']', '}']);
        let extension = self.parts.last()?.text().rsplit_once('.').map(|(_, extension)| extension);
        let extension = extension.filter(is_literal).filter(|_| self.parts.len() == 1);
        let by_stem = extension.map(|extension| format!("{name}.{extension}"));
        self.path_with(|literal| literal.map(str::to_owned).or(by_stem.clone()), name)
    }

    /// Puts `name` in. `fill` gives the other parts, and gets those that have no wildcard.
    fn path_with(
        &self,
        fill: impl Fn(Option<&str>) -> Option<String>,
        name: &str,
    ) -> Option<PathBuf> {
        let mut path = self.root.clone();
        for part in &self.parts {
            path.push(match &part.around {
                Some(Around(before, after)) => format!("{before}{name}{after}"),
                None => fill(Some(part.text()).filter(|text| !text.contains(WILDCARD_STARTS)))?,
            });
        }
        Some(path)
    }

    /// What [`NAME`] has matched in a path that it has found, or else the file's name without its extension. `None` if
    /// that is not one name.
    pub(super) fn name_of<'a>(&self, path: &'a Path) -> Option<&'a str> {
        let pairs = path.iter().rev().zip(self.parts.iter().rev());
        let mut names = pairs
            .filter_map(|(name, part)| part.around.as_ref().map(|it| it.name_in(name.to_str()?)));
        let name = names.next().unwrap_or_else(|| path.file_stem()?.to_str())?;
        (names.all(|other| other == Some(name)) && ![".", ".."].contains(&name)).then_some(name)
    }

    /// Whether it would find a file at this [`resolved`] path.
    pub(super) fn covers(&self, path: &Path) -> bool {
        let Ok(rest) = path.strip_prefix(resolved(&self.root)) else { return false };
        let matches =
            |(name, part): (&OsStr, &Part)| part.glob.is_match(name) && !part.skips_for_dot(name);
        rest.iter().count() == self.parts.len() && rest.iter().zip(&self.parts).all(matches)
    }

    /// Lists the folders, and notes each of them in `listed`.
    pub(super) fn find(&self, listed: &mut Listed) -> io::Result<Found> {
        let (mut found, mut dotted) = (vec![self.root.clone()], Vec::new());
        for (depth, part) in (1..).zip(&self.parts) {
            for folder in std::mem::take(&mut found) {
                listed.push((folder.clone(), modified(&folder)));
                let failed = |error: io::Error| {
                    io::Error::other(format!("cannot list {}: {error}", folder.display()))
                };
                let entries = match folder.read_dir() {
                    Err(error) if matches!(error.kind(), NotFound | NotADirectory) => continue,
                    entries => entries.map_err(failed)?,
                };
                for entry in entries {
                    let entry = entry.map_err(failed)?;
                    if !part.glob.is_match(entry.file_name()) {
                        continue;
                    }
                    let is_file = || {
                        entry.file_type().is_ok_and(|kind| kind.is_file()) || entry.path().is_file()
                    };
                    let is_last = depth == self.parts.len();
                    if is_file() != is_last || (is_last && is_companion(&entry.path())) {
                        continue;
                    }
                    match part.skips_for_dot(&entry.file_name()) {
                        true => dotted.push(entry.path()),
                        false => found.push(entry.path()),
                    }
                }
            }
        }
        // Where the name stands several times, it has to be the same each time.
        if self.parts.iter().filter(|part| part.around.is_some()).count() > 1 {
            found.retain(|path| self.name_of(path).is_some());
        }
        found.sort();
        Ok(Found { databases: found, dotted })
    }
}

/// Whether it is a database's log or the like, and not a database that is called `audit-log`.
fn is_companion(file: &Path) -> bool {
    let name = file.as_os_str().as_encoded_bytes();
    let is_database = || Source::open(file).is_ok_and(|found| found.kind() == SourceKind::Database);
    name.ends_with(b".db-log")
        || (COMPANIONS.iter().any(|suffix| name.ends_with(suffix.as_bytes())) && !is_database())
}

/// One spelling for each place, whether or not it exists yet.
pub(super) fn resolved(path: &Path) -> PathBuf {
    let found = path
        .ancestors()
        .find_map(|start| Some((start.canonicalize().ok()?, path.strip_prefix(start).ok()?)));
    let (mut resolved, rest) = found.unwrap_or((PathBuf::new(), path));
    for part in rest.components() {
        match part {
            Component::ParentDir => _ = resolved.pop(),
            part => resolved.push(part),
        }
    }
    resolved
}
