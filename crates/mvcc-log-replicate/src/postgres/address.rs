//! Where the database is, by libpq's rules for URLs, variables and the password file.

use std::fmt;
use std::path::{Path, PathBuf};

use super::layout::NAME_LIMIT;
use super::tls::Security;
use crate::Remedy;
use crate::error::Fault;
use crate::net::{Server, Url};

const DEFAULT_PORT: u16 = 5432;
const SOCKET_FOLDERS: [&str; 2] = ["/var/run/postgresql", "/tmp"];
const PARAMETERS: &[(&str, &str)] = &[
    ("host", "PGHOST"),
    ("port", "PGPORT"),
    ("dbname", "PGDATABASE"),
    ("user", "PGUSER"),
    ("password", "PGPASSWORD"),
    ("passfile", "PGPASSFILE"),
    ("sslmode", "PGSSLMODE"),
    ("sslrootcert", "PGSSLROOTCERT"),
    ("sslcert", "PGSSLCERT"),
    ("sslkey", "PGSSLKEY"),
    ("channel_binding", "PGCHANNELBINDING"),
    ("connect_timeout", "PGCONNECT_TIMEOUT"),
    ("options", "PGOPTIONS"),
    ("application_name", "PGAPPNAME"),
    ("target_session_attrs", "PGTARGETSESSIONATTRS"),
];

/// What to do with a value that its column's PostgreSQL type cannot hold.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnBadValue {
    /// Fail before its transaction, naming its table, column and rowid.
    #[default]
    Stop,
    /// Leave NULL in the column, and keep the value in `_mvcc_log_parked` until its row changes.
    Park,
}

/// A schema in a PostgreSQL database, from [`Address::parse`](crate::Address::parse).
#[derive(Clone)]
pub struct PostgresAddress {
    /// The schema, `public` by default. It is created if need be.
    pub schema: String,
    /// What to do with a value that does not fit.
    pub on_bad_value: OnBadValue,
    pub(super) url: Url,
    pub(super) servers: Vec<Server>,
    pub(super) user: String,
    pub(super) database: String,
    pub(super) security: Security,
}

impl PostgresAddress {
    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        Self::parse_in(text, Url::environment)
    }

    fn parse_in(text: &str, environment: impl Fn(&str) -> Option<String>) -> Result<Self, String> {
        // A variable stands in only for what the URL lacks, and a parameter outranks the rest of the URL.
        let written = Url::parse(text, PARAMETERS, |_| None)?;
        let url = Url::parse(text, PARAMETERS, &environment)?;
        let pick = |name: &str, part: &str| {
            let part = Some(part).filter(|part| !part.is_empty());
            written.get(name).or(part).or(url.get(name)).map(str::to_owned)
        };
        if let Some(variable) =
            ["PGSERVICE", "PGHOSTADDR"].into_iter().find(|name| environment(name).is_some())
            && url.hosts.is_empty()
            && written.get("host").is_none()
        {
            return Err(format!("{variable} is not supported; put the host in the URL"));
        }
        let port = url.get("port").map_or(Ok(DEFAULT_PORT), Server::port)?;
        let mut servers = Server::list(&pick("host", &url.hosts).unwrap_or_default(), port)?;
        for server in &mut servers {
            server.port = if written.get("port").is_some() { port } else { server.port };
            if server.host.is_empty() {
                server.host = url.get("host").unwrap_or_else(|| local_host(server.port)).to_owned();
            }
        }
        let login = || ["USER", "LOGNAME", "USERNAME"].into_iter().find_map(&environment);
        let user = pick("user", "")
            .or_else(login)
            .ok_or("it names no user; put USER@ before the host, or set PGUSER")?;
        Ok(Self {
            schema: "public".into(),
            on_bad_value: OnBadValue::default(),
            database: pick("dbname", &url.path).unwrap_or_else(|| user.clone()),
            security: Security::of(&url)?,
            servers,
            user,
            url,
        })
    }

    pub(super) fn check_schema(&self) -> Result<(), Fault> {
        if (1..=NAME_LIMIT).contains(&self.schema.len()) && !self.schema.contains('\0') {
            return Ok(());
        }
        Err(Fault::refused(format_args!("a schema's name has 1 to {NAME_LIMIT} bytes"))
            .advise(Remedy::OtherSchema))
    }

    /// The file is read at each connection, so a changed password needs no restart.
    pub(super) fn password(&self, server: &Server) -> Result<Option<String>, Fault> {
        if let Some(password) = self.url.get("password") {
            return Ok(Some(password.to_owned()));
        }
        let path = self.url.get("passfile").map(PathBuf::from).or_else(|| in_home(".pgpass"));
        let Some((text, path)) = path.and_then(|path| Some((std::fs::read(&path).ok()?, path)))
        else {
            return Ok(None);
        };
        let host = if server.host.starts_with('/') { "localhost" } else { &server.host };
        let found = [server.host.as_str(), host].into_iter().find_map(|host| {
            let wanted = [host, &server.port.to_string(), &self.database, &self.user];
            String::from_utf8_lossy(&text).lines().find_map(|line| password_in(line, wanted))
        });
        if found.is_some() && is_open_to_others(&path) {
            let path = path.display();
            let remedy = Remedy::Other(format!("run `chmod 600 {path}`").into());
            return Err(Fault::refused(format_args!("others have access to {path}")).advise(remedy));
        }
        Ok(found)
    }
}

fn local_host(port: u16) -> &'static str {
    let has_socket = |folder: &&str| Path::new(folder).join(format!(".s.PGSQL.{port}")).exists();
    SOCKET_FOLDERS.into_iter().find(has_socket).unwrap_or("localhost")
}

/// The path of a file under the home folder, if it is there.
pub(super) fn in_home(name: &str) -> Option<PathBuf> {
    std::env::home_dir().map(|home| home.join(name)).filter(|path| path.exists())
}

#[cfg(unix)]
fn is_open_to_others(path: &Path) -> bool {
    use std::os::unix::fs::PermissionsExt;
    path.metadata().is_ok_and(|metadata| metadata.permissions().mode() & 0o077 != 0)
}

#[cfg(not(unix))]
fn is_open_to_others(_: &Path) -> bool {
    false
}

/// A line is `host:port:database:user:password`, where `*` matches anything and a backslash escapes.
fn password_in(line: &str, wanted: [&str; 4]) -> Option<String> {
    let mut rest = line.chars();
    let mut next_field = || {
        let (is_any, mut field) = (rest.as_str().starts_with("*:"), String::new());
        while let Some(character) = rest.next().filter(|&character| character != ':') {
            field.push(if character == '\\' { rest.next().unwrap_or('\\') } else { character });
        }
        (is_any, field)
    };
    let matches = wanted.into_iter().all(|wanted| {
        let (is_any, field) = next_field();
        is_any || field == wanted
    });
    matches.then(|| next_field().1)
}

impl fmt::Display for PostgresAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let servers: Vec<_> =
            self.servers.iter().map(|server| server.to_string().replace('/', "%2F")).collect();
        write!(f, "postgres://{}@{}/{}", self.user, servers.join(","), self.database)?;
        if self.schema == "public" { Ok(()) } else { write!(f, " (schema {:?})", self.schema) }
    }
}

impl fmt::Debug for PostgresAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PostgresAddress").field(&self.to_string()).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn variables_fill_in_what_the_url_lacks() {
        let variables =
            [("PGHOST", "env"), ("PGPORT", "7"), ("PGUSER", "eu"), ("PGDATABASE", "edb")];
        let environment =
            |name: &str| variables.iter().find(|pair| pair.0 == name).map(|pair| pair.1.to_owned());
        for (url, expected) in [
            ("postgres://", "postgres://eu@env:7/edb"),
            ("postgresql://u%40x:p@h/d%20b", "postgres://u@x@h:7/d b"),
            ("postgres://a:1,[::1]:2,b/d", "postgres://eu@a:1,[::1]:2,b:7/d"),
            ("postgres://:9", "postgres://eu@env:9/edb"),
            (
                "postgres://h:1/d?host=/run/pg&port=2&dbname=e&user=v",
                "postgres://v@%2Frun%2Fpg:2/e",
            ),
        ] {
            assert_eq!(PostgresAddress::parse_in(url, environment).unwrap().to_string(), expected);
        }
    }

    #[test]
    fn password_lines_have_wildcards_and_escapes() {
        for (line, expected) in [
            ("h:1:d:u:word", Some("word")),
            (r"*:*:*:u:a\:b\\c", Some(r"a:b\c")),
            (r"\*:1:d:u:word", None),
            ("h:2:d:u:word", None),
            ("#h:1:d:u:word", None),
            ("", None),
        ] {
            assert_eq!(password_in(line, ["h", "1", "d", "u"]).as_deref(), expected, "{line}");
        }
    }
}
