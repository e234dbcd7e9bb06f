//! What a release stored has to open in every later one. These fixtures are never regenerated; a new format adds one.

use mvcc_log_testkit::{Model, case, fixtures};

use crate::common::{mvcc_log, row_events};

#[test]
fn positions_of_format_1_resume() {
    let shop = case("shop", "portable");
    for position in
        ["1-a00fd5527635d510-6f6-9e91a144-x-c-x", "1-a00fd5527635d510-6f6-9e91a144-0-c-x"]
    {
        let events = mvcc_log!["changes", shop.db(), "--from", position].ok().events();
        assert_eq!((events.len(), &row_events(&events)[0]["op"]), (4, &"delete".into()));
    }
    // At an empty log, with the fingerprint of the database.
    let db = fixtures().join("crashed/wal-committed-log-empty/app.db");
    assert!(
        mvcc_log!["changes", db, "--from", "1-x-x-x-62-62-31ca9d2f240c2ad7"].ok().stdout.is_empty()
    );
}

#[test]
fn a_log_that_we_wrote_and_sealed_opens() {
    let events = mvcc_log!["changes", fixtures().join("stored/converted-aegis256.db-log")]
        .key(Some(mvcc_log_testkit::KEY_256))
        .ok()
        .events();
    Model::of(&events).contents().assert_is(&case("keys", "plain").expected(), "converted");
}
