//! How events are spelled.

use mvcc_log_cdc::{JsonOptions, Source, StreamOptions};
use mvcc_log_format::Value as Cell;
use mvcc_log_testkit::synthetic::{Author, portable};
use mvcc_log_testkit::{Model, case, row_events};
use serde_json::json;

use crate::reading::{Reading, changes};

#[test]
fn events_are_spelled_as_documented() {
    let reading = changes(case("shop", "portable").log()).ok();
    let tail: Vec<_> = reading.text().lines().rev().take(7).collect();
    assert_eq!(
        tail.into_iter().rev().collect::<Vec<_>>().join("\n"),
        r#"{"op":"update","table":"orders","rowid":1,"key":{"id":1},"row":{"id":1,"customer":1,"total":19.5,"status":"paid"},"commit_ts":12}
{"op":"update","table":"orders","rowid":3,"key":{"id":3},"row":{"id":3,"customer":1,"total":120.25,"status":"paid"},"commit_ts":12}
{"op":"commit","commit_ts":12,"position":"1-a00fd5527635d510-6f6-9e91a144-x-c-x","meta":{"client":"till-2","request":"42"}}
{"op":"delete","table":"orders","rowid":2,"key":{"id":2},"commit_ts":14}
{"op":"commit","commit_ts":14,"position":"1-a00fd5527635d510-774-37ac38ee-x-e-x","meta":{"client":"till-2"}}
{"op":"header","user_version":7,"application_id":0,"commit_ts":17}
{"op":"commit","commit_ts":17,"position":"1-a00fd5527635d510-833-fc903869-x-11-x","meta":{"client":"till-2"}}"#
    );
}

#[test]
fn values_lose_nothing_and_control_characters_are_escaped() {
    let folder = tempfile::tempdir().unwrap();
    let mut author = Author::new(folder.path(), false, portable());
    author.write_awkward_row();
    let reading = changes(&author.log).ok();
    let row = r#""rowid":9223372036854775807,"row":{"a":-9223372036854775808,"b":1e+21,"c":{"real":"-inf"},"d":{"text_base64":"/w=="},"\u001b[31m":"\u007f\u0085é"}"#;
    assert!(reading.text().contains(row), "{}", reading.text());

    let mut json = JsonOptions::default();
    json.int_strings = true;
    let reading =
        Reading::encoded(&Source::open(&author.log).unwrap(), StreamOptions::new(), json).ok();
    let row = r#""rowid":"9223372036854775807","row":{"a":"-9223372036854775808","b":1e+21"#;
    assert!(reading.text().contains(row), "{}", reading.text());
}

#[test]
fn long_values_are_written_in_pieces_that_join_up() {
    let folder = tempfile::tempdir().unwrap();
    let mut author = Author::new(folder.path(), false, portable());
    let (text, blob) =
        ("é\"李".repeat(70_001), (0..300_001).map(|index| index as u8).collect::<Vec<_>>());
    author.define_table("a, b");
    author.insert(1, &[Cell::Text(text.as_bytes()), Cell::Blob(&blob)]);
    author.end_transaction();
    let contents = Model::of(&changes(&author.log).ok().events()).contents();
    assert!(contents.tables["t"][&1] == [json!(text), json!({ "blob": hex::encode(blob) })]);
}

#[test]
fn long_names_extreme_numbers_and_rows_around_the_line_buffers_size_come_out_whole() {
    use Cell::{Blob, Integer, Null, Real, Text};
    let (folder, key, name) = (tempfile::tempdir().unwrap(), "k".repeat(70), "n".repeat(29));
    let mut author = Author::new(folder.path(), false, portable());
    author.define_table(&format!("{name}, {key} INTEGER PRIMARY KEY, r, i"));
    let real = -f64::MIN_POSITIVE;
    // Each of these is written as about `len` bytes.
    let texts = |len| ["x".repeat(len), "é".repeat(len / 2), "\u{1}".repeat(len / 6)];
    let mut values = Vec::new();
    for len in (31_600..33_000).step_by(23) {
        let mut insert = |cell, value| {
            let rowid = i64::MIN + values.len() as i64;
            author.insert(rowid, &[cell, Null, Real(real), Integer(i64::MIN)]);
            values.push(value);
        };
        let (texts, blob) = (texts(len), vec![0; len / 4 * 3]);
        texts.iter().for_each(|text| insert(Text(text.as_bytes()), json!(text)));
        insert(Blob(&blob), json!({ "base64": "A".repeat(len / 4 * 4) }));
    }
    author.end_transaction();
    let expected = (i64::MIN..).zip(values).map(|(rowid, value)| {
        let row = json!({ &name: value, &key: rowid, "r": real, "i": i64::MIN });
        json!({ "op": "insert", "table": "t", "rowid": rowid, "key": { &key: rowid }, "row": row, "commit_ts": 1 })
    });
    let events = changes(&author.log).ok().events();
    assert!(row_events(&events).into_iter().cloned().eq(expected));
}
