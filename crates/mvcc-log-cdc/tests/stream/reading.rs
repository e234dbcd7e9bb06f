//! Reads a source as a consumer would, and keeps all that it said.

use std::io::Cursor;
use std::path::Path;

use mvcc_log_cdc::{
    CdcError, ChangeStream, Depth, ErrorKind, JsonEncoder, JsonOptions, Key, Notice, Position,
    Source, Start, Step, StreamOptions, Survey,
};
use mvcc_log_testkit::{Model, parse_events, row_events};
use serde_json::Value;

/// What a stream gave, up to its end or its error.
#[derive(Default)]
pub(crate) struct Reading {
    encoder: JsonEncoder,
    lines: Vec<u8>,
    /// The position after each transaction.
    pub(crate) positions: Vec<Position>,
    pub(crate) notices: Vec<Notice>,
    pub(crate) failure: Option<CdcError>,
}

impl Reading {
    pub(crate) fn of(source: &Source, options: StreamOptions) -> Self {
        Self::encoded(source, options, JsonOptions::default())
    }

    pub(crate) fn encoded(source: &Source, options: StreamOptions, json: JsonOptions) -> Self {
        let mut reading = Self { encoder: JsonEncoder::new(json), ..Self::default() };
        match ChangeStream::open(source, options) {
            Ok(mut stream) => while reading.step(&mut stream) {},
            Err(error) => reading.failure = Some(error),
        }
        reading
    }

    /// Takes the stream's next step, and tells whether there may be more.
    pub(crate) fn step(&mut self, stream: &mut ChangeStream) -> bool {
        self.try_step(stream).unwrap_or_else(|error| {
            self.failure = Some(error);
            false
        })
    }

    fn try_step(&mut self, stream: &mut ChangeStream) -> Result<bool, CdcError> {
        match stream.next_step()? {
            None => return Ok(false),
            Some(Step::Transaction(transaction)) => {
                self.encoder.encode(&transaction, |piece| {
                    self.lines.extend_from_slice(piece.bytes);
                    self.lines.extend(piece.ends.map(|_| b'\n'));
                    Ok::<_, CdcError>(())
                })?;
                self.positions.push(transaction.position());
            }
            Some(Step::Notice(notice)) => self.notices.push(notice),
            Some(Step::Gap(reason)) => panic!("a gap that no test expects: {reason}"),
            Some(_) => {}
        }
        Ok(true)
    }

    #[track_caller]
    pub(crate) fn ok(self) -> Self {
        assert!(self.failure.is_none(), "{:?}", self.failure);
        self
    }

    #[track_caller]
    pub(crate) fn fails(self, kind: ErrorKind, cause: &str) -> Self {
        assert_failure(self.failure.as_ref(), kind, cause);
        self
    }

    #[track_caller]
    pub(crate) fn notes(self, is_it: impl Fn(&Notice) -> bool) -> Self {
        assert!(self.notices.iter().any(is_it), "{:?}", self.notices);
        self
    }

    pub(crate) fn text(&self) -> &str {
        str::from_utf8(&self.lines).unwrap()
    }

    pub(crate) fn events(&self) -> Vec<Value> {
        parse_events(&self.lines)
    }

    pub(crate) fn model(&self) -> Model {
        Model::of(&self.events())
    }
}

/// Expects an error of this kind, with this text in its cause.
#[track_caller]
pub(crate) fn assert_failure(failure: Option<&CdcError>, kind: ErrorKind, cause: &str) {
    let failure = failure.expect("an error");
    assert_eq!(failure.kind(), kind, "{failure}");
    assert!(failure.cause().contains(cause), "{:?} lacks {cause:?}", failure.cause());
}

pub(crate) fn read(path: impl AsRef<Path>, options: StreamOptions) -> Reading {
    Reading::of(&Source::open(path).unwrap(), options)
}

/// The whole log of an unencrypted source.
pub(crate) fn changes(path: impl AsRef<Path>) -> Reading {
    read(path, StreamOptions::new())
}

pub(crate) fn verify(path: impl AsRef<Path>, options: StreamOptions) -> Survey {
    Survey::take(&Source::open(path).unwrap(), options, Depth::Verify)
}

pub(crate) fn pipe(log: &[u8]) -> Source {
    Source::pipe(Cursor::new(log.to_vec()), "a pipe")
}

pub(crate) fn from(start: Start) -> StreamOptions {
    StreamOptions::new().starting(start)
}

pub(crate) fn keyed(hex: Option<&str>) -> StreamOptions {
    let mut options = StreamOptions::new();
    options.reader.key = hex.map(|hex| Key::from_hex(hex).unwrap());
    options
}

/// Row events without their timestamps.
pub(crate) fn rows(events: &[Value]) -> Vec<Value> {
    let mut rows: Vec<Value> = row_events(events).into_iter().cloned().collect();
    for row in &mut rows {
        row.as_object_mut().unwrap().remove("commit_ts");
    }
    rows
}
