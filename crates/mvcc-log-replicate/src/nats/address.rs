//! The stream's address and credentials. The environment variables are those of the `nats` command.

use std::fmt;

use async_nats::ConnectOptions;
use mvcc_log_cdc::JsonOptions;

use crate::error::Fault;
use crate::net::{Server, Url};

pub(super) const DEFAULT_PORT: u16 = 4222;
/// The server allows 255 bytes, and the bookmark's stream has a longer name.
const NAME_LIMIT: usize = 200;
const PARAMETERS: &[(&str, &str)] = &[
    ("user", "NATS_USER"),
    ("password", "NATS_PASSWORD"),
    ("token", "NATS_TOKEN"),
    ("creds", "NATS_CREDS"),
    ("nkey", "NATS_NKEY"),
    ("tlsca", "NATS_CA"),
    ("tlscert", "NATS_CERT"),
    ("tlskey", "NATS_KEY"),
    ("tlsfirst", "NATS_TLSFIRST"),
];

/// A NATS JetStream stream, from [`Address::parse`](crate::Address::parse).
#[derive(Clone)]
pub struct NatsAddress {
    /// How events are written. A stream keeps the options that it began with.
    pub events: JsonOptions,
    /// How many servers keep the stream, if it has to be created. By default 3 in a cluster, and else 1.
    pub replicas: Option<u8>,
    pub(super) servers: Vec<Server>,
    pub(super) stream: String,
    url: Url,
}

impl NatsAddress {
    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        let url = Url::parse(text, PARAMETERS, Url::environment)?;
        let servers = Server::list(&url.hosts, DEFAULT_PORT)?;
        if url.path.is_empty() || servers.iter().any(|server| server.host.is_empty()) {
            return Err("its URL lacks a host or a stream; write nats://HOST:PORT/STREAM".into());
        }
        let is_forbidden = |character: char| {
            character.is_whitespace() || character.is_control() || r".*>/\".contains(character)
        };
        if url.path.len() > NAME_LIMIT || url.path.contains(is_forbidden) {
            return Err(format!(
                r"a stream's name has at most {NAME_LIMIT} bytes, and no space or any of . * > / \; choose another"
            ));
        }
        if url.get("tlsfirst").is_some_and(|value| !["true", "false"].contains(&value)) {
            return Err("tlsfirst is true or false".into());
        }
        Ok(Self {
            events: JsonOptions::default(),
            replicas: None,
            servers,
            stream: url.path.clone(),
            url,
        })
    }

    /// Files are read at each connection, so renewed credentials need no restart.
    pub(super) fn connect_options(&self) -> Result<ConnectOptions, Fault> {
        let url = &self.url;
        // A secret may have been given in place of its file, so the path is not shown.
        let unusable = |name: &str, cause: &dyn fmt::Display| {
            Fault::refused(format_args!("cannot use the {name} file: {cause}"))
                .advise("give the path of a valid one")
        };
        let read = |name| {
            url.get(name)
                .map(std::fs::read_to_string)
                .transpose()
                .map_err(|cause| unusable(name, &cause))
        };
        let mut options = ConnectOptions::new().name("mvcc-log");
        options = match (url.get("user"), url.get("password"), url.get("token")) {
            (Some(user), Some(password), _) => {
                options.user_and_password(user.into(), password.into())
            }
            (Some(token), None, _) | (None, _, Some(token)) => options.token(token.into()),
            _ => options,
        };
        if let Some(text) = read("creds")? {
            options =
                options.credentials(&text).map_err(|_| unusable("creds", &"no JWT and seed"))?;
        }
        if let Some(text) = read("nkey")? {
            let seed = text.lines().map(str::trim).find(|line| line.starts_with("SU"));
            options = options.nkey(seed.ok_or_else(|| unusable("nkey", &"no user's seed"))?.into());
        }
        for name in ["tlsca", "tlscert", "tlskey"] {
            if read(name)?.is_some_and(|text| !text.contains("-----BEGIN")) {
                return Err(unusable(name, &"it is not PEM"));
            }
        }
        if let Some(path) = url.get("tlsca") {
            options = options.add_root_certificates(path.into());
        }
        match (url.get("tlscert"), url.get("tlskey")) {
            (Some(certificate), Some(key)) => {
                options = options.add_client_certificate(certificate.into(), key.into())
            }
            (None, None) => {}
            _ => {
                return Err(Fault::refused("a client certificate and its key go together")
                    .advise("set NATS_CERT and NATS_KEY"));
            }
        }
        if url.get("tlsfirst") == Some("true") {
            return Ok(options.tls_first());
        }
        Ok(options.require_tls(self.requires_tls()))
    }

    fn requires_tls(&self) -> bool {
        self.url.scheme == "tls" || self.url.get("tlsca").or(self.url.get("tlscert")).is_some()
    }

    /// Whether it uses TLS, and leaves open whether the handshake comes before the server's greeting.
    pub(super) fn may_need_tls_first(&self) -> bool {
        self.requires_tls() && self.url.get("tlsfirst").is_none()
    }
}

impl fmt::Display for NatsAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let servers: Vec<_> = self.servers.iter().map(Server::to_string).collect();
        write!(f, "{}://{}/{}", self.url.scheme, servers.join(","), self.stream)
    }
}

impl fmt::Debug for NatsAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("NatsAddress").field(&self.to_string()).finish()
    }
}
