//! Connecting to PostgreSQL as libpq does, and living with the server's limits.

use std::path::Path;

use mvcc_log_replicate::ErrorKind::Refused;
use mvcc_log_servers::sinks::Sink;
use mvcc_log_servers::{Postgres, free_port, make_certificates, openssl};
use mvcc_log_testkit::case;
use mvcc_log_testkit::sources::Written;

use crate::common::Run;

const TLS: &str = "ssl = on\nssl_cert_file = 'server.pem'\nssl_key_file = 'server.key'\n";

fn replicate(url: &str) -> Run {
    Run::new(&case("shop", "portable").db(), url)
}

/// `DATA` in the query stands for the server's data folder.
fn with_query(server: &Postgres, query: &str) -> Run {
    let query = query.replace("DATA", server.data().to_str().unwrap());
    replicate(&format!("{}?{query}", Postgres::url_at(server.port)))
}

/// For each connection that the server's log shows, whether it had TLS.
fn connections(server: &Postgres) -> Vec<bool> {
    let log = std::fs::read_to_string(server.data().with_file_name("server.log")).unwrap();
    let admitted = log.lines().filter(|line| line.contains("connection authorized"));
    admitted.map(|line| line.contains("SSL enabled")).collect()
}

/// Replaces the server's certificate with one for a new key. Without extensions it is of version 1.
fn certify(data: &Path, key: &str, extensions: &str) {
    make_certificates(data);
    openssl(
        data,
        &format!(
            "req -new -nodes -newkey {key} -subj /CN=server -keyout server.key -out server.csr {extensions}"
        ),
    );
    openssl(
        data,
        "x509 -req -in server.csr -CA ca.pem -CAkey ca.key -copy_extensions copy -out server.pem",
    );
}

#[test]
#[ignore = "needs a server"]
fn the_default_mode_never_takes_plain_text_from_a_server_with_tls() {
    let (p521, named) =
        ("ec -pkeyopt ec_paramgen_curve:P-521", "-addext subjectAltName=IP:127.0.0.1");
    let (verified, older) =
        ("sslmode=verify-full&sslrootcert=DATA/ca.pem", "ssl_max_protocol_version=TLSv1.2");
    for (key, extensions, working, refused) in [
        ("rsa:2048", "", &["", older][..], &[][..]),
        (p521, named, &["", verified], &[]),
        ("ed448", named, &[], &[""]),
    ] {
        let settings = format!("{TLS}log_connections = on").leak();
        let server = Postgres::start_with(|data| {
            certify(data, key, extensions);
            settings
        });
        working.iter().for_each(|query| drop(with_query(&server, query).ok()));
        refused
            .iter()
            .for_each(|query| drop(with_query(&server, query).fails(Refused, "sslmode=disable")));
        assert_eq!(connections(&server), vec![true; working.len()], "{key}");
    }
}

#[test]
#[ignore = "needs a server"]
fn a_revoked_certificate_and_an_old_protocol_are_refused() {
    let settings = format!("{TLS}ssl_max_protocol_version = 'TLSv1.2'").leak();
    let server = Postgres::start_with(|data| {
        make_certificates(data);
        let authority = "[ca]\ndefault_ca = own\n[own]\ndatabase = index\ncrlnumber = number\ndefault_md = sha256\n\
                         default_crl_days = 2\ncertificate = ca.pem\nprivate_key = ca.key\ncrl_extensions = more\n\
                         [more]\nauthorityKeyIdentifier = keyid\n";
        for (name, text) in [("ca.conf", authority), ("index", ""), ("number", "01\n")] {
            std::fs::write(data.join(name), text).unwrap();
        }
        for step in ["-gencrl -out empty.crl", "-revoke server.pem", "-gencrl -out revoked.crl"] {
            openssl(data, &format!("ca -config ca.conf {step}"));
        }
        settings
    });
    for mode in ["require", "verify-ca", "verify-full"] {
        let with_list = |list| {
            with_query(
                &server,
                &format!("sslmode={mode}&sslrootcert=DATA/ca.pem&sslcrl=DATA/{list}"),
            )
        };
        with_list("empty.crl").ok();
        with_list("revoked.crl").fails(Refused, "Revoked");
        with_list("none.crl").fails(Refused, "none.crl");
    }
    with_query(&server, "sslcrl=DATA/revoked.crl").fails(Refused, "PGSSLCRL");
    with_query(&server, "ssl_min_protocol_version=TLSv1.3").fails(Refused, "TLS");
    if server.sql("SHOW server_version_num").parse::<u32>().unwrap() >= 170_000 {
        with_query(&server, "sslmode=require&sslnegotiation=direct").ok();
    }
}

#[test]
#[ignore = "needs a server"]
fn libpqs_parameters_are_honoured() {
    let server = Postgres::start();
    let (port, closed) = (server.port, free_port());
    for url in [
        format!("postgres://admin@/postgres?host=127.0.0.1,127.0.0.1&port={closed},{port}"),
        format!("postgres://admin@:{port}/postgres?hostaddr=127.0.0.1"),
        format!("postgres://admin@localhost:{port}/postgres?hostaddr=127.0.0.1"),
    ] {
        replicate(&url).ok();
    }
    with_query(&server, "keepalives=1&keepalives_idle=5&keepalives_interval=2&keepalives_count=3&tcp_user_timeout=9000").ok();
    with_query(&server, "gssencmode=disable&sslnegotiation=postgres&application_name=it%27s%5C")
        .ok();
}

#[test]
#[ignore = "needs a server"]
fn a_long_statement_outlasts_the_servers_limits() {
    let (server, source) = (Postgres::start(), Written::by("CREATE TABLE t(x INT)\n"));
    let roles = [("unwatched", "SET track_activities = off"), ("single", "CONNECTION LIMIT 1")];
    let replicate = |role: &str| {
        let url = Postgres::url_at(server.port).replace("admin", role);
        Run::new(&source.engine.db, &url).schema(role)
    };
    for (role, limit) in roles {
        server.sql(&format!("CREATE ROLE {role} LOGIN; CREATE SCHEMA AUTHORIZATION {role}"));
        replicate(role).ok();
        server.sql(&format!(
            "CREATE FUNCTION {role}.slow() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(18); RETURN NULL; END';
             CREATE TRIGGER slow AFTER INSERT ON {role}.t FOR EACH ROW EXECUTE FUNCTION {role}.slow();
             ALTER ROLE {role} {limit};
             DO $$ DECLARE timeout text; BEGIN
                 FOR timeout IN SELECT name FROM pg_settings WHERE name IN ('statement_timeout', 'transaction_timeout') LOOP
                     EXECUTE format('ALTER ROLE {role} SET %I = 5000', timeout);
                 END LOOP;
             END $$"
        ));
    }
    source.engine.run("INSERT INTO t VALUES(1)\n");
    for run in roles.map(|(role, _)| replicate(role).spawn()) {
        run.wait().ok();
    }
    assert_eq!(server.sql("SELECT * FROM unwatched.t, single.t"), "1|1|1|1");
}
