//! Server URLs. They may list several hosts, which general URL parsers refuse. No error quotes any part of one.

use std::collections::BTreeMap;
use std::fmt;

/// One host of a URL.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Server {
    pub(crate) host: String,
    pub(crate) port: u16,
}

impl Server {
    /// Parses `host`, `host:port` and `[address]:port`, separated by commas.
    pub(crate) fn list(text: &str, default_port: u16) -> Result<Vec<Self>, String> {
        let parse = |text: &str| {
            let (host, port) = match text.strip_prefix('[').and_then(|text| text.split_once(']')) {
                Some((host, port)) => (host, port.strip_prefix(':').unwrap_or(port)),
                None if text.parse::<std::net::Ipv6Addr>().is_ok() => (text, ""),
                None => text.split_once(':').unwrap_or((text, "")),
            };
            let port = if port.is_empty() { default_port } else { Self::port(port)? };
            Ok(Self { host: decoded(host)?, port })
        };
        text.split(',').map(parse).collect()
    }

    pub(crate) fn port(text: &str) -> Result<u16, String> {
        text.parse().map_err(|_| "its port is not a number up to 65535; write HOST:PORT".to_owned())
    }
}

impl fmt::Display for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

/// A parsed URL. It has no `Debug`, since it holds passwords.
#[derive(Clone)]
pub(crate) struct Url {
    #[cfg_attr(
        not(feature = "nats"),
        expect(dead_code, reason = "only NATS has a scheme for TLS")
    )]
    pub(crate) scheme: String,
    /// As written, for [`Server::list`].
    pub(crate) hosts: String,
    pub(crate) path: String,
    settings: BTreeMap<&'static str, String>,
}

impl Url {
    /// `known` names each parameter that the URL may have, with the environment variable that stands in for it.
    /// The part before `@` gives `user` and `password`.
    pub(crate) fn parse(
        text: &str,
        known: &[(&'static str, &str)],
        environment: impl Fn(&str) -> Option<String>,
    ) -> Result<Self, String> {
        let (scheme, rest) = text
            .trim()
            .split_once("://")
            .filter(|(scheme, _)| scheme.bytes().all(|byte| byte.is_ascii_alphabetic()))
            .ok_or("its URL lacks the :// after the scheme")?;
        let (authority, rest) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
        // Otherwise a piece of the password would be taken for a host or a name, and shown.
        if rest.contains('@') {
            return Err("its URL has an @ after a / or ?; in a name or password, write those three as %40, %2F and %3F".into());
        }
        let (credentials, hosts) = authority.rsplit_once('@').unwrap_or(("", authority));
        let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
        let (path, query) = rest.split_once('?').unwrap_or((rest, ""));

        let mut settings: BTreeMap<_, _> = known
            .iter()
            .filter_map(|&(name, variable)| Some((name, environment(variable)?)))
            .collect();
        let pairs = query.split('&').filter(|pair| !pair.is_empty());
        let pairs = pairs.map(|pair| pair.split_once('=').unwrap_or(("", "")));
        let credentials = [("user", user), ("password", password)];
        for (name, value) in
            credentials.into_iter().filter(|(_, value)| !value.is_empty()).chain(pairs)
        {
            let Some(&(name, _)) = known.iter().find(|(known, _)| *known == name) else {
                let names: Vec<_> = known.iter().map(|&(name, _)| name).collect();
                return Err(format!(
                    "its URL has an unknown parameter; use only {}",
                    names.join(", ")
                ));
            };
            if !value.is_empty() {
                settings.insert(name, decoded(value)?);
            }
        }
        Ok(Self {
            scheme: scheme.to_ascii_lowercase(),
            hosts: hosts.to_owned(),
            path: decoded(path.strip_prefix('/').unwrap_or(path))?,
            settings,
        })
    }

    pub(crate) fn environment(variable: &str) -> Option<String> {
        std::env::var(variable).ok().filter(|value| !value.is_empty())
    }

    pub(crate) fn get(&self, name: &str) -> Option<&str> {
        self.settings.get(name).map(String::as_str)
    }
}

fn decoded(text: &str) -> Result<String, String> {
    let decoded = percent_encoding::percent_decode_str(text).decode_utf8();
    decoded
        .map(Into::into)
        .map_err(|_| "its URL is not UTF-8 once decoded; write a % as %25".into())
}
