//! Which source a target has, so that another one is not taken for a missed checkpoint.

use std::fmt;
use std::path::Path;

use mvcc_log_cdc::{
    CdcError, ChangeStream, ErrorKind as SourceErrorKind, Position, Source, SourceKind, Start,
    Step, StreamOptions,
};
use serde_json::json;

use crate::error::Fault;
use crate::identity::{Identity, check_file};
use crate::{ErrorKind, Remedy, ReplicateError, TargetState};

/// Where a target's data came from. A target stores it as one text with each commit.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Origin {
    /// The name that the source was given, which outranks its paths.
    pub name: Option<String>,
    /// The canonical path of the database file, or of a log that was read by itself.
    pub database: Option<String>,
    /// The canonical path or the address of its archive.
    pub archive: Option<String>,
    /// Whether values of custom types are what SELECT returns. A target with no origin got their stored forms.
    pub(crate) is_decoded: bool,
    /// Whether every run so far has had the definitions of user-defined types, and decoded by them.
    pub(crate) knows_user_types: bool,
    /// What tells its database from another at the same path.
    pub(crate) identity: Identity,
}

impl Origin {
    /// The stored form: a JSON object.
    pub fn encode(&self) -> String {
        let Self { name, database, archive, is_decoded, knows_user_types, identity } = self;
        json!({
            "name": name, "database": database, "archive": archive,
            "decoded": is_decoded, "user_types": knows_user_types, "identity": identity.to_json(),
        })
        .to_string()
    }

    /// Reads the stored form.
    pub fn parse(stored: &str) -> Option<Self> {
        let fields: serde_json::Value = serde_json::from_str(stored).ok()?;
        let text = |field: &str| fields[field].as_str().map(str::to_owned);
        Some(Self {
            name: text("name"),
            database: text("database"),
            archive: text("archive"),
            is_decoded: fields["decoded"].as_bool()?,
            knows_user_types: fields["user_types"] == true,
            identity: Identity::from_json(&fields["identity"]),
        })
    }

    /// What Debezium's envelope calls the source: its name, or else its file or folder without the extension.
    pub fn database_name(&self) -> String {
        let stem = |path| Some(Path::new(path).file_stem()?.to_string_lossy().into_owned());
        let of_path = self.database.as_ref().or(self.archive.as_ref()).and_then(stem);
        self.name.clone().or(of_path).unwrap_or("main".into())
    }

    /// The origin of a target that is made from this source, under this name if one is given.
    pub fn of(source: &Source, name: Option<&str>) -> Self {
        let canonical = |path: &Path| {
            path.canonicalize().as_deref().unwrap_or(path).to_string_lossy().into_owned()
        };
        let is_file = matches!(source.kind(), SourceKind::Database | SourceKind::Log);
        Self {
            name: name.map(str::to_owned),
            database: is_file.then(|| canonical(source.path())),
            archive: source.archive().map(|archive| canonical(archive.path())),
            is_decoded: true,
            knows_user_types: true,
            identity: Identity::default(),
        }
    }

    /// Records the database of which the source is the archive.
    pub(crate) fn backing_up(mut self, database: Option<&Path>) -> Self {
        let canonical = database.and_then(|path| path.canonicalize().ok());
        self.database = canonical.map(|path| path.to_string_lossy().into_owned()).or(self.database);
        self
    }

    /// What a target with this origin has once it goes on from `source`, which is known to be the same.
    pub(crate) fn continued_by(&self, source: &Source, name: Option<&str>) -> Self {
        let mut given = Self::of(source, name);
        // A log by itself may be a copy, and does not tell where its database is.
        given.database.take_if(|_| source.kind() == SourceKind::Log && self.database.is_some());
        let has_moved = given.database.is_some() && given.database != self.database;
        Self {
            identity: if has_moved { Identity::default() } else { self.identity.clone() },
            name: given.name.or_else(|| self.name.clone()),
            database: given.database.or_else(|| self.database.clone()),
            archive: given.archive.or_else(|| self.archive.clone()),
            is_decoded: self.is_decoded,
            knows_user_types: self.knows_user_types,
        }
    }

    /// Whether `given` goes by the same name or path. A target that has none on record takes any.
    pub(crate) fn matches(&self, given: &Self) -> bool {
        let log_of = |path: &String| Path::new(path).with_extension("db-log");
        match (&self.name, &self.database, &self.archive) {
            (Some(_), ..) => self.name == given.name,
            (None, None, None) => true,
            _ if given.database.is_some() => {
                self.database.as_ref().map(log_of) == given.database.as_ref().map(log_of)
            }
            _ => self.archive == given.archive,
        }
    }

    /// Whether `source` passes through `position`.
    pub(crate) fn is_proved(
        &self,
        source: &Source,
        position: Position,
        options: &StreamOptions,
    ) -> Result<bool, CdcError> {
        let is_archive = source.kind() == SourceKind::Archive;
        // At an empty log only the contents tell, and tenants that began as copies of one file have the same.
        let is_still_there = self.database.as_ref().is_some_and(|path| {
            Path::new(path).exists() && Some(path) != Self::of(source, None).database.as_ref()
        });
        if position.log().is_none() && !is_archive && is_still_there {
            return Ok(false);
        }
        let mut options = options.plainly(Start::After(position));
        // Two databases can have equal commit timestamps, which is all that a single writer's checkpoint shows.
        options.single_writer = false;
        // The right archive proves nothing of a database beside it, unless it leads there without a gap.
        let stops_at_first = is_archive || source.archive().is_none();
        let read = || {
            let mut stream = ChangeStream::open(source, options)?;
            while let Some(step) = stream.next_step()? {
                if stops_at_first && matches!(step, Step::Transaction(_)) {
                    break;
                }
            }
            Ok(true)
        };
        read().or_else(|error: CdcError| match error.kind() {
            SourceErrorKind::Gap | SourceErrorKind::Diverged => Ok(false),
            _ => Err(error),
        })
    }
}

/// The name, or else the path; nothing if neither is known.
impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.name, self.database.as_ref().or(self.archive.as_ref())) {
            (Some(name), _) => write!(f, "named {name:?}"),
            (None, Some(path)) => write!(f, "{path:?}"),
            (None, None) => Ok(()),
        }
    }
}

/// Refuses a source that is not the one on record in `state`, unless its log proves the target's position.
///
/// `name` is as in [`source_name`](crate::ReplicateOptions::source_name). [`replicate`](crate::replicate) checks this
/// itself; call it before trusting a [`Lag::Gap`](crate::Lag::Gap).
pub fn check_source(
    source: &Source,
    name: Option<&str>,
    target: impl fmt::Display,
    state: &TargetState,
    options: &StreamOptions,
) -> Result<(), ReplicateError> {
    let given = Origin::of(source, name);
    // A log by itself has no snapshot to put in the place of the target's rows, and is only read on from the position.
    let other = state.origin.as_ref().filter(|held| source.has_snapshot() && !held.matches(&given));
    match other {
        Some(held) if !held.is_proved(source, state.position, options)? => {
            let cause = format!(
                "its source is {held}, not {given}, and nothing in that one's log proves its position"
            );
            let kind = ErrorKind::Source(SourceErrorKind::Diverged);
            Err(Fault::new(kind, cause).advise(Remedy::SameSourceOrResync).about(target))
        }
        Some(_) => Ok(()),
        None => state.origin.iter().try_for_each(|held| {
            check_file(source, held, Some(state.position), options, &target).map(drop)
        }),
    }
}
