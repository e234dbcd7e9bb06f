//! What people really do. Each works, or says what is wrong and what to do.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::os::unix::process::CommandExt;

use mvcc_log_testkit::{Contents, KEY_128, KEY_256, Model, case, crashed};

use crate::common::{Invocation, execute, mvcc_log};
use mvcc_log_testkit::synthetic::Growing;

fn assert_is_shop(events: &[serde_json::Value]) {
    Model::of(events).contents().assert_is(&case("shop", "portable").expected(), "shop");
}

#[test]
fn an_empty_log_has_no_changes() {
    let source = Growing::shop(0);
    for bytes in [&[][..], &source.bytes[..20], &source.bytes[..56], &[0; 56]] {
        fs::write(&source.log, bytes).unwrap();
        for path in [&source.log, &source.db] {
            assert!(mvcc_log!["changes", path].ok().stdout.is_empty());
            mvcc_log!["verify", path].ok().prints("0 transactions");
            mvcc_log!["inspect", path].ok();
        }
    }
}

#[test]
fn a_missing_log_is_a_warning_and_a_missing_file_an_error() {
    let source = Growing::new(&case("reused", "plain"), 0);
    fs::remove_file(&source.log).unwrap();
    mvcc_log!["changes", source.db, "--snapshot"]
        .ok()
        .says("no log beside the database")
        .prints("nor this");
    assert!(!source.log.exists());
    mvcc_log!["changes", source.log].fails(1, "app.db-log").says("check the path");
    mvcc_log!["status", source.replica].fails(1, "no replica yet");
    mvcc_log!["diff", source.db, source.replica].fails(1, "no replica yet");
    mvcc_log!["replicate", source.db, source.folder.path().join("no/such/replica.db")]
        .fails(1, "folder exists");
    assert!(!source.replica.exists());
}

#[test]
fn a_log_beside_another_database_is_noticed() {
    let source = Growing::shop(0);
    for variant in ["plain", "portable"] {
        fs::write(&source.log, case("checkpoint", variant).log_bytes()).unwrap();
        mvcc_log!["changes", source.db].fails(3, "belong together");
    }
    let used = Growing::new(&case("checkpoint", "plain"), 0);
    fs::write(&used.log, case("keys", "plain").log_bytes()).unwrap();
    mvcc_log!["verify", used.db].fails(3, "belong together");
    fs::write(&used.log, case("concurrent", "plain").log_bytes()).unwrap();
    mvcc_log!["changes", used.db].ok().says("otherwise the log is not this database's");
    fs::write(&used.log, case("checkpoint", "aes256gcm").log_bytes()).unwrap();
    mvcc_log!["changes", used.db].fails(4, "encrypted");
}

#[test]
fn what_is_no_source_is_told_apart() {
    let source = Growing::shop(8);
    execute(&source.replica, "CREATE TABLE t(x)");
    mvcc_log!["changes", source.replica].fails(1, "PRAGMA journal_mode = WAL");
    mvcc_log!["changes", source.folder.path()].fails(1, "not an archive");
    mvcc_log!["replicate", source.db, source.folder.path()].fails(1, "folder");
    mvcc_log!["changes", source.log, "--snapshot"].fails(2, "give the database file");
    mvcc_log!["changes", "-"]
        .with_input(&fs::read(&source.db).unwrap())
        .exits(3)
        .says("a database cannot be read from a pipe");
    fs::write(&source.log, "some text, and enough of it to be longer than the header of a log")
        .unwrap();
    mvcc_log!["changes", source.log].fails(3, "check that this is a Turso database or log");
    mvcc_log![].run().exits(2);
}

#[test]
fn names_and_links_do_not_matter() {
    let source = Growing::shop(8);
    let folder = source.folder.path().join("données d'été [1]");
    fs::create_dir(&folder).unwrap();
    fs::rename(&source.db, folder.join("my app.sqlite")).unwrap();
    fs::rename(&source.log, folder.join("my app.db-log")).unwrap();
    symlink(folder.join("my app.sqlite"), &source.db).unwrap();
    fs::copy(folder.join("my app.db-log"), folder.join("looks like.db")).unwrap();
    for path in [folder.join("my app.sqlite"), source.db.clone(), folder.join("looks like.db")] {
        assert_is_shop(&mvcc_log!["changes", path].ok().events());
    }
    // The second name is taken once the file exists, and SQLite must not read it as a URI.
    for name in ["./file:réplique?.db", "file:réplique?.db"] {
        let mut relative = mvcc_log!["replicate", "my app.sqlite", name];
        relative.0.current_dir(&folder);
        relative.ok();
    }
    Contents::of_sqlite(&folder.join("file:réplique?.db"))
        .assert_is(&case("shop", "portable").expected(), "odd name");
}

#[test]
fn a_read_only_folder_is_read_and_stays_as_it_is() {
    let (folder, case) = (tempfile::tempdir().unwrap(), &crashed()[1]);
    let db = case.copy_to(folder.path());
    // Root ignores permissions, so then another user runs a copy of the binary.
    let binary = folder.path().join("mvcc-log");
    assert!(
        std::process::Command::new("cp")
            .arg(env!("CARGO_BIN_EXE_mvcc-log"))
            .arg(&binary)
            .status()
            .unwrap()
            .success()
    );
    let listing = || {
        fs::read_dir(folder.path())
            .unwrap()
            .map(|entry| entry.unwrap().metadata().unwrap().modified().unwrap())
            .collect::<Vec<_>>()
    };
    let before = listing();
    fs::set_permissions(folder.path(), fs::Permissions::from_mode(0o555)).unwrap();
    let unprivileged = || {
        let mut invocation = Invocation::of(std::process::Command::new(&binary));
        if db.metadata().unwrap().uid() == 0 {
            invocation.0.uid(65534);
        }
        invocation
    };
    Model::of(&unprivileged().args(&["changes", "--snapshot"]).arg(&db).ok().events())
        .contents()
        .assert_is(&case.expected(), case);
    unprivileged()
        .arg("replicate")
        .arg(&db)
        .arg(folder.path().join("replica.db"))
        .fails(1, "can be written");
    unprivileged().arg("convert").arg(&db).arg(folder.path().join("out")).fails(1, "permissions");
    assert_eq!(listing(), before);
    fs::set_permissions(folder.path(), fs::Permissions::from_mode(0o755)).unwrap();
}

#[test]
fn the_source_is_never_a_target() {
    let source = Growing::shop(8);
    symlink(&source.db, &source.replica).unwrap();
    for target in [&source.db, &source.log, &source.replica, &source.db.with_extension("db-wal")] {
        mvcc_log!["replicate", source.db, target].fails(1, "a file of the source");
        mvcc_log!["status", target, "--source", source.db].fails(1, "a file of the source");
    }
    assert_eq!(fs::read_dir(source.folder.path()).unwrap().count(), 3);
}

#[test]
fn a_key_is_read_however_it_was_saved_and_is_never_echoed() {
    let (folder, sealed) = (tempfile::tempdir().unwrap(), case("checkpoint", "aegis256x4"));
    let file = folder.path().join("key.txt");
    let powershell: Vec<u8> =
        format!("\u{feff}{KEY_256}\r\n").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for saved in [format!("\u{feff}0x{}\r\n", KEY_256.to_uppercase()).into_bytes(), powershell] {
        fs::write(&file, saved).unwrap();
        mvcc_log!["verify", sealed.db(), "--key-file", file].key(Some(KEY_128)).ok();
    }
    mvcc_log!["verify", sealed.log(), "--cipher", "AEGIS-256X4"].key(Some(KEY_256)).ok();
    let (wrong, cut) = (KEY_256.replace("1f", "2f"), &KEY_256[1..]);
    for source in [sealed.db(), sealed.log()] {
        mvcc_log!["changes", source].fails(4, "--key-file or MVCC_LOG_KEY");
        mvcc_log!["changes", source, "--cipher", "aegis256"].key(Some(KEY_256)).run().exits(4);
        let refusals =
            [&wrong, KEY_128, cut].map(|key| mvcc_log!["changes", source].key(Some(key)));
        for refusal in
            refusals.into_iter().chain([mvcc_log!["changes", source, "--key-file", KEY_256]])
        {
            let outcome = refusal.fails(4, "key");
            assert!(
                outcome.stdout.is_empty() && !outcome.stderr.contains("0405060708"),
                "{}",
                outcome.stderr
            );
        }
    }
    mvcc_log!["changes", case("shop", "plain").db()]
        .key(Some(KEY_256))
        .ok()
        .says("the key is not used");
}

#[test]
fn a_closed_pipe_is_quiet_and_a_full_one_is_not() {
    let log = case("chunks", "portable").log();
    for arguments in
        [&["changes"][..], &["changes", "--format", "text"], &["inspect", "--frames"], &["verify"]]
    {
        let mut invocation = mvcc_log![].args(arguments).arg(&log);
        invocation.0.stdout(std::io::pipe().unwrap().1);
        assert_eq!(invocation.ok().stderr, "");
        let mut invocation = mvcc_log![].args(arguments).arg(&log);
        invocation.0.stdout(fs::File::create("/dev/full").unwrap());
        invocation.fails(1, "cannot write to standard output");
    }
}

#[test]
fn every_command_has_help_with_an_example_and_completions() {
    let completions = mvcc_log!["completions", "bash"].ok();
    for command in [
        "changes",
        "inspect",
        "verify",
        "convert",
        "replicate",
        "status",
        "diff",
        "ledger check",
        "ledger migrate",
        "archive prune",
    ] {
        mvcc_log![]
            .args(&command.split(' ').collect::<Vec<_>>())
            .arg("--help")
            .ok()
            .prints(&format!("  mvcc-log {command} "));
        assert!(command.split(' ').all(|word| completions.text().contains(word)));
    }
}

#[test]
fn sigterm_ends_a_single_run_on_a_transaction_boundary_and_not_as_a_success() {
    use mvcc_log_testkit::synthetic::{Author, portable};
    use std::io::Read;
    // The output is far more than the pipe and the waiting batches hold, so the run is not over when the signal comes.
    let folder = tempfile::tempdir().unwrap();
    let mut author = Author::new(folder.path(), false, portable());
    author.define_table("v");
    for transaction in 0..40 {
        for row in 0..200 {
            author.insert(transaction * 200 + row, &[mvcc_log_format::Value::Text(&[b'x'; 1000])]);
        }
        author.end_transaction();
    }
    let mut child = mvcc_log!["changes", author.log].0.spawn().unwrap();
    let mut start = vec![0; 1000];
    child.stdout.as_mut().unwrap().read_exact(&mut start).unwrap();
    assert!(
        std::process::Command::new("bash")
            .args(["-c", &format!("kill -TERM {}", child.id())])
            .status()
            .unwrap()
            .success()
    );
    let output = child.wait_with_output().unwrap();
    assert!(
        output.status.code() == Some(1)
            && String::from_utf8(output.stderr).unwrap().contains("--from")
    );
    let events = mvcc_log_testkit::parse_events(&[start, output.stdout].concat());
    assert_eq!(events.last().unwrap()["op"], "commit");
    assert!(Model::of(&events).positions.len() < 40);
}
