//! Runs the library as a program would.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;

use mvcc_log_cdc::{
    CdcError, ChangeStream, JsonEncoder, JsonFormat, JsonOptions, Key, Rowid, Source, Start, Step,
    StreamOptions, TableFilter,
};
use mvcc_log_replicate::{
    Address, ColumnTypes, ErrorKind, Event, Lag, OnBadValue, Origin, PostgresAddress, Remedy,
    ReplicateError, ReplicateOptions, Summary, TargetState, check_source, diff, lag, replicate,
};
use mvcc_log_servers::sinks::{Served, Sink, Sqlite, Stretch};
use mvcc_log_servers::{Nats, Postgres};
use mvcc_log_testkit::wait::eventually;

pub(crate) const DIVERGED: ErrorKind = ErrorKind::Source(mvcc_log_cdc::ErrorKind::Diverged);

/// `event!(Gap { .. })`: a test of whether an event matches.
macro_rules! event {
    ($pattern:pat $(if $guard:expr)?) => {
        |event: &mvcc_log_replicate::Event| {
            use mvcc_log_replicate::Event::*;
            matches!(event, $pattern $(if $guard)?)
        }
    };
}
pub(crate) use event;

/// A source, a target and options.
#[derive(Clone)]
pub(crate) struct Run {
    db: PathBuf,
    address: Address,
    options: ReplicateOptions,
}

impl Run {
    pub(crate) fn new(db: &Path, url: &str) -> Self {
        let address = Address::parse(url.as_ref()).unwrap();
        Self { db: db.into(), address, options: ReplicateOptions::new() }
    }

    pub(crate) fn with(mut self, change: impl FnOnce(&mut ReplicateOptions)) -> Self {
        change(&mut self.options);
        self
    }

    pub(crate) fn key(self, key: Option<&str>) -> Self {
        self.with(|options| options.stream.reader.key = key.map(|key| Key::from_hex(key).unwrap()))
    }

    pub(crate) fn resync(self) -> Self {
        self.with(|options| options.resync = true)
    }

    pub(crate) fn named(self, name: &str) -> Self {
        self.with(|options| options.source_name = Some(name.into()))
    }

    pub(crate) fn only(self, tables: &str) -> Self {
        self.with(|options| options.stream.filter = TableFilter::new(&[tables], &[]).unwrap())
    }

    pub(crate) fn keeping_stored_forms(self) -> Self {
        self.with(|options| options.stream.as_stored = true)
    }

    pub(crate) fn postgres(mut self, change: impl FnOnce(&mut PostgresAddress)) -> Self {
        let Address::Postgres(address) = &mut self.address else { panic!("not PostgreSQL") };
        change(address);
        self
    }

    pub(crate) fn schema(self, name: &str) -> Self {
        self.postgres(|address| address.schema = name.into())
    }

    pub(crate) fn parking(self) -> Self {
        self.postgres(|address| address.on_bad_value = OnBadValue::Park)
    }

    pub(crate) fn types(self, types: ColumnTypes) -> Self {
        self.postgres(|address| address.types = types)
    }

    pub(crate) fn column_type(self, pattern: &str, name: &str) -> Self {
        self.postgres(|address| address.types = address.types.clone().with(pattern, name).unwrap())
    }

    pub(crate) fn indexes(self, are_copied: bool) -> Self {
        self.postgres(|address| address.indexes = Some(are_copied))
    }

    /// Changes the address of any kind of target.
    pub(crate) fn address(mut self, change: impl FnOnce(&mut Address)) -> Self {
        change(&mut self.address);
        self
    }

    pub(crate) fn events(self, events: JsonOptions) -> Self {
        self.address(|address| match address {
            Address::Nats(address) => address.events = events,
            #[cfg(feature = "kafka")]
            Address::Kafka(address) => address.schemas = events.schemas,
            _ => panic!("not a stream"),
        })
    }

    pub(crate) fn run(self) -> Outcome {
        let (source, mut events) = (Source::open(&self.db).unwrap(), Vec::new());
        let mut target = self.address.target();
        let result = replicate(&source, &mut *target, &self.options, |event| events.push(event));
        Outcome { result, events }
    }

    #[track_caller]
    pub(crate) fn ok(self) -> Outcome {
        self.run().ok()
    }

    #[track_caller]
    pub(crate) fn fails(self, kind: ErrorKind, text: &str) -> ReplicateError {
        self.run().fails(kind, text)
    }

    #[track_caller]
    pub(crate) fn advises(self, kind: ErrorKind, remedy: Remedy) {
        assert_eq!(self.fails(kind, "").remedy(), Some(&remedy));
    }

    #[track_caller]
    pub(crate) fn fails_at(self, table: &str, rowid: i64, text: &str) -> ReplicateError {
        let error = self.fails(ErrorKind::Failed, text);
        assert_eq!((error.table(), error.rowid()), (Some(table), Some(Rowid(rowid))), "{error}");
        error
    }

    pub(crate) fn spawn(self) -> Running {
        let stop = self.options.stream.stop.clone();
        Running { stop, thread: Some(std::thread::spawn(|| self.run())) }
    }

    pub(crate) fn follow(self) -> Running {
        self.with(|options| options.stream.follow = true).spawn()
    }

    /// The differences, as they display.
    #[track_caller]
    pub(crate) fn diff(&self) -> Vec<String> {
        let report = diff(&Source::open(&self.db).unwrap(), &self.address, &self.options.stream);
        report.unwrap().differences.iter().map(ToString::to_string).collect()
    }

    #[track_caller]
    pub(crate) fn assert_equal(&self) {
        assert_eq!(self.diff(), [""; 0], "{}", self.address);
    }

    #[track_caller]
    pub(crate) fn state(&self) -> TargetState {
        self.address.target().state().unwrap().unwrap()
    }

    pub(crate) fn has_caught_up(&self) -> bool {
        let Ok(Some(state)) = self.address.target().state() else { return false };
        let (source, options) = (Source::open(&self.db).unwrap(), &self.options.stream);
        check_source(&source, None, &self.address, &state, options).is_ok()
            && matches!(
                lag(&source, state.position, options),
                Ok(Lag::Transactions { count: 0, .. })
            )
    }

    /// The source's events from its snapshot on, one a line.
    pub(crate) fn changes(&self, json: JsonOptions) -> String {
        self.changes_with(json, self.options.stream.clone().starting(Start::Snapshot))
    }

    pub(crate) fn changes_in(&self, json: JsonOptions, stretch: Stretch<'_>) -> String {
        let mut options = self.options.stream.clone();
        (options.start, options.until) = match stretch {
            Stretch::SnapshotAt(position) => (Start::Snapshot, Some(position.parse().unwrap())),
            Stretch::After(position) => (Start::After(position.parse().unwrap()), None),
            Stretch::Log => (Start::Log, None),
        };
        self.changes_with(json, options)
    }

    fn changes_with(&self, mut json: JsonOptions, mut options: StreamOptions) -> String {
        json.truncates = json.format == JsonFormat::Debezium;
        options.resends_altered_tables = json.truncates;
        let (source, mut lines) = (Source::open(&self.db).unwrap(), Vec::new());
        let mut stream = ChangeStream::open(&source, options).unwrap();
        let mut encoder =
            JsonEncoder::new(json).of_database(Origin::of(&source, None).database_name());
        while let Some(step) = stream.next_step().unwrap() {
            let Step::Transaction(transaction) = step else { continue };
            let encoded = encoder.encode(&transaction, |piece| {
                lines.extend(piece.bytes.iter().copied().chain(piece.ends.map(|_| b'\n')));
                Ok::<_, CdcError>(())
            });
            encoded.unwrap();
        }
        String::from_utf8(lines).unwrap()
    }
}

pub(crate) fn native() -> JsonOptions {
    JsonOptions::default()
}

pub(crate) fn debezium(schemas: bool) -> JsonOptions {
    let mut json = native();
    (json.format, json.schemas) = (JsonFormat::Debezium, schemas);
    json
}

#[derive(Debug)]
pub(crate) struct Outcome {
    pub(crate) result: Result<Summary, ReplicateError>,
    pub(crate) events: Vec<Event>,
}

impl Outcome {
    #[track_caller]
    pub(crate) fn ok(self) -> Self {
        assert!(self.result.is_ok(), "{self:?}");
        self
    }

    /// Expects an error of this kind, with this text in its message.
    #[track_caller]
    pub(crate) fn fails(self, kind: ErrorKind, text: &str) -> ReplicateError {
        let error = self.result.unwrap_err();
        assert!(
            error.kind() == kind && error.to_string().contains(text),
            "{:?}: {error}",
            error.kind()
        );
        error
    }

    #[track_caller]
    pub(crate) fn applied(self, transactions: u64) -> Self {
        assert_eq!(self.result.as_ref().unwrap().transactions, transactions);
        self
    }

    #[track_caller]
    pub(crate) fn reports(self, is_it: impl Fn(&Event) -> bool) -> Self {
        assert!(self.events.iter().any(is_it), "{self:?}");
        self
    }

    #[track_caller]
    pub(crate) fn lacks(self, is_it: impl Fn(&Event) -> bool) -> Self {
        assert!(!self.events.iter().any(is_it), "{self:?}");
        self
    }

    #[track_caller]
    pub(crate) fn took_no_snapshot(self) -> Self {
        self.lacks(event!(Gap { .. } | Reconciled { .. } | Mending | NoSnapshot))
    }
}

/// A run on a thread of its own, which is told to stop if the test ends first.
pub(crate) struct Running {
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<Outcome>>,
}

impl Running {
    pub(crate) fn wait(mut self) -> Outcome {
        let thread = self.thread.take().unwrap();
        eventually("the run to end", || thread.is_finished());
        thread.join().unwrap()
    }

    #[track_caller]
    pub(crate) fn stop(self) -> Outcome {
        self.stop.store(true, Ordering::Relaxed);
        self.wait().ok()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
    }
}

/// How the library writes to a sink.
pub(crate) trait Driven: Sink {
    /// Whether a follower reports a lost connection.
    const REPORTS_RETRIES: bool = true;

    /// A run with the options that this target needs to take any source.
    fn run(db: &Path, url: &str, _name: &str) -> Run {
        Run::new(db, url)
    }

    /// Checks, after a history without gaps, whatever else shows that nothing was lost or doubled.
    fn assert_exact(&self, name: &str, db: &Path, key: Option<&str>) {
        self.replicate(db, name).key(key).assert_equal();
    }

    fn replicate(&self, db: &Path, name: &str) -> Run {
        Self::run(db, &self.url(name), name)
    }

    fn replicate_at(port: u16, db: &Path, name: &str) -> Run
    where
        Self: Served,
    {
        Self::run(db, &Self::url_via(port, name), name)
    }

    #[track_caller]
    fn await_end(&self, db: &Path, name: &str) {
        eventually("the target to catch up", || self.replicate(db, name).has_caught_up());
    }
}

impl Driven for Sqlite {}

impl Driven for Postgres {
    fn run(db: &Path, url: &str, name: &str) -> Run {
        Run::new(db, url).schema(name).parking().types(ColumnTypes::exact())
    }
}

impl Driven for Nats {
    fn assert_exact(&self, name: &str, db: &Path, key: Option<&str>) {
        self.assert_events(name, |part| {
            self.replicate(db, name).key(key).changes_in(native(), part)
        });
    }
}

#[cfg(feature = "kafka")]
impl Driven for mvcc_log_servers::sinks::Kafka {
    /// librdkafka connects again by itself.
    const REPORTS_RETRIES: bool = false;

    fn assert_exact(&self, name: &str, db: &Path, key: Option<&str>) {
        let run =
            self.replicate(db, name).key(key).with(|options| options.stream.before_images = true);
        self.assert_events(name, |part| run.changes_in(debezium(false), part));
    }
}
