//! Azure's emulator, which `MVCC_LOG_AZURITE` names.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;

use crate::application::{Application, CHECKPOINT, STOCK, Site, TABLE, inserts};
use crate::common::eventually;

/// Starts an emulator on loopback, with PORT in its options replaced.
fn emulator(variable: &str, options: &str, site: &Site) -> (Application, u16) {
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let mut command = Command::new(std::env::var_os(variable).expect(variable));
    command
        .args(options.replace("PORT", &port.to_string()).split(' '))
        .current_dir(site.folder.path());
    let emulator = Application::start(command.env("AZURITE_ACCOUNTS", "test:dGVzdA=="));
    eventually("the emulator", || TcpStream::connect(("127.0.0.1", port)).is_ok());
    (emulator, port)
}

/// A backup, a standby that takes over, a prefix, a prune, and a copy to a folder.
fn works_as_an_archive(site: &Site) {
    let mut primary = site.start_with(&["--standby", "--durable", "--lease", "3s"]);
    primary.run(&format!("{TABLE}{}{CHECKPOINT}", inserts(1..=5)));
    let second = site.twin();
    let mut standby = second.start_with(&["--standby"]);
    standby.awaits("standing by");
    primary.run("INSERT INTO t VALUES(6, randomblob(20000000))\n");
    drop(primary);
    standby.run(&format!("{CHECKPOINT}{}", inserts([7])));
    standby.finish();
    assert_eq!(second.assert_whole().tables["t"].len(), 7);
    site.ours(&["archive", "list"])
        .arg(site.archive.parent().unwrap())
        .ok()
        .prints("fleet/app: up to commit");
    site.reading(&["archive", "prune"]).ok();
    let copy = Site::new(STOCK);
    site.reading(&["archive", "copy"]).arg(&copy.archive).ok();
    copy.restore(&[]).engine.contents().assert_is(&second.engine.contents(), "the copy");
}

#[test]
#[ignore = "needs the engine and Azurite"]
fn azure() {
    let mut site = Site { archive: "az://box/fleet/app".into(), ..Site::new(STOCK) };
    let options =
        "--blobHost 127.0.0.1 --blobPort PORT --disableTelemetry --inMemoryPersistence --silent";
    let (_emulator, port) = emulator("MVCC_LOG_AZURITE", options, &site);
    // The signature of this very request, under the account's key.
    let signed =
        "PUT\n\n\n\n\n\n\n\n\n\n\n\nx-ms-version:2021-08-06\n/test/test/box\nrestype:container";
    let sign = format!("printf '{signed}' | openssl dgst -sha256 -hmac test -binary | base64");
    let signature =
        String::from_utf8(Command::new("sh").args(["-c", &sign]).output().unwrap().stdout).unwrap();
    let (mut stream, mut answer) =
        (TcpStream::connect(("127.0.0.1", port)).unwrap(), String::new());
    let headers = format!(
        "Host: 127.0.0.1\r\nx-ms-version: 2021-08-06\r\nAuthorization: SharedKey test:{}",
        signature.trim()
    );
    write!(stream, "PUT /test/box?restype=container HTTP/1.0\r\n{headers}\r\n\r\n").unwrap();
    stream.read_to_string(&mut answer).unwrap();
    assert!(answer.contains(" 201 "), "{answer}");
    let connection =
        format!("AccountName=test;AccountKey=dGVzdA==;BlobEndpoint=http://127.0.0.1:{port}/test");
    site.variables = vec![("AZURE_STORAGE_CONNECTION_STRING".into(), connection)];
    works_as_an_archive(&site);
}
