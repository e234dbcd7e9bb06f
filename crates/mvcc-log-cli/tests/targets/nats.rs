//! The flags and variables of a NATS target.

use std::path::Path;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;
use mvcc_log_servers::sinks::Sink;
use mvcc_log_servers::{Nats, make_certificates};
use mvcc_log_testkit::case;
use nkeys::KeyPair;
use serde_json::{Value, json};

use crate::common::mvcc_log;
use crate::driven::Driven;

#[test]
#[ignore = "needs a server"]
fn flags_shape_the_events_and_advice_names_them() {
    let (server, source) = (Nats::start(), mvcc_log_testkit::synthetic::Growing::shop(4));
    let (db, options) = (&source.db, ["--format", "debezium", "--int-strings", "--schemas"]);
    server.replicate(db, "S").args(&options).ok();
    source.grow_to(8);
    server.replicate(db, "S").fails(1, &options.join(" "));
    server.replicate(db, "S").args(&options).ok();
    server.assert_events("S", |part| {
        mvcc_log!["changes", db].args(&options).args(&part.flags()).ok().text().into()
    });
    server.replicate(&case("checkpoint", "portable").db(), "S").fails(5, "--source-name");
    server.replicate(db, "D").args(&["--replicas", "3"]).fails(1, "--replicas");
}

#[test]
#[ignore = "needs a server"]
fn tls_and_credentials_come_from_the_url_or_the_environment() {
    let run = |server: &Nats, start: &str, variables: &[(&str, &str)]| {
        let mut command = mvcc_log![
            "replicate",
            case("shop", "portable").db(),
            format!("{start}127.0.0.1:{}/S", server.port)
        ];
        command.0.current_dir(server.folder()).envs(variables.iter().copied());
        let outcome = command.run();
        assert!(!outcome.stderr.contains("s3"), "{}", outcome.stderr);
        outcome
    };
    let refusal = "check the URL, the credentials and the TLS settings";
    let secured = Nats::start_with(|folder| {
        make_certificates(folder);
        "tls { cert_file: server.pem, key_file: server.key, ca_file: ca.pem, verify: true }\nauthorization { user: u, password: \"s3@cret\" }".into()
    });
    let [ca, certificate, key] =
        [("NATS_CA", "ca.pem"), ("NATS_CERT", "client.pem"), ("NATS_KEY", "client.key")];
    run(&secured, "tls://u:s3%40cret@", &[ca, certificate, key]).exits(0);
    run(
        &secured,
        "nats://",
        &[ca, certificate, key, ("NATS_USER", "u"), ("NATS_PASSWORD", "s3@cret")],
    )
    .exits(0);
    run(&secured, "tls://u:s3wrong@", &[ca, certificate, key]).exits(1).says(refusal);
    run(&secured, "tls://u:s3%40cret@", &[("NATS_CA", "other-ca.pem"), certificate, key])
        .exits(1)
        .says(refusal);
    run(&secured, "tls://u:s3%40cret@", &[ca]).exits(1);

    let with_token = Nats::start_with(|_| "authorization { token: s3token }".into());
    run(&with_token, "nats://s3token@", &[]).exits(0);
    run(&with_token, "nats://", &[("NATS_TOKEN", "s3token")]).exits(0);
    run(&with_token, "tls://s3token@", &[]).exits(1);
    run(&with_token, "nats://", &[("NATS_CREDS", "s3 in place of a path")])
        .exits(1)
        .says("creds file");

    let user = KeyPair::new_user();
    let with_nkey = Nats::start_with(|folder| {
        std::fs::write(folder.join("user.nk"), user.seed().unwrap() + "\n").unwrap();
        format!("authorization {{ users: [{{ nkey: {} }}] }}", user.public_key())
    });
    run(&with_nkey, "nats://", &[("NATS_NKEY", "user.nk")]).exits(0);
    run(&with_nkey, "nats://", &[]).exits(1).says(refusal);

    let with_creds = Nats::start_with(|folder| operator_settings(folder, &user));
    run(&with_creds, "nats://", &[("NATS_CREDS", "user.creds")]).exits(0);
    run(&with_creds, "nats://", &[]).exits(1).says(refusal);
}

/// Settings for a server that admits this user by JWT, whose credentials go into `user.creds`.
fn operator_settings(folder: &Path, user: &KeyPair) -> String {
    let jwt = |issuer: &KeyPair, subject: &KeyPair, mut claims: Value| {
        claims["version"] = json!(2);
        let body =
            json!({ "iss": issuer.public_key(), "sub": subject.public_key(), "nats": claims });
        let signed = [json!({ "typ": "JWT", "alg": "ed25519-nkey" }), body]
            .map(|part| BASE64.encode(part.to_string()))
            .join(".");
        format!("{signed}.{}", BASE64.encode(issuer.sign(signed.as_bytes()).unwrap()))
    };
    let (operator, system, account) =
        (KeyPair::new_operator(), KeyPair::new_account(), KeyPair::new_account());
    let token =
        jwt(&account, user, json!({ "type": "user", "subs": -1, "data": -1, "payload": -1 }));
    let block = |what: &str, text: &str| {
        format!("-----BEGIN {what}-----\n{text}\n------END {what}------\n\n")
    };
    std::fs::write(
        folder.join("user.creds"),
        block("NATS USER JWT", &token) + &block("USER NKEY SEED", &user.seed().unwrap()),
    )
    .unwrap();
    let limits = json!({ "subs": -1, "data": -1, "payload": -1, "conn": -1, "disk_storage": -1, "streams": -1 });
    format!(
        "operator: {:?}\nsystem_account: {system_key}\nresolver: MEMORY\nresolver_preload {{ {system_key}: {:?}, {}: {:?} }}",
        jwt(&operator, &operator, json!({ "type": "operator" })),
        jwt(&operator, &system, json!({ "type": "account" })),
        account.public_key(),
        jwt(&operator, &account, json!({ "type": "account", "limits": limits })),
        system_key = system.public_key(),
    )
}
