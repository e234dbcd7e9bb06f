//! Where the database is, by libpq's rules for URLs, variables and the password file.

use std::fmt;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use super::layout::NAME_LIMIT;
use super::parameters::{self, PARAMETERS, in_home};
use super::tls::Security;
use super::types::{ColumnTypes, Mapping};
use crate::Remedy;
use crate::error::Fault;
use crate::net::{Server, Url};

const DEFAULT_PORT: u16 = 5432;
const SOCKET_FOLDERS: [&str; 2] = ["/var/run/postgresql", "/tmp"];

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
    /// The columns' types, [as stored](ColumnTypes::stored) by default. A replica that has others is converted as a
    /// whole, with a snapshot.
    pub types: ColumnTypes,

    /// Whether the source's indexes are copied. `None` keeps an existing replica's choice; a new one has none.
    pub indexes: Option<bool>,
    pub(super) url: Url,
    pub(super) servers: Vec<Endpoint>,
    pub(super) user: String,
    pub(super) database: String,
    pub(super) security: Security,
}

/// A server, and the `hostaddr` that is used instead of looking up its name.
#[derive(Clone)]
pub(super) struct Endpoint {
    pub(super) server: Server,
    pub(super) address: Option<IpAddr>,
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
        parameters::check(&url)?;
        let hosts = pick("host", &url.hosts).unwrap_or_default();
        let servers = endpoints(&hosts, &url, written.get("port").is_some())?;
        let login = || ["USER", "LOGNAME", "USERNAME"].into_iter().find_map(&environment);
        let user = pick("user", "")
            .or_else(login)
            .ok_or("it names no user; put USER@ before the host, or set PGUSER")?;
        Ok(Self {
            schema: "public".into(),
            on_bad_value: OnBadValue::default(),
            types: ColumnTypes::stored(),

            indexes: None,
            database: pick("dbname", &url.path).unwrap_or_else(|| user.clone()),
            security: Security::of(&url)?,
            servers,
            user,
            url,
        })
    }

    /// The mapping to write with, for a replica that has `stored`.
    pub(super) fn mapping(&self, stored: Option<&Mapping>) -> Mapping {
        let Mapping { types, has_indexes } =
            stored.cloned().unwrap_or(Mapping { types: ColumnTypes::native(), has_indexes: false });
        Mapping { types: self.types.over(types), has_indexes: self.indexes.unwrap_or(has_indexes) }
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

/// `host`, `hostaddr` and `port` are lists that go together. One port serves for all hosts.
fn endpoints(hosts: &str, url: &Url, ports_outrank: bool) -> Result<Vec<Endpoint>, String> {
    let list = |name| url.get(name).map_or(Vec::new(), |text| text.split(',').collect());
    let (addresses, ports) = (list("hostaddr"), list("port"));
    let mut hosts: Vec<_> = hosts.split(',').collect();
    if let [no_host] = hosts[..]
        && (no_host.is_empty() || no_host.starts_with(':') && !no_host.starts_with("::"))
    {
        hosts = vec![no_host; addresses.len().max(list("host").len()).max(1)];
    }
    if ![0, hosts.len()].contains(&addresses.len()) || ![0, 1, hosts.len()].contains(&ports.len()) {
        return Err("its lists of host, hostaddr and port differ in length; give one of each for every server".into());
    }
    let endpoint = |(at, host): (usize, &str)| {
        let port = ports.get(at).or(ports.first()).filter(|port| !port.is_empty());
        let port = port.map_or(Ok(DEFAULT_PORT), |port| Server::port(port))?;
        let mut server = Server::list(host, port)?.remove(0);
        server.port = if ports_outrank { port } else { server.port };
        let address = addresses.get(at).filter(|address| !address.is_empty()).copied();
        if server.host.is_empty() {
            let named = list("host").get(at).copied().filter(|host| !host.is_empty());
            server.host = named.or(address).unwrap_or_else(|| local_host(server.port)).to_owned();
        }
        let address = address.map(str::parse).transpose();
        Ok(Endpoint { server, address: address.or(Err("its hostaddr is no IP address"))? })
    };
    hosts.into_iter().enumerate().map(endpoint).collect()
}

fn local_host(port: u16) -> &'static str {
    let has_socket = |folder: &&str| Path::new(folder).join(format!(".s.PGSQL.{port}")).exists();
    SOCKET_FOLDERS.into_iter().find(has_socket).unwrap_or("localhost")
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
            self.servers.iter().map(|end| end.server.to_string().replace('/', "%2F")).collect();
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
            ("postgres:///d?host=a,b,c&port=1,,3", "postgres://eu@a:1,b:5432,c:3/d"),
            ("postgres://a,b/d?hostaddr=127.0.0.1,::1", "postgres://eu@a:7,b:7/d"),
            (
                "postgres://h:1/d?host=/run/pg&port=2&dbname=e&user=v",
                "postgres://v@%2Frun%2Fpg:2/e",
            ),
        ] {
            assert_eq!(PostgresAddress::parse_in(url, environment).unwrap().to_string(), expected);
        }
    }

    #[test]
    fn a_demand_that_cannot_be_met_is_refused_by_name() {
        for (variable, value, named) in [
            ("PGREQUIREAUTH", "scram-sha-256", "require_auth"),
            ("PGGSSENCMODE", "require", "gssencmode"),
            ("PGREQUIREPEER", "postgres", "requirepeer"),
            ("PGSSLCRLDIR", "lists", "sslcrldir"),
            ("PGSSLCERTMODE", "require", "sslcertmode"),
            ("PGSERVICE", "reports", "service"),
            ("PGSSLMINPROTOCOLVERSION", "TLSv2", "ssl_min_protocol_version"),
            ("PGSSLNEGOTIATION", "direct", "sslnegotiation"),
            ("PGCONNECT_TIMEOUT", "soon", "connect_timeout"),
            ("PGPORT", "1,2", "port"),
        ] {
            let environment = |name: &str| (name == variable).then(|| value.to_owned());
            let refusal = PostgresAddress::parse_in("postgres://u@h/d", environment).unwrap_err();
            assert!(refusal.contains(named), "{variable}: {refusal}");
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
