//! Places as people type them: on the command line, and in `serve`'s file.
//!
//! Almost any text is a valid path, so a mistyped URL or a variable that nothing expanded would become a local file.
//! Such text is refused, unless a file of that name exists. No refusal quotes the text, which may hold a password.

use std::any::TypeId;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::builder::{PathBufValueParser, TypedValueParser};
use clap::error::ErrorKind;
use clap::{Arg, Command};

/// Stands for a database's name in `serve`'s file.
pub(crate) const NAME: &str = "{name}";

/// Extensions that promise a format which nothing here writes.
const OTHER_FORMATS: [&str; 32] = [
    "7z", "arrow", "avro", "bz2", "csv", "ddb", "duckdb", "feather", "gz", "html", "json", "jsonl",
    "md", "ndjson", "ods", "orc", "parq", "parquet", "pq", "sql", "tar", "tgz", "tsv", "txt",
    "xls", "xlsx", "xml", "xz", "yaml", "yml", "zip", "zst",
];
/// The schemes that are known for one even when their colon is missing.
const SCHEMES: [&str; 9] =
    ["s3", "gs", "az", "postgres", "postgresql", "nats", "kafka", "http", "https"];
/// The keys by which a connection string such as `host=db dbname=shop` is known.
const CONNECTION_KEYS: [&str; 7] =
    ["host", "hostaddr", "dbname", "user", "password", "service", "server"];
const IF_LOCAL: &str = "if a local path is meant, start it with ./";
const IF_MEANT: &str = "if that name is meant, give it as file:///PATH";

/// What a place is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    /// A database, a log or an archive to read.
    Source,
    Archive,
    Target,
    /// The database or log that a command writes.
    Output,
    /// Any other local file or folder.
    Local,
}

impl Kind {
    /// `None` for an argument that is no place.
    pub(crate) fn of(argument: &Arg) -> Option<Self> {
        let is_path = argument.get_value_parser().type_id() == TypeId::of::<PathBuf>();
        match argument.get_id().as_str() {
            "target" => Some(Self::Target),
            _ if !is_path => None,
            "source" => Some(Self::Source),
            "archive" | "copy" => Some(Self::Archive),
            "out" => Some(Self::Output),
            _ => Some(Self::Local),
        }
    }

    /// What is written there, if anything is.
    fn product(self) -> Option<&'static str> {
        match self {
            Self::Archive => Some("an archive is a folder"),
            Self::Target => Some("a file as a target is a SQLite database"),
            Self::Output => Some("this writes a Turso database or log"),
            Self::Source | Self::Local => None,
        }
    }

    fn forms(self) -> &'static str {
        match self {
            Self::Source => "a file, a folder, s3://BUCKET/PREFIX, gs://… or az://…",
            Self::Archive => "a folder, s3://BUCKET/PREFIX, gs://… or az://…",
            Self::Target => {
                "a SQLite file, postgres://USER@HOST/DATABASE, nats://HOST/STREAM or kafka://HOST/PREFIX"
            }
            Self::Output | Self::Local => "a local path",
        }
    }
}

/// A place that has been read.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Place {
    Path(PathBuf),
    /// The library that opens it checks the rest.
    Url(String),
}

/// Has every place among the arguments of `command` and its subcommands read by this module.
pub(crate) fn read_in(command: Command) -> Command {
    command.mut_subcommands(read_in).mut_args(|argument| match Kind::of(&argument) {
        Some(Kind::Target) => {
            argument.value_parser(PlaceParser(Kind::Target).map(PathBuf::into_os_string))
        }
        Some(kind) => argument.value_parser(PlaceParser(kind)),
        None => argument,
    })
}

#[derive(Clone)]
struct PlaceParser(Kind);

impl TypedValueParser for PlaceParser {
    type Value = PathBuf;

    fn parse_ref(
        &self,
        command: &Command,
        argument: Option<&Arg>,
        value: &std::ffi::OsStr,
    ) -> Result<PathBuf, clap::Error> {
        let path = PathBufValueParser::new().parse_ref(command, argument, value)?;
        let Some(text) = path.to_str() else { return Ok(path) };
        match Reading::new(self.0, Path::new(""), None).read(text) {
            Ok(Place::Path(path)) => Ok(path),
            Ok(Place::Url(url)) => Ok(url.into()),
            Err(cause) => {
                let label = argument.map(Arg::to_string).unwrap_or_default();
                Err(clap::Error::raw(ErrorKind::ValueValidation, format!("{label}: {cause}\n")))
            }
        }
    }
}

/// How to read one place.
pub(crate) struct Reading<'a> {
    kind: Kind,
    /// What a path is relative to.
    folder: &'a Path,
    /// What [`NAME`] stands for. It is put in last, so that no database is refused for its own name.
    name: Option<&'a str>,
}

impl<'a> Reading<'a> {
    pub(crate) fn new(kind: Kind, folder: &'a Path, name: Option<&'a str>) -> Self {
        Self { kind, folder, name }
    }

    /// Reads a place in `serve`'s file, where no shell has expanded `~` and `${NAME}`. A path is still relative, and
    /// still has [`NAME`].
    pub(crate) fn read_setting(&self, text: &str) -> Result<Place, String> {
        if self.exists(text) {
            return self.read(text);
        }
        let text = expand_variables(text)?;
        match text.strip_prefix('~').filter(|rest| rest.is_empty() || rest.starts_with('/')) {
            Some(rest) => {
                let home = std::env::home_dir().filter(|home| home.is_absolute());
                let home =
                    home.ok_or("~ stands for no folder here; set HOME, or write the whole path")?;
                self.read(&format!("{}{rest}", home.display()))
            }
            None => self.read(&text),
        }
    }

    /// Where a path that was read is.
    pub(crate) fn locate(&self, path: &Path) -> OsString {
        match (path.to_str(), self.name) {
            (Some(text), Some(name)) => self.folder.join(text.replace(NAME, name)).into(),
            _ => self.folder.join(path).into(),
        }
    }

    /// Whether there is something under this very name. An empty file is no replica or archive yet.
    pub(crate) fn exists(&self, path: impl AsRef<Path>) -> bool {
        Path::new(&self.locate(path.as_ref()))
            .metadata()
            .is_ok_and(|found| !found.is_file() || found.len() > 0 || self.kind.product().is_none())
    }

    fn read(&self, text: &str) -> Result<Place, String> {
        let path = match (scheme(text).as_deref(), self.kind) {
            (Some("s3" | "gs" | "az"), Kind::Source) | (Some(_), Kind::Archive | Kind::Target)
                if !is_file_url(text) =>
            {
                return Ok(Place::Url(text.to_owned()));
            }
            (None, Kind::Source) if text == "-" => return Ok(Place::Path(text.into())),
            _ if self.exists(text) => return Ok(Place::Path(text.into())),
            _ if is_file_url(text) => path_in_url(text)?,
            (Some(_), kind) => {
                let forms = kind.forms();
                return Err(format!(
                    "this is a URL, and has to be {forms}; check the order of the arguments"
                ));
            }
            (None, _) => {
                self.check_start(text)?;
                self.check_parts(text)?;
                text.into()
            }
        };
        self.check_extension(&path)?;
        Ok(Place::Path(path))
    }

    /// Refuses a relative path that starts as something else does.
    fn check_start(&self, text: &str) -> Result<(), String> {
        let (first, rest) = text.split_once('/').unwrap_or((text, ""));
        let (first, forms) = (first.to_ascii_lowercase(), self.kind.forms());
        let is_connection_key = |word: &str| {
            word.split_once('=').is_some_and(|(key, _)| CONNECTION_KEYS.contains(&key))
        };
        let is_host = first == "localhost"
            || first.ends_with("@localhost")
            || first.ends_with(".amazonaws.com")
            || first.parse::<std::net::Ipv4Addr>().is_ok();
        let cause = if Path::new(text).is_absolute() {
            return Ok(());
        } else if text == "-" {
            format!("standard input and output cannot stand here; give {forms}")
        } else if text.starts_with(|first: char| first.is_whitespace() || "\"'“‘".contains(first))
        {
            "it starts with a space or a quote; leave that out".into()
        } else if first.starts_with('~') {
            return Err(format!("nothing has expanded its ~; write the whole path; {IF_MEANT}"));
        } else if first.starts_with("file:") || first.starts_with("sqlite:") {
            "a local file needs no prefix; give its path alone, or file:///PATH".into()
        } else if first.ends_with(':') || (SCHEMES.contains(&&*first) && rest.starts_with('/')) {
            format!("it looks like a URL without its ://; give {forms}")
        } else if has_separating_colon(&first)
            || first.split([' ', ';']).any(is_connection_key)
            || (is_host && !rest.is_empty() && !self.exists(&first))
        {
            format!("it looks like a server's or a drive's address; give {forms}")
        } else {
            return Ok(());
        };
        Err(format!("{cause}; {IF_LOCAL}"))
    }

    /// Refuses what a script left unexpanded, or joined to a folder, in the part of a path that does not exist.
    fn check_parts(&self, text: &str) -> Result<(), String> {
        let path = Path::new(text);
        // A first part of this kind is left from the same mistake, unless ./ says that it is meant.
        let is_settled = |start: &&Path| start.components().count() > 1 && self.exists(start);
        let new = path.ancestors().take_while(|start| !is_settled(start));
        for part in new.filter_map(|start| start.file_name()?.to_str()) {
            let part = self.name.map_or(part.to_owned(), |_| part.replace(NAME, "x"));
            let cause = if has_variable(&part) && self.name.is_some() {
                "it has a variable or placeholder that is not expanded; write a variable as ${NAME}"
            } else if has_variable(&part) {
                "it has a variable or placeholder that nothing has expanded; give its value"
            } else if part.ends_with(':') && part.len() > 2 {
                "it has a URL in the middle of a path; give the URL alone"
            } else if part == "~" {
                "it has a ~ that nothing has expanded; write the whole path"
            } else {
                continue;
            };
            return Err(format!("{cause}; {IF_MEANT}"));
        }
        Ok(())
    }

    fn check_extension(&self, path: &Path) -> Result<(), String> {
        let extension = path.extension().unwrap_or_default();
        let format = OTHER_FORMATS.iter().find(|format| extension.eq_ignore_ascii_case(format));
        match (format, self.kind.product()) {
            (Some(format), Some(product)) if !self.exists(path) => Err(format!(
                "{product}, not a .{format} file; choose another name. `mvcc-log changes` prints rows as JSON"
            )),
            _ => Ok(()),
        }
    }
}

/// The scheme of `SCHEME://…`, in lower case. A single letter is a Windows drive.
fn scheme(text: &str) -> Option<String> {
    let (scheme, _) = text.split_once("://")?;
    let is_scheme = scheme.len() > 1
        && scheme.starts_with(|first: char| first.is_ascii_alphabetic())
        && scheme.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+-.".contains(&byte));
    is_scheme.then(|| scheme.to_ascii_lowercase())
}

fn is_file_url(text: &str) -> bool {
    text.get(..6).is_some_and(|start| start.eq_ignore_ascii_case("file:/"))
}

fn path_in_url(text: &str) -> Result<PathBuf, String> {
    let url = url::Url::parse(text).ok();
    let plain = url.filter(|url| url.query().is_none() && url.fragment().is_none());
    plain.and_then(|url| url.to_file_path().ok()).ok_or_else(|| {
        "a file's URL has three slashes and a whole path, with no host, ? or #, like file:///srv/app.db".into()
    })
}

/// Whether it has a colon as in `host:5432` or `C:\data`, and not only those of a time as in `app-14:05.db`.
fn has_separating_colon(part: &str) -> bool {
    let digits = |bytes: &mut dyn Iterator<Item = u8>| bytes.take_while(u8::is_ascii_digit).count();
    part.match_indices(':').any(|(at, _)| {
        digits(&mut part[..at].bytes().rev()) == 0 || digits(&mut part[at + 1..].bytes()) != 2
    })
}

/// Whether it has `$NAME`, `${NAME}`, `$(NAME)`, `%NAME%`, `{name}` or `{{ name }}`.
fn has_variable(part: &str) -> bool {
    let starts_one = |first: char| first.is_ascii_alphabetic() || "_{(".contains(first);
    let mut between_percents =
        part.rsplit_once('%').into_iter().flat_map(|(start, _)| start.split('%').skip(1));
    part.split('$').skip(1).any(|rest| rest.starts_with(starts_one))
        || between_percents.any(is_variable_name)
        || part.contains(NAME)
        || part.contains("{{")
}

fn is_variable_name(name: &str) -> bool {
    name.starts_with(|first: char| !first.is_ascii_digit())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
}

/// The names in each `${NAME}`.
pub(crate) fn variables_in(text: &str) -> impl Iterator<Item = &str> {
    text.split("${").skip(1).filter_map(|rest| Some(rest.split_once('}')?.0))
}

/// Replaces each `${NAME}` by that variable's value, and `$${` by `${`.
pub(crate) fn expand_variables(mut text: &str) -> Result<String, String> {
    let mut expanded = String::new();
    while let Some((before, after)) = text.split_once("${") {
        expanded.push_str(before);
        if before.ends_with('$') {
            expanded.push('{');
            text = after;
            continue;
        }
        let (name, rest) = after.split_once('}').filter(|(name, _)| is_variable_name(name)).ok_or(
            "a variable is written ${NAME}, with letters, digits and _; write $${ for those two characters themselves",
        )?;
        // An empty value would turn ${DATA}/backups into a folder at the root.
        let value = std::env::var_os(name).filter(|value| !value.is_empty());
        let value = value.ok_or_else(|| format!("the variable {name} is not set, or is empty"))?;
        let value = value.to_str().filter(|value| !value.contains(char::is_control));
        expanded.push_str(value.ok_or_else(|| {
            format!("the variable {name} has a line end or something else that is no text; mend its value")
        })?);
        text = rest;
    }
    Ok(expanded + text)
}
