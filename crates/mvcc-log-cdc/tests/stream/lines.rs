//! Lines that two threads format are those that one encoder gives.

use std::io::{self, Write};
use std::path::Path;

use mvcc_log_cdc::{
    ChangeStream, JsonEncoder, JsonLines, JsonOptions, Source, Step, StreamOptions,
};
use mvcc_log_format::Value::{Integer, Null, Text};
use mvcc_log_testkit::synthetic::{Author, portable};

use crate::reading::Reading;

type Failure = Box<dyn std::error::Error>;

/// Many batches of short rows, among which are rows too long for a batch and records that lack a long default.
fn mixed_rows(folder: &Path) -> Author {
    let (mut author, mut random) =
        (Author::new(folder, false, portable()), fastrand::Rng::with_seed(7));
    author.define_table(&format!("id INTEGER PRIMARY KEY, a, b DEFAULT '{}'", "d".repeat(3_000)));
    author.end_transaction();
    let mut present = std::collections::HashSet::new();
    for round in 0..400 {
        let (first, rows) =
            (random.i64(..).rem_euclid(3_000), if round % 100 == 0 { 2_000 } else { 20 });
        for rowid in first..first + random.i64(rows / 2..rows) {
            let text =
                "é\"x".repeat(if random.u32(..3_000) == 0 { 20_000 } else { random.usize(..30) });
            match random.u8(..10) {
                _ if round == 200 => author.insert(rowid, &[Null, Integer(round)]),
                0 if present.remove(&rowid) => {
                    author.delete(rowid);
                    continue;
                }
                _ => author.insert(rowid, &[Null, Text(text.as_bytes()), Integer(round)]),
            }
            present.insert(rowid);
        }
        author.end_transaction();
    }
    author
}

/// Writes as a command would, with what is pending written even after a failure.
fn write_lines(
    source: &Source,
    options: StreamOptions,
    json: JsonOptions,
    out: &mut impl Write,
) -> Result<(), Failure> {
    let (mut stream, mut lines) =
        (ChangeStream::open(source, options)?, JsonLines::new(JsonEncoder::new(json)));
    let mut written = Ok(true);
    while written.is_ok()
        && let Some(step) = stream.next_step()?
    {
        if let Step::Transaction(transaction) = step {
            written = lines.write::<Failure>(&transaction, out);
        }
    }
    lines.write_pending(out)?;
    written.map(drop)
}

#[test]
fn lines_have_the_same_bytes_in_the_same_order() {
    let folder = tempfile::tempdir().unwrap();
    let source = Source::open(mixed_rows(folder.path()).db()).unwrap();
    for (before_images, int_strings) in [(false, false), (true, false), (true, true)] {
        let (mut options, mut json) = (StreamOptions::new(), JsonOptions::default());
        (options.before_images, json.int_strings, json.begins) =
            (before_images, int_strings, int_strings);
        let (expected, mut out) =
            (Reading::encoded(&source, options.clone(), json).ok(), Vec::new());
        write_lines(&source, options, json, &mut out).unwrap();
        assert!(out.len() > 4 << 20 && expected.text().contains("old_row") == before_images);
        assert!(out == expected.text().as_bytes(), "{before_images} {int_strings}");
    }
}

/// Refuses one write, and takes those after it.
struct Hiccup {
    taken: Vec<u8>,
    writes_before: Option<usize>,
}

impl Write for Hiccup {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.writes_before.take_if(|left| *left == 0).is_some() {
            return Err(io::ErrorKind::StorageFull.into());
        }
        self.writes_before.iter_mut().for_each(|left| *left -= 1);
        self.taken.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[test]
fn a_failed_write_leaves_no_hole() {
    let folder = tempfile::tempdir().unwrap();
    let source = Source::open(mixed_rows(folder.path()).db()).unwrap();
    let whole = Reading::of(&source, StreamOptions::new()).ok();
    for writes_before in [0, 1, 5, 12] {
        let mut out = Hiccup { taken: Vec::new(), writes_before: Some(writes_before) };
        write_lines(&source, StreamOptions::new(), JsonOptions::default(), &mut out).unwrap_err();
        assert!(whole.text().as_bytes().starts_with(&out.taken), "{writes_before}");
    }
}
