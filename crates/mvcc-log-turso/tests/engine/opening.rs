//! What a database may look like when we open it, and what we refuse.

use std::fs;

use mvcc_log_cdc::Start;
use mvcc_log_turso::turso_core::{DatabaseOpts, IO, OpenFlags, PlatformIO};
use mvcc_log_turso::{Cipher, Error, Key, OpenOptions};

use crate::support::*;

#[test]
fn a_database_in_wal_mode_is_switched_with_its_rows() {
    for cipher in [None, Some(Cipher::Aes256Gcm)] {
        let site = Site::with_cipher(cipher);
        site.stock().execute(format!("{CREATE}; {}", insert_sql(1))).unwrap();
        insert(&site.connect(), 2..=2);
        let history = site.history(Start::Snapshot).unwrap();
        assert_eq!((history.ids, history.from_snapshot), (ids(1..=2), 1));
        assert_eq!(stored_ids(&site.stock()), ids(1..=2));
    }
}

#[test]
fn a_plain_log_with_a_torn_tail_goes_on() {
    for cipher in [None, Some(Cipher::Aegis128L)] {
        let site = Site::with_cipher(cipher);
        site.stock_mvcc()
            .execute(format!("{CREATE}; {}; {}", insert_sql(1), insert_sql(9)))
            .unwrap();
        let log = fs::read(site.log()).unwrap();
        assert_eq!(log[4], 2);
        fs::write(site.log(), &log[..log.len() - 5]).unwrap();
        let database = site.archived().open(&site.database).unwrap();
        assert_eq!(database.damaged_log(), None);
        insert(&database.connect().unwrap(), 2..=2);
        drop(database);
        assert_eq!(fs::read(site.log()).unwrap()[4], 3);
        assert_eq!(site.history(Start::Log).unwrap().ids, ids(1..=2));
        assert_eq!(stored_ids(&site.stock()), ids(1..=2));
    }
}

#[test]
fn frames_after_a_bad_one_are_set_aside() {
    let site = Site::new();
    let connection = site.connect();
    connection.execute(format!("{CREATE}; {}", insert_sql(1))).unwrap();
    let sound = site.log().metadata().unwrap().len() as usize;
    insert(&connection, 7..=9);
    drop(connection);
    let mut log = fs::read(site.log()).unwrap();
    log[sound + 90] ^= 1;
    fs::write(site.log(), &log).unwrap();
    assert_eq!(stored_ids(&site.stock()), [1]);

    let database = site.archived().open(&site.database).unwrap();
    assert_eq!(fs::read(database.damaged_log().unwrap()).unwrap(), log);
    insert_with_checkpoints(&database.connect().unwrap(), 2..=4);
    assert_eq!(site.history(Start::Log).unwrap().ids, ids(1..=4));
}

#[test]
fn what_is_refused_is_left_as_it_was() {
    let (sealed, plain) = (Site::with_cipher(Some(Cipher::Aegis256)), Site::new());
    let other_key = Key::from_bytes(&[7; 32]).unwrap();
    let mut passive = DatabaseOpts::new();
    passive.enable_experimental_mvcc_passive_checkpoint = true;
    let cases = [
        (&sealed, OpenOptions::new(), "it is encrypted"),
        (&sealed, OpenOptions::new().key(other_key.clone()), "the key does not open it"),
        (&sealed, sealed.options().cipher(Cipher::Aes256Gcm), "not aes256gcm"),
        (&plain, OpenOptions::new().key(other_key), "not encrypted"),
        (&plain, OpenOptions::new().cipher(Cipher::Aegis256), "needs a key"),
        (&plain, OpenOptions::new().features(passive), "passive"),
        (&plain, OpenOptions::new().archive(plain.database.join("under a file")), "cannot write"),
    ];
    for site in [&sealed, &plain] {
        site.connect().execute(format!("{CREATE}; {}", insert_sql(1))).unwrap();
    }
    for (site, options, expected) in cases {
        let files = || [fs::read(&site.database).unwrap(), fs::read(site.log()).unwrap()];
        let before = files();
        let message = options.open(&site.database).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
        assert!(before == files(), "{message}");
    }
    let by_key_alone = OpenOptions::new().key(sealed.key()).open(&sealed.database).unwrap();
    assert_eq!(stored_ids(&by_key_alone.connect().unwrap()), [1]);

    let log = fs::read(plain.log()).unwrap();
    fs::remove_file(&plain.database).unwrap();
    let message = plain.options().open(&plain.database).unwrap_err().to_string();
    assert!(message.contains("it has commits"), "{message}");
    assert_eq!(fs::read(plain.log()).unwrap(), log);
}

#[test]
fn two_databases_cannot_share_an_archive() {
    let (site, other) = (Site::new(), Site::new());
    let _open = site.connect();
    let message = site.archived().open(&other.database).unwrap_err().to_string();
    assert!(message.contains("another open database"), "{message}");
}

#[test]
fn nothing_we_do_drops_the_engines_locks() {
    if let Some(site) = Site::of_parent() {
        let io = PlatformIO::new().unwrap();
        let is_locked = |path: &std::path::PathBuf| {
            io.open_file(path.to_str().unwrap(), OpenFlags::Create, false).is_err()
        };
        return println!(
            "locked: {:?}",
            [site.database.clone(), site.log()].each_ref().map(is_locked)
        );
    }
    let site = Site::new();
    let assert_locked = |expected: bool| {
        let output = String::from_utf8(site.child().output().unwrap().stdout).unwrap();
        assert!(output.contains(&format!("locked: {:?}", [expected; 2])), "{output}");
    };
    let assert_refused = |path: &std::path::Path| {
        assert!(matches!(site.options().open(path), Err(Error::AlreadyOpen { .. })));
    };
    let connection = site.connect_rebasing(Some(0));
    connection.execute(CREATE).unwrap();
    insert_with_checkpoints(&connection, 1..=4);
    let link = site.database.with_file_name("link.db");
    fs::hard_link(&site.database, &link).unwrap();
    for path in [&site.database, &link, &site.database.with_extension("sqlite")] {
        assert_refused(path);
    }
    assert_locked(true);
    drop(connection);
    assert_locked(false);

    let _stock = site.stock();
    assert_refused(&site.database);
    assert_locked(true);
}
