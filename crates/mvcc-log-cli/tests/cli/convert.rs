//! The arguments and exit codes of `convert`. What it writes is tested in `mvcc-log-archive`.

use std::fs;

use mvcc_log_testkit::{KEY_128, KEY_256, case};

use crate::common::{Invocation, mvcc_log};
use mvcc_log_testkit::synthetic::Growing;

#[test]
fn flags_choose_the_new_key_and_cipher() {
    let folder = tempfile::tempdir().unwrap();
    let [long_key, short_key, sealed, rekeyed, open] =
        ["long", "short", "sealed", "rekeyed", "open"].map(|name| folder.path().join(name));
    fs::write(&long_key, KEY_256).unwrap();
    fs::write(&short_key, KEY_128).unwrap();
    let shop = case("shop", "pyturso-0.8.4");
    mvcc_log![
        "convert",
        shop.db(),
        sealed,
        "--new-key-file",
        long_key,
        "--new-cipher",
        "aegis256x2"
    ]
    .ok()
    .says("aegis256x2");
    mvcc_log!["convert", sealed, rekeyed, "--key-file", long_key, "--new-key-file", short_key]
        .ok()
        .says("aes128gcm");
    mvcc_log!["changes", rekeyed, "--key-file", long_key].fails(4, "wrong key");
    mvcc_log!["convert", rekeyed, open, "--key-file", short_key, "--decrypt"].ok();
    mvcc_log!["verify", open].ok();
    let summary = mvcc_log!["inspect", sealed, "--json", "--key-file", long_key].ok().json();
    assert_eq!(summary["cipher"], "aegis256x2");
    assert_eq!([&summary["portable_transactions"], &summary["transactions"]], [8, 8]);
}

#[test]
fn a_refusal_or_a_full_disk_is_exit_1_and_a_corrupt_source_exit_3() {
    let source = Growing::shop(8);
    let out = source.folder.path().join("out");
    mvcc_log!["convert", source.db, source.log, "--force"].fails(1, "a file of the source");
    Invocation::limited("-f 1").arg("convert").arg(&source.db).arg(&out).fails(1, "free space");
    assert_eq!(fs::read_dir(source.folder.path()).unwrap().count(), 2);

    fs::write(&out, "precious").unwrap();
    mvcc_log!["convert", source.db, out].fails(1, "--force");
    mvcc_log!["convert", source.db, out, "--force"].ok();
    let corrupt = Growing::with_unknown_table();
    mvcc_log!["convert", source.db, corrupt.db, "--force"].fails(1, "this is a database");
    mvcc_log!["convert", corrupt.db, out, "--force"].run().exits(3);
}
