//! The flags and variables of a PostgreSQL target, and what `serve` does with one.

use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;

use mvcc_log_servers::sinks::Sink;
use mvcc_log_servers::{Postgres, make_certificates};
use mvcc_log_testkit::case;
use mvcc_log_testkit::proxy::Proxy;
use mvcc_log_testkit::sources::Written;

use crate::common::service::{LISTEN, Service};
use crate::common::{eventually, mvcc_log};
use crate::driven::Driven;

const SALES: &str = "CREATE TABLE sales(id INTEGER PRIMARY KEY, at DATETIME)
CREATE INDEX by_time ON sales(at)
INSERT INTO sales VALUES(1, '2025-01-02 03:04:05')
";

#[test]
fn a_follower_says_that_it_tries_again() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let url = Postgres::url_at(listener.local_addr().unwrap().port());
    let mut follower =
        mvcc_log!["replicate", case("shop", "portable").db(), url, "--follow"].spawn();
    // Each connection is closed at once.
    for attempt in ["the first attempt", "the second attempt"] {
        eventually(attempt, || listener.accept().is_ok());
    }
    drop(listener);
    follower.stop().says("trying again");
}

#[test]
#[ignore = "needs a server"]
fn flags_choose_types_and_indexes_and_advice_names_them() {
    let (server, source) = (Postgres::start(), Written::by(SALES));
    let (db, url) = (&source.engine.db, server.url(""));
    let replicate = |options: &[&str]| mvcc_log!["replicate", db, url].args(options);
    let copies =
        || server.sql("SELECT count(*) FROM pg_indexes WHERE indexname ~ '^_mvcc_log_index_'");
    replicate(&["--types", "exact", "--indexes"]).ok();
    assert_eq!((server.types("sales"), copies()), ("jsonb; bigint".into(), "1".into()));
    replicate(&["--types", "native", "--no-indexes", "--type", "sales.none=text"])
        .ok()
        .says("sales.none");
    assert_eq!(
        (server.types("sales"), copies()),
        ("timestamp without time zone; bigint".into(), "0".into())
    );
    replicate(&["--type", "sales.at=money"]).fails(2, "unknown");

    source.engine.run("INSERT INTO sales VALUES(2, 'secret')\n");
    assert!(!replicate(&[]).fails(1, "--on-bad-value park").stderr.contains("secret"));
    server.status(db, "public").ok().prints("rowid 2");
    replicate(&["--on-bad-value", "park"]).ok().says("_mvcc_log_parked: 1");
    server.sql("UPDATE sales SET at = now() WHERE id = 1");
    mvcc_log!["diff", db, url].run().exits(1).prints("1 with other values (rowid 1)");
    source.engine.run("ALTER TABLE sales ALTER COLUMN at TO said STRING\n");
    replicate(&[]).fails(1, "wal_checkpoint");

    let with_variables = |variables: &[(&str, &str)]| {
        let mut command = mvcc_log!["status", url];
        command.0.envs(variables.iter().copied());
        command
    };
    with_variables(&[("PGREQUIRESSL", "1")]).fails(1, "does not support TLS");
    with_variables(&[("PGREQUIRESSL", "1"), ("PGSSLMODE", "disable")]).ok();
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
    run(word, full, &[("PGSSLCRL", "none.crl")]).exits(1).says("none.crl");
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

#[test]
#[ignore = "needs a server"]
fn serve_gives_native_types_to_a_new_replica_only_and_lets_go_when_idle() {
    let (server, source) =
        (Postgres::start(), Written::by(&format!("{SALES}INSERT INTO sales(id) VALUES(2)\n")));
    let (folder, url) = (tempfile::tempdir().unwrap(), Postgres::url_at(server.port));
    server.replicate(&source.engine.db, "public").ok();
    let exact = server.types("public.sales");
    let config = format!(
        "{}[[database]]\npath = '{}'\nbackup = 'backup'\n[[database.target]]\nurl = '{url}'\n\
         [[database.target]]\nurl = '{url}'\nschema = '{{name}}'",
        LISTEN,
        source.engine.db.display()
    );
    let service = Service::start(folder.path(), &config, &[]);
    source.engine.run("INSERT INTO sales(id) VALUES(3)\n");
    service.awaits("the rows", || service.metric("rows_total", &[]) == Some(4.0));
    let others = "SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()";
    service.awaits("the connections to close", || server.sql(others) == "0");
    service.stop();
    assert_eq!(server.types("public.sales"), exact);
    assert!(!exact.contains("timestamp") && server.types("app.sales").contains("timestamp"));
    assert_eq!(server.sql("SELECT count(*) FROM public.sales, app.sales AS other"), "9");
}

#[test]
#[ignore = "needs a server"]
fn serve_logs_in_once_for_many_commits_and_again_when_the_server_hangs_up() {
    let (server, source) = (Postgres::start(), Written::by(SALES));
    let (folder, proxy) = (tempfile::tempdir().unwrap(), Proxy::counting(server.port));
    let config = format!(
        "{LISTEN}[[database]]\npath = '{}'\nbackup = 'backup'\ninterval = '10ms'\n[[database.target]]\nurl = '{}'",
        source.engine.db.display(),
        Postgres::url_at(proxy.port)
    );
    let service = Service::start(folder.path(), &config, &[]);
    service.awaits("the table", || server.sql("SELECT to_regclass('sales') IS NOT NULL") == "t");
    let commit = |id: u32| {
        source.engine.run(&format!("INSERT INTO sales(id) VALUES({id})\n"));
        let has_it = format!("SELECT count(*) FROM sales WHERE id = {id}");
        service.awaits("the row", || server.sql(&has_it) == "1");
    };
    (10..30).for_each(commit);
    assert_eq!(proxy.connections(), 1);
    server.sql("SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity WHERE application_name LIKE 'mvcc%'");
    commit(30);
    assert_eq!((proxy.connections(), service.metric("errors_total", &[])), (2, Some(0.0)));
}
