//! Connecting to PostgreSQL as libpq does, and living with the server's limits.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use mvcc_log_testkit::case;

use crate::common::{Invocation, mvcc_log};
use crate::servers::{Postgres, free_port, make_certificates, openssl};
use crate::sinks::Sink;
use crate::sources::Written;

const TLS: &str = "ssl = on\nssl_cert_file = 'server.pem'\nssl_key_file = 'server.key'\n";

fn replicate(server: &Postgres, url: &str, variables: &[(&str, &str)]) -> Invocation {
    let mut command = mvcc_log!["replicate", case("shop", "portable").db(), url];
    let data = server.data();
    command.0.current_dir(&data).env("HOME", &data).envs(variables.iter().copied());
    command
}

fn with_query(server: &Postgres, query: &str) -> Invocation {
    replicate(server, &format!("{}?{query}", Postgres::url_at(server.port)), &[])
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
        ("sslmode=verify-full&sslrootcert=ca.pem", "ssl_max_protocol_version=TLSv1.2");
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
            .for_each(|query| drop(with_query(&server, query).fails(1, "sslmode=disable")));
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
    let url = Postgres::url_at(server.port);
    for mode in ["require", "verify-ca", "verify-full"] {
        let url = format!("{url}?sslmode={mode}&sslrootcert=ca.pem");
        replicate(&server, &url, &[("PGSSLCRL", "empty.crl")]).ok();
        replicate(&server, &url, &[("PGSSLCRL", "revoked.crl")]).fails(1, "Revoked");
        replicate(&server, &url, &[("PGSSLCRL", "none.crl")]).fails(1, "none.crl");
    }
    replicate(&server, &url, &[("PGSSLCRL", "revoked.crl")]).fails(1, "PGSSLCRL");
    with_query(&server, "ssl_min_protocol_version=TLSv1.3").fails(1, "TLS");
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
        replicate(&server, &url, &[]).ok();
    }
    with_query(&server, "keepalives=1&keepalives_idle=5&keepalives_interval=2&keepalives_count=3&tcp_user_timeout=9000").ok();
    with_query(&server, "gssencmode=disable&sslnegotiation=postgres&application_name=it%27s%5C")
        .ok();
    let url = Postgres::url_at(port);
    replicate(&server, &url, &[("PGREQUIRESSL", "1")]).fails(1, "does not support TLS");
    replicate(&server, &url, &[("PGREQUIRESSL", "1"), ("PGSSLMODE", "disable")]).ok();
}

#[test]
#[ignore = "needs a server"]
fn a_long_statement_outlasts_the_servers_limits() {
    let (server, source) = (Postgres::start(), Written::by("CREATE TABLE t(x INT)\n"));
    let roles = [("unwatched", "SET track_activities = off"), ("single", "CONNECTION LIMIT 1")];
    let replicate = |role: &str| {
        let url = Postgres::url_at(server.port).replace("admin", role);
        mvcc_log!["replicate", source.engine.db, url, "--schema", role]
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
    for mut run in roles.map(|(role, _)| replicate(role).spawn()) {
        run.wait().exits(0);
    }
    assert_eq!(server.sql("SELECT * FROM unwatched.t, single.t"), "1|1|1|1");
}

#[test]
#[ignore = "needs a server"]
fn tls_and_passwords_work_as_in_libpq() {
    let server = Postgres::start_with(|data| {
        make_certificates(data);
        let rules = "host all admin 127.0.0.1/32 trust\nhostssl all app 127.0.0.1/32 cert\nhostssl all word 127.0.0.1/32 scram-sha-256\n";
        std::fs::write(data.join("pg_hba.conf"), rules).unwrap();
        "ssl = on\nssl_cert_file = 'server.pem'\nssl_key_file = 'server.key'\nssl_ca_file = 'ca.pem'"
    });
    server.sql("CREATE ROLE app LOGIN SUPERUSER; CREATE ROLE word LOGIN PASSWORD 's3:cr@t'; CREATE SCHEMA s AUTHORIZATION word");
    let (home, port) = (tempfile::tempdir().unwrap(), server.port);
    let run = |start: &str, query: &str, variables: &[(&str, &str)]| {
        let url = format!("postgresql://{start}:{port}/postgres?{query}");
        let mut command =
            mvcc_log!["replicate", case("shop", "portable").db(), url, "--schema", "s", "--follow"];
        command = command.arg("--until").arg(mvcc_log!["changes", case("shop", "portable").db()].ok().events().pop().unwrap()["position"].as_str().unwrap());
        command
            .0
            .current_dir(server.data())
            .env("HOME", home.path())
            .envs(variables.iter().copied());
        let outcome = command.spawn().wait();
        assert!(!outcome.stderr.contains("s3"), "{}", outcome.stderr);
        outcome
    };
    let (word, full) = ("word:s3%3Acr%40t@127.0.0.1", "sslmode=verify-full&sslrootcert=ca.pem");
    run(word, full, &[]).exits(0);
    run(word, "channel_binding=require", &[]).exits(0);
    run("word@127.0.0.1", "", &[("PGPASSWORD", "s3:cr@t"), ("PGSSLMODE", "require")]).exits(0);
    run("app@127.0.0.1", &format!("{full}&sslcert=client.pem&sslkey=client.key"), &[]).exits(0);
    run("admin@localhost", "sslmode=verify-ca&sslrootcert=ca.pem", &[]).exits(0);
    // None of these is tried again, even by a follower.
    run("admin@localhost", full, &[]).exits(1).says("not valid for name");
    run(word, "sslmode=verify-full&sslrootcert=other-ca.pem", &[]).exits(1).says("certificate");
    run(word, "sslmode=require", &[("PGSSLROOTCERT", "other-ca.pem")]).exits(1).says("certificate");
    run(word, "sslmode=verify-full", &[]).exits(1).says("certificate");
    run(word, "sslmode=disable", &[]).exits(1).says("pg_hba.conf");
    run("word:s3wrong@127.0.0.1", "", &[]).exits(1).says("password authentication failed");
    run("word@127.0.0.1", "", &[]).exits(1).says("password");

    let file = home.path().join(".pgpass");
    std::fs::write(&file, format!("127.0.0.1:{port}:*:word:s3\\:cr@t\n")).unwrap();
    for (mode, code) in [(0o644, 1), (0o600, 0)] {
        std::fs::set_permissions(&file, PermissionsExt::from_mode(mode)).unwrap();
        run("word@127.0.0.1", full, &[]).exits(code);
    }
}
