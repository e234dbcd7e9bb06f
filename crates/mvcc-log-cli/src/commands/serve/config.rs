//! The configuration file, as it is written. No error quotes it, since a line may hold a password.

use std::fs::File;
use std::io::Read;
use std::net::{SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};

use anyhow::Result;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::pattern::{Pattern, WILDCARDS};
use crate::exit::usage;
use crate::place::{Kind, NAME, Place, Reading, expand_variables};

/// Room for some 50,000 databases that are listed one by one.
const MAX_FILE_LEN: u64 = 16 << 20;

pub(super) struct Config {
    pub(super) file: PathBuf,
    /// What its paths are relative to.
    pub(super) folder: PathBuf,
    pub(super) listen: Option<(Vec<SocketAddr>, usize)>,
    pub(super) entries: Vec<Entry>,
}

/// A `[[database]]`.
pub(super) struct Entry {
    pub(super) pattern: Pattern,
    pub(super) line: usize,
    pub(super) backup: Section,
    pub(super) targets: Vec<Section>,
}

/// Where a backup or a target is, and the options of its command.
pub(super) struct Section {
    pub(super) place: String,
    pub(super) line: usize,
    pub(super) settings: Vec<Setting>,
}

impl Section {
    pub(super) fn is_on(&self, key: &str) -> bool {
        self.settings.iter().any(|it| it.key == key && matches!(it.value, Value::Switch(true)))
    }
}

pub(super) struct Setting {
    pub(super) key: String,
    pub(super) line: usize,
    pub(super) value: Value,
}

pub(super) enum Value {
    Switch(bool),
    One(String),
    Many(Vec<String>),
}

/// What is wrong, and in which line.
pub(super) struct Mistake(pub(super) usize, pub(super) String);

impl Mistake {
    pub(super) fn in_file(&self, file: &Path) -> String {
        format!("{}, line {}: {}", file.display(), self.0, self.1)
    }
}

impl Config {
    /// The usage error for a mistake in this file.
    pub(super) fn error(&self, mistake: Mistake) -> anyhow::Error {
        usage(mistake.in_file(&self.file))
    }

    /// The first entry whose backup has this switch on.
    pub(super) fn first_with(&self, key: &str) -> Option<&Entry> {
        self.entries.iter().find(|entry| entry.backup.is_on(key))
    }

    pub(super) fn read(file: &Path) -> Result<Self> {
        let mut bytes = Vec::new();
        let refuse = |cause: &str| usage(format!("{}: {cause}", file.display()));
        File::open(file)
            .and_then(|file| file.take(MAX_FILE_LEN + 1).read_to_end(&mut bytes))
            .map_err(|cause| refuse(&format!("cannot read it: {cause}")))?;
        if bytes.len() as u64 > MAX_FILE_LEN {
            return Err(refuse(&format!("it is over the limit of {MAX_FILE_LEN} bytes")));
        }
        let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
        let reader = Reader { line_ends: text.match_indices('\n').map(|(at, _)| at).collect() };
        let folder = std::path::absolute(file)?.parent().map(Path::to_owned).unwrap_or_default();
        let mut config = Self { file: file.to_owned(), folder, listen: None, entries: Vec::new() };
        let read = match text.find('\u{fffd}').filter(|_| is_malformed) {
            Some(at) => {
                Err(Mistake(reader.line_at(at), "this is not UTF-8; save the file as that".into()))
            }
            None => reader.read(&text, &mut config),
        };
        read.map_err(|mistake| config.error(mistake))?;
        Ok(config)
    }
}

type Item<'a> = Spanned<DeValue<'a>>;

struct Reader {
    line_ends: Vec<usize>,
}

impl Reader {
    fn line_at(&self, offset: usize) -> usize {
        1 + self.line_ends.partition_point(|&end| end < offset)
    }

    fn line<T>(&self, item: &Spanned<T>) -> usize {
        self.line_at(item.span().start)
    }

    fn read(&self, text: &str, config: &mut Config) -> Result<(), Mistake> {
        let top = DeTable::parse(text).map_err(|error| {
            let line = self.line_at(error.span().map_or(0, |span| span.start));
            Mistake(line, format!("this is not TOML: {}", error.message()))
        })?;
        for (key, item) in top.get_ref() {
            let line = self.line(key);
            match &**key.get_ref() {
                "listen" => {
                    let address = expand_variables(self.text("listen", item)?)
                        .map_err(|cause| Mistake(line, format!("listen: {cause}")))?;
                    let step = "write HOST:PORT, like \"127.0.0.1:9464\"";
                    let addresses = address
                        .to_socket_addrs()
                        .map_err(|cause| Mistake(line, format!("listen: {cause}; {step}")))?;
                    config.listen = Some((addresses.collect(), line));
                }
                "database" => {
                    for (table, line) in self.tables("database", item)? {
                        config.entries.push(self.entry(table, line, &config.folder)?);
                    }
                }
                other => {
                    let cause = format!(
                        "unknown key {other:?}; the top of the file has only listen and [[database]]"
                    );
                    return Err(Mistake(line, cause));
                }
            }
        }
        match config.entries.is_empty() {
            true => Err(Mistake(1, "there is nothing to serve; add a [[database]]".into())),
            false => Ok(()),
        }
    }

    fn entry(&self, table: &DeTable<'_>, line: usize, folder: &Path) -> Result<Entry, Mistake> {
        let backup = self.section(table, line, "backup", &["path", "target"]);
        let targets = table.get("target").map(|item| self.tables("database.target", item));
        let targets = targets.transpose()?.unwrap_or_default().into_iter();
        let targets = targets.map(|(table, line)| self.section(table, line, "url", &[]));
        let (path, line) = self.required(table, line, "path")?;
        let pattern = match Reading::new(Kind::Local, folder, Some(NAME)).read_setting(&path) {
            Ok(Place::Path(path)) => Pattern::new(folder, &path),
            Ok(Place::Url(_)) => Err(WILDCARDS.into()),
            Err(cause) => Err(cause),
        };
        Ok(Entry {
            pattern: pattern.map_err(|cause| Mistake(line, format!("path: {cause}")))?,
            line,
            backup: backup?,
            targets: targets.collect::<Result<_, _>>()?,
        })
    }

    fn section(
        &self,
        table: &DeTable<'_>,
        line: usize,
        place_key: &str,
        skipped: &[&str],
    ) -> Result<Section, Mistake> {
        let mut settings = Vec::new();
        for (key, item) in table {
            let (line, key) = (self.line(key), key.get_ref().to_string());
            if key == place_key || skipped.contains(&&*key) {
                continue;
            }
            let word = |value: &DeValue<'_>| match value {
                DeValue::String(text) => Some(text.to_string()),
                DeValue::Integer(number) => {
                    Some(i64::from_str_radix(number.as_str(), number.radix()).ok()?.to_string())
                }
                _ => None,
            };
            let value = match item.get_ref() {
                DeValue::Boolean(is_on) => Some(Value::Switch(*is_on)),
                DeValue::Array(items) => {
                    let words = items.iter().map(|item| word(item.get_ref()));
                    words.collect::<Option<_>>().map(Value::Many)
                }
                other => word(other).map(Value::One),
            };
            let wrong = || Mistake(line, format!("{key:?} is unknown, or takes no such value"));
            settings.push(Setting { value: value.ok_or_else(wrong)?, key, line });
        }
        settings.sort_by_key(|setting| setting.line);
        let (place, line) = self.required(table, line, place_key)?;
        Ok(Section { place, line, settings })
    }

    fn required(
        &self,
        table: &DeTable<'_>,
        line: usize,
        key: &str,
    ) -> Result<(String, usize), Mistake> {
        let Some(item) = table.get(key) else {
            let keys =
                table.keys().map(|it| format!("{:?} in line {}", it.get_ref(), self.line(it)));
            let others =
                if table.is_empty() { "no keys".into() } else { Vec::from_iter(keys).join(", ") };
            return Err(Mistake(
                line,
                format!("this section lacks the key {key}; it has {others}"),
            ));
        };
        Ok((self.text(key, item)?.to_owned(), self.line(item)))
    }

    fn text<'a>(&self, key: &str, item: &'a Item<'_>) -> Result<&'a str, Mistake> {
        // In double quotes, the backslashes of a Windows path can turn into tabs and line ends.
        let is_sound = |text: &&str| !text.trim().is_empty() && !text.contains(char::is_control);
        item.get_ref().as_str().filter(is_sound).ok_or_else(|| {
            let cause = "takes a text in quotes, not empty and with no control character";
            Mistake(self.line(item), format!("{key} {cause}"))
        })
    }

    fn tables<'a, 'i>(
        &self,
        name: &str,
        item: &'a Item<'i>,
    ) -> Result<Vec<(&'a DeTable<'i>, usize)>, Mistake> {
        let table = |item: &'a Item<'i>| Some((item.get_ref().as_table()?, self.line(item)));
        let tables = item.get_ref().as_array().and_then(|items| items.iter().map(table).collect());
        tables.ok_or_else(|| {
            Mistake(self.line(item), format!("write [[{name}]], in double brackets"))
        })
    }
}
