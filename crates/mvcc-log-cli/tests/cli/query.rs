//! `query` on the engine's own files.

use mvcc_log_testkit::{case, corpus, values_of_event};

use crate::common::mvcc_log;

#[test]
fn every_table_of_the_corpus_has_the_engines_rows() {
    for case in corpus() {
        for (name, rows) in case.expected().tables {
            let sql = format!("SELECT * FROM \"{}\"", name.replace('"', "\"\""));
            let found =
                mvcc_log!["query", case.db(), sql, "--format=json"].key(case.key()).ok().events();
            let found = Vec::from_iter(found.iter().map(values_of_event));
            assert!(found == Vec::from_iter(rows.into_values()), "{case}: {name}");
        }
    }
}

#[test]
fn no_statement_writes_or_attaches() {
    let (db, folder) = (case("shop", "plain").db(), tempfile::tempdir().unwrap());
    let file = folder.path().join("made.db");
    let [attach, vacuum] = [("ATTACH", "AS a"), ("VACUUM INTO", "")]
        .map(|(verb, rest)| format!("{verb} '{}' {rest}", file.display()));
    for sql in [
        &*attach,
        &vacuum,
        "DELETE FROM orders",
        "CREATE TEMP TABLE t(x)",
        "PRAGMA query_only = 0",
        "UPDATE sqlite_schema SET sql = ''",
    ] {
        mvcc_log!["query", db, sql].fails(1, "only reads");
    }
    assert!(!file.exists());
    mvcc_log!["query", db, "SELECT 1", "--at", "now"].fails(2, "only an archive has times");
}

#[test]
fn text_stays_text_in_each_format() {
    let sql =
        "SELECT '=1+1' AS a, -2 AS a, NULL AS \"@b\", '' AS c, 'x,\"' || char(27) AS d, x'ff' AS e";
    let printed = |format: &str| {
        let with_mark = format!("\u{feff}{sql};\r\n");
        let query = mvcc_log!["query", case("shop", "plain").db(), "--format", format];
        query.with_input(with_mark.as_bytes()).exits(0).text().to_owned()
    };
    assert_eq!(printed("csv"), "a,a:1,\"'@b\",c,d,e\n\"'=1+1\",-2,,\"\",\"x,\"\"\x1b\",x'ff'\n");
    let json = r#"{"a":"=1+1","a:1":-2,"@b":null,"c":"","d":"x,\"\u001b","e":{"base64":"/w=="}}"#;
    assert_eq!(printed("json").trim_end(), json);
    assert_eq!(printed("table").lines().last(), Some(r#"=1+1  -2   NULL     x,"\u{1b}  x'ff'"#));
}
