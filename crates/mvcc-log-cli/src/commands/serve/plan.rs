//! What the file asks for one database. Its keys go through the options of `backup` and `replicate` themselves.

use std::collections::HashMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::{Arg, ArgAction, Args, Command, FromArgMatches};
use mvcc_log_archive::{BackupOptions, Location};
use mvcc_log_cdc::Key;
use mvcc_log_replicate::{Address, ReplicateOptions};
use mvcc_log_service::{DatabasePlan, TargetPlan};

use super::config::{Config, Entry, Mistake, Section, Setting, Value};
use super::pattern::{COMPANIONS, resolved};
use crate::advice;
use crate::commands::backup::BackupArgs;
use crate::commands::replicate::ReplicaArgs;
use crate::exit::{Exit, classify};
use crate::place::{Kind, NAME, Place, Reading, expand_variables, variables_in};

pub(super) struct Plan {
    pub(super) name: String,
    /// The line of its entry in the file.
    pub(super) line: usize,
    pub(super) run: DatabasePlan,
    /// The places that it reads or writes, each with its line.
    claims: Vec<(String, usize)>,
}

/// Which database has each place, and from which line.
#[derive(Default)]
pub(super) struct Claims(HashMap<String, (PathBuf, usize)>);

impl Claims {
    /// Takes all of a plan's places, or none.
    pub(super) fn take(&mut self, plan: &Plan) -> Result<(), Mistake> {
        for (place, line) in &plan.claims {
            if let Some((owner, first)) = self.0.get(place) {
                let (owner, database) = (owner.display(), plan.run.database.display());
                let cause = format!(
                    "{place} is used twice: for {database}, and in line {first} for {owner}; give each its own, with {NAME}"
                );
                self.0.retain(|place, (owner, line)| {
                    *owner != plan.run.database || !plan.claims.contains(&(place.clone(), *line))
                });
                return Err(Mistake(*line, cause));
            }
            self.0.insert(place.clone(), (plan.run.database.clone(), *line));
        }
        Ok(())
    }

    pub(super) fn has_archive(&self, archive: &Location) -> bool {
        self.0.contains_key(&claim_of(archive))
    }

    pub(super) fn give_up(&mut self, database: &Path) {
        self.0.retain(|_, (owner, _)| owner != database);
    }
}

fn claim_of(archive: &Location) -> String {
    match archive {
        Location::Folder(folder) => resolved(folder).display().to_string(),
        remote => remote.to_string(),
    }
}

/// Tries each entry on made-up databases, so that its mistakes show even while no file matches.
pub(super) fn check(config: &Config) -> Result<(), Mistake> {
    for entry in &config.entries {
        let mut claims = Claims::default();
        let count = if entry.pattern.literal().is_some() { 1 } else { 2 };
        for name in &["example-1", "example-2"][..count] {
            let database = entry.pattern.example(name);
            claims.take(&Planner::new(config, entry, &database, true)?.plan()?)?;
        }
    }
    Ok(())
}

pub(super) fn plan(config: &Config, entry: &Entry, database: &Path) -> Result<Plan, Mistake> {
    Planner::new(config, entry, database, false)?.plan()
}

/// The options of an entry's backups, as far as they do not go by a database's name.
pub(super) fn example_options(config: &Config, entry: &Entry) -> Result<BackupOptions, Mistake> {
    let resolve = |args: &BackupArgs| Ok(args.options_without_keys());
    let (options, _) =
        Planner::by_name(config, entry, "example").parse(&entry.backup, None, resolve)?;
    Ok(options.unwrap_or_default())
}

/// Where the archive of an entry's database with this name is.
pub(super) fn archive_of(config: &Config, entry: &Entry, name: &str) -> Result<Location, Mistake> {
    Planner::by_name(config, entry, name).archive()
}

struct Planner<'a> {
    config: &'a Config,
    entry: &'a Entry,
    database: &'a Path,
    name: &'a str,
    /// The database is made up, so a key file that goes by its name need not exist.
    is_example: bool,
}

impl<'a> Planner<'a> {
    fn new(
        config: &'a Config,
        entry: &'a Entry,
        database: &'a Path,
        is_example: bool,
    ) -> Result<Self, Mistake> {
        let Some(name) = entry.pattern.name_of(database) else {
            let cause = format!("{} has no name that can stand for {NAME}", database.display());
            return Err(Mistake(entry.line, cause));
        };
        Ok(Self { config, entry, database, name, is_example })
    }

    /// For a database of which only the name is known.
    fn by_name(config: &'a Config, entry: &'a Entry, name: &'a str) -> Self {
        Self { config, entry, database: Path::new(""), name, is_example: true }
    }

    fn plan(&self) -> Result<Plan, Mistake> {
        let entry = self.entry;
        let mut claims = vec![(resolved(self.database).display().to_string(), entry.line)];
        let archive = self.archive()?;
        claims.push((claim_of(&archive), entry.backup.line));
        let (options, words) = self.parse(&entry.backup, None, BackupArgs::options)?;
        let options = options.unwrap_or_default();
        let mut targets = Vec::new();
        for section in &entry.targets {
            let place = self.place_of(section, Kind::Target)?;
            let resolve = |args: &ReplicaArgs| {
                let mut replicating = ReplicateOptions::new();
                replicating.stream.reader = options.reader.clone();
                Ok((args.apply(None, &mut replicating)?, replicating))
            };
            let (Some((address, options)), words) = self.parse(section, Some(place), resolve)?
            else {
                continue;
            };
            self.require_apart(&address, section.line)?;
            let shown = address
                .path()
                .map_or_else(|| address.to_string(), |file| resolved(file).display().to_string());
            // Two users of one server still share its tables.
            let server = shown
                .split_once("://")
                .and_then(|(scheme, rest)| Some(format!("{scheme}://{}", rest.split_once('@')?.1)));
            claims.push((server.unwrap_or(shown), section.line));
            targets.push(TargetPlan { address, options, words });
        }
        let run =
            DatabasePlan { database: self.database.to_owned(), archive, options, words, targets };
        Ok(Plan { name: self.name.to_owned(), line: entry.line, run, claims })
    }

    fn archive(&self) -> Result<Location, Mistake> {
        let backup = &self.entry.backup;
        let archive = PathBuf::from(self.place_of(backup, Kind::Archive)?);
        // Opening reads nothing, and checks the store's settings.
        let archive = Location::parse(&archive).and_then(|at| at.open(0).map(|_| at));
        archive.map_err(|error| Mistake(backup.line, error.to_string()))
    }

    /// Refuses a replica that would be taken for a database, or would overwrite a file of one.
    fn require_apart(&self, address: &Address, line: usize) -> Result<(), Mistake> {
        let Some(file) = address.path().map(resolved) else { return Ok(()) };
        let text = file.to_string_lossy();
        let owner = COMPANIONS.iter().find_map(|suffix| text.strip_suffix(suffix));
        let owner = owner.map_or(&*file, Path::new);
        // A path with no wildcard is left to `Claims`, which finds the same clash faster.
        let covers = |entry: &&Entry| {
            (entry.pattern.literal().is_none() || owner != file) && entry.pattern.covers(owner)
        };
        let Some(entry) = self.config.entries.iter().find(covers) else { return Ok(()) };
        let clash = format!("{} is among the databases of line {}", file.display(), entry.line);
        Err(Mistake(line, format!("{clash}; keep replicas in another folder")))
    }

    fn place_of(&self, section: &Section, kind: Kind) -> Result<OsString, Mistake> {
        self.place(&section.place, kind).map_err(|cause| Mistake(section.line, cause))
    }

    /// A URL, or an absolute path.
    fn place(&self, text: &str, kind: Kind) -> Result<OsString, String> {
        let reading = Reading::new(kind, &self.config.folder, Some(self.name));
        let place = match reading.read_setting(text) {
            Err(_) if self.is_example && self.is_in_use(text, kind) => Place::Path(text.into()),
            place => place?,
        };
        let rest = variables_in(text)
            .fold(text.replace(NAME, ""), |rest, name| rest.replace(&format!("${{{name}}}"), ""));
        let is_plain = |letter: char| letter.is_alphanumeric() || "-_.".contains(letter);
        // Braces before an @ are part of a password.
        if rest.rsplit('@').next().is_some_and(|rest| rest.contains('{') && rest.contains('}')) {
            return Err(format!("the only placeholder is {NAME}"));
        }
        match place {
            Place::Path(path) => Ok(reading.locate(&path)),
            Place::Url(url) if url.contains(NAME) && !self.name.chars().all(is_plain) => {
                Err(format!(
                    "the name {:?} cannot stand in a URL, which takes letters, digits, '-', '_' and '.'",
                    self.name
                ))
            }
            Place::Url(url) => Ok(url.replace(NAME, self.name).into()),
        }
    }

    /// Whether one of the entry's databases has something at this place already.
    fn is_in_use(&self, text: &str, kind: Kind) -> bool {
        let found = self.entry.pattern.find(&mut Vec::new()).unwrap_or_default();
        let mut names = found.databases.iter().filter_map(|file| self.entry.pattern.name_of(file));
        names.any(|name| Reading::new(kind, &self.config.folder, Some(name)).exists(text))
    }

    /// The outcome is `None` for an example whose key file cannot be read.
    fn parse<A: Args + FromArgMatches, T>(
        &self,
        section: &Section,
        place: Option<OsString>,
        resolve: impl Fn(&A) -> anyhow::Result<T>,
    ) -> Result<(Option<T>, Vec<OsString>), Mistake> {
        let command =
            A::augment_args(Command::new("serve").no_binary_name(true).disable_help_flag(true));
        let settings = section.settings.iter().map(|setting| self.words(&command, setting));
        let settings = settings.collect::<Result<Vec<_>, _>>()?;
        let words = |count: usize| {
            let place = place.iter().flat_map(|place| ["--".into(), place.clone()]);
            settings[..count].iter().flatten().cloned().chain(place).collect::<Vec<OsString>>()
        };
        let attempt = |count| {
            let parsed = command.clone().try_get_matches_from(words(count));
            let args = parsed.and_then(|matches| A::from_arg_matches(&matches));
            let args = args.map_err(|error| (first_paragraph(&error), Exit::Usage))?;
            resolve(&args).map_err(|error| (advice::explain(&error), classify(&error)))
        };
        let all = settings.len();
        let goes_by_name = section.settings.iter().any(|setting| {
            setting.key.ends_with("-file")
                && matches!(&setting.value, Value::One(text) if text.contains(NAME))
        });
        match attempt(all) {
            Ok(resolved) => Ok((Some(resolved), words(all))),
            Err((_, Exit::Key)) if self.is_example && goes_by_name => Ok((None, words(all))),
            Err(error) => {
                // The setting at fault is the first with which the same error comes.
                let count = (0..all).find(|&count| attempt(count).err().as_ref() == Some(&error));
                let setting =
                    count.unwrap_or(all).checked_sub(1).map(|index| &section.settings[index]);
                Err(match setting {
                    Some(setting) => Mistake(setting.line, without_variables(error.0, setting)),
                    None => Mistake(section.line, error.0),
                })
            }
        }
    }

    fn words(&self, command: &Command, setting: &Setting) -> Result<Vec<OsString>, Mistake> {
        let Setting { key, line, value } = setting;
        let wrong = |cause: String| Err(Mistake(*line, cause));
        let Some(option) = command.get_arguments().find(|it| it.get_long() == Some(key)) else {
            let known =
                Vec::from_iter(command.get_arguments().filter_map(Arg::get_long)).join(", ");
            return wrong(format!("unknown key {key:?}; the optional ones here are {known}"));
        };
        let values = match (value, option.get_action()) {
            (Value::Switch(is_on), ArgAction::SetTrue) => {
                return Ok(Vec::from_iter(is_on.then(|| format!("--{key}").into())));
            }
            (_, ArgAction::SetTrue) => return wrong(format!("{key} takes true or false")),
            (Value::One(text), _) => std::slice::from_ref(text),
            // No tables at all cannot be meant, and no filter would give all of them.
            (Value::Many(texts), ArgAction::Append) if !texts.is_empty() || key != "table" => texts,
            (_, ArgAction::Append) => {
                return wrong(format!("{key} takes a list of one or more texts"));
            }
            _ => return wrong(format!("{key} takes one value")),
        };
        let word = |text: &String| {
            let expanded = expand_variables(text);
            // A key that was given in place of its file's name must not be echoed as part of a path.
            let is_key = expanded.as_ref().is_ok_and(|text| Key::from_hex(text).is_ok());
            if key.ends_with("key-file") && is_key {
                return Err("it takes the path of a file that holds the key, not the key".into());
            }
            let mut word = OsString::from(format!("--{key}="));
            word.push(match Kind::of(option) {
                Some(kind) => self.place(text, kind)?,
                None => expanded?.replace(NAME, self.name).into(),
            });
            Ok::<_, String>(word)
        };
        let words = values.iter().map(word).collect::<Result<_, _>>();
        words.or_else(|cause| wrong(format!("{key}: {cause}")))
    }
}

/// What clap says is wrong, on one line and without its advice on usage.
fn first_paragraph(error: &clap::Error) -> String {
    let text = error.to_string();
    let lines = text.trim_start_matches("error: ").lines().take_while(|line| !line.is_empty());
    Vec::from_iter(lines.map(str::trim)).join(" ")
}

/// Takes the values of a setting's variables, which may be secrets, out of a message.
fn without_variables(message: String, setting: &Setting) -> String {
    let texts = match &setting.value {
        Value::One(text) => std::slice::from_ref(text),
        Value::Many(texts) => texts,
        Value::Switch(_) => &[],
    };
    texts.iter().flat_map(|text| variables_in(text)).fold(message, |message, name| {
        match std::env::var(name) {
            Ok(value) if !value.is_empty() => message.replace(&value, &format!("${{{name}}}")),
            _ => message,
        }
    })
}
