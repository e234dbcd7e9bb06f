//! Which subject an event goes to.

use async_nats::Subject;
use async_nats::jetstream::stream::Config;
use mvcc_log_cdc::EventKind;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

use crate::error::Fault;
use crate::net::with_hash;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'_').remove(b'-');
/// A subject has to fit the server's line of 4,096 bytes.
const TOKEN_LIMIT: usize = 1024;

pub(super) struct Subjects {
    prefix: String,
}

impl Subjects {
    /// The subjects of a stream that is created.
    pub(super) fn pattern(stream: &str) -> String {
        format!("{stream}.>")
    }

    /// Refuses a stream that cannot take events.
    pub(super) fn of(config: &Config) -> Result<Self, Fault> {
        let prefixes = || {
            config
                .subjects
                .iter()
                .filter_map(|subject| subject.strip_suffix(".>"))
                .filter(|prefix| !prefix.contains('*'))
        };
        let prefix = prefixes().find(|prefix| *prefix == config.name).or_else(|| prefixes().next());
        let has_other_input = config.mirror.is_some()
            || config.sources.as_ref().is_some_and(|sources| !sources.is_empty());
        let cause = match prefix {
            _ if has_other_input => "it takes other data from another stream".to_owned(),
            _ if config.sealed || config.no_ack => {
                "it is sealed or acknowledges nothing".to_owned()
            }
            None => format!("it has no subject like {}", Self::pattern(&config.name)),
            Some(prefix) => return Ok(Self { prefix: prefix.to_owned() }),
        };
        Err(Fault::refused(format_args!("{cause}, so it is left as it is"))
            .advise("choose another stream"))
    }

    pub(super) fn event(&self, kind: EventKind<'_>) -> Subject {
        match kind {
            EventKind::Row(table) => self.under(&format!("row.{}", token(table))),
            EventKind::Schema => self.under("schema"),
            EventKind::Header => self.under("header"),
            EventKind::Commit => self.under("commit"),
            _ => self.under("other"),
        }
    }

    /// What matches the subjects of all rows.
    pub(super) fn rows(&self) -> Subject {
        self.under("row.*")
    }

    /// The table whose rows go to this subject, unless its name was too long to stand there.
    pub(super) fn table_of(&self, subject: &str) -> Option<String> {
        let (_, part) = subject.rsplit_once('.')?;
        let table = percent_decode_str(part).decode_utf8().ok()?;
        (part.len() < TOKEN_LIMIT && token(&table) == part).then(|| table.into_owned())
    }

    pub(super) fn gap(&self) -> Subject {
        self.under("gap")
    }

    fn under(&self, rest: &str) -> Subject {
        format!("{}.{rest}", self.prefix).into()
    }
}

fn token(table: &str) -> String {
    let escaped = utf8_percent_encode(table, ESCAPED).to_string();
    if (1..=TOKEN_LIMIT).contains(&escaped.len()) {
        escaped
    } else {
        with_hash(&escaped, table, TOKEN_LIMIT)
    }
}
