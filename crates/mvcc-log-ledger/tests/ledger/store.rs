//! A file with a wide ledger, written without the crate under test.

use std::ops::ControlFlow;
use std::path::PathBuf;

use mvcc_log_ledger::{
    Binding, CheckReport, Epoch, Error, Incarnation, Json, Ledger, MigrateOptions, MigrationReport,
    Outcome, Submission,
};
use rusqlite::{Connection, TransactionBehavior, params};
use tempfile::TempDir;

pub(crate) const WIDE_TABLE: &str = "CREATE TABLE idempotency(
    shard_json TEXT NOT NULL, incarnation INTEGER NOT NULL, authority_epoch INTEGER NOT NULL,
    idempotency_key TEXT NOT NULL, request_digest TEXT NOT NULL,
    original_receipt_json TEXT NOT NULL, transaction_scope_json TEXT NOT NULL,
    operation_id TEXT NOT NULL, durability_json TEXT NOT NULL, committed_at_micros INTEGER NOT NULL,
    PRIMARY KEY(shard_json, incarnation, authority_epoch, idempotency_key)) WITHOUT ROWID";

pub(crate) fn wide_table_without_key() -> String {
    format!("{})", WIDE_TABLE.split(",\n    PRIMARY KEY").next().unwrap())
}

/// With columns that the ledger cannot fill, in an order that it cannot assume.
const CHECKPOINT_TABLE: &str = "CREATE TABLE checkpoint(
    watermark_json TEXT NOT NULL, commit_sequence INTEGER NOT NULL, shard_json TEXT NOT NULL,
    original_receipt_json TEXT NOT NULL, authority_epoch INTEGER NOT NULL,
    incarnation INTEGER NOT NULL, PRIMARY KEY(shard_json, incarnation)) WITHOUT ROWID";

#[derive(Clone)]
pub(crate) struct Row {
    pub(crate) binding: Binding,
    pub(crate) key: String,
    pub(crate) digest: String,
    pub(crate) operation: String,
    pub(crate) sequence: i64,
    pub(crate) receipt: String,
    pub(crate) scope: String,
}

impl Row {
    /// Six rows in a row belong to three shards with two incarnations each.
    pub(crate) fn new(sequence: i64) -> Self {
        let shard = format!(r#"{{"brain":"{:0110}","scope":{{"project":{}}}}}"#, 0, sequence % 3);
        let mut random = fastrand::Rng::with_seed(sequence.unsigned_abs());
        let key = format!("observation.{:032x}{:032x}", random.u128(..), random.u128(..));
        Self::with(sequence, &shard, &key)
    }

    pub(crate) fn with(sequence: i64, shard: &str, key: &str) -> Self {
        let (digest, operation) = (format!("sha256:{sequence:064}"), format!("op.{sequence:071}"));
        let (incarnation, at) = (1 + sequence % 2, committed_at(sequence));
        let bound =
            format!(r#""shard_id":{shard},"incarnation":{incarnation},"authority_epoch":7"#);
        let idempotency =
            format!(r#"{{"key":{},"command_digest":"{digest}"}}"#, serde_json::json!(key));
        let receipt = format!(
            r#"{{"operation_id":"{operation}","idempotency":{idempotency},{bound},"commit_sequence":{sequence},"committed_at":{at}}}"#
        );
        let scope = format!(
            r#"{{"transaction_id":"tx.{sequence:073}","compatibility":{{"binding":{{{bound}}},"durability":"full","priority":"foreground"}},"opened_at":{}}}"#,
            at - 250
        );
        let binding = Binding::new(Json::parse(shard).unwrap(), Incarnation(incarnation), Epoch(7));
        Self { binding, key: key.to_owned(), digest, operation, sequence, receipt, scope }
    }

    pub(crate) fn submission(&self) -> Submission {
        Submission::new(&self.binding, &self.key, &self.digest)
            .operation_id(&self.operation)
            .committed_at(committed_at(self.sequence))
            .scope(Json::parse(&self.scope).unwrap())
    }
}

fn committed_at(sequence: i64) -> i64 {
    1_780_000_000_000_000 + sequence * 1013
}

pub(crate) fn rows(count: i64) -> Vec<Row> {
    (1..=count).map(Row::new).collect()
}

pub(crate) struct Store {
    pub(crate) db: Connection,
    pub(crate) path: PathBuf,
    _folder: TempDir,
}

impl Store {
    pub(crate) fn empty() -> Self {
        let folder = TempDir::new().unwrap();
        let path = folder.path().join("store.db");
        let db = Connection::open(&path).unwrap();
        db.pragma_update(None, "synchronous", "off").unwrap();
        Self { db, path, _folder: folder }
    }

    pub(crate) fn wide(rows: &[Row]) -> Self {
        Self::declared_as(WIDE_TABLE, rows)
    }

    pub(crate) fn declared_as(wide_table: &str, rows: &[Row]) -> Self {
        let store = Self::empty();
        store.sql(&format!("BEGIN; {wide_table}; {CHECKPOINT_TABLE}"));
        for row in rows {
            let Binding { shard, incarnation: Incarnation(life), epoch: Epoch(epoch), .. } =
                &row.binding;
            let Row { key, digest, receipt, scope, operation, sequence, .. } = row;
            let (shard, at) = (shard.as_str(), committed_at(*sequence));
            let values = params![shard, life, epoch, key, digest, receipt, scope, operation, at];
            let insert = r#"INSERT INTO idempotency VALUES (?,?,?,?,?,?,?,?,'"full"',?)"#;
            store.db.prepare_cached(insert).unwrap().execute(values).unwrap();
            let reach = "REPLACE INTO checkpoint VALUES ('{}', ?, ?, '{}', ?, ?)";
            store
                .db
                .prepare_cached(reach)
                .unwrap()
                .execute((sequence, shard, epoch, life))
                .unwrap();
        }
        store.sql("COMMIT");
        store
    }

    pub(crate) fn journal(self, mode: &str) -> Self {
        self.db.pragma_update(None, "journal_mode", mode).unwrap();
        self
    }

    pub(crate) fn sql(&self, sql: &str) {
        self.db.execute_batch(sql).unwrap();
    }

    pub(crate) fn count(&self, from: &str) -> i64 {
        self.db.query_row(&format!("SELECT count(*) FROM {from}"), [], |row| row.get(0)).unwrap()
    }

    /// Every value of a table with its type.
    pub(crate) fn dump(&self, from: &str) -> Vec<String> {
        let mut select = self.db.prepare(&format!("SELECT * FROM {from}")).unwrap();
        let columns = select.column_count();
        let values = |row: &rusqlite::Row<'_>| {
            (0..columns).map(|column| row.get_ref(column).map(|v| format!("{v:?}"))).collect()
        };
        select.query_map([], values).unwrap().map(Result::unwrap).collect()
    }

    pub(crate) fn bytes(&self) -> Vec<u8> {
        std::fs::read(&self.path).unwrap()
    }

    pub(crate) fn ledger(&self) -> Ledger {
        Ledger::open(&self.db, "idempotency").unwrap()
    }

    pub(crate) fn try_commit(&self, submission: &Submission) -> Result<Outcome, Error> {
        commit(&self.db, &self.ledger(), submission)
    }

    pub(crate) fn commit(&self, submission: &Submission) -> Outcome {
        self.try_commit(submission).unwrap()
    }

    pub(crate) fn try_migrate(&self, table: Option<&str>) -> Result<MigrationReport, Error> {
        let options = MigrateOptions::default();
        mvcc_log_ledger::migrate(&self.path, table, &options, |_| ControlFlow::Continue(()))
    }

    pub(crate) fn migrate(&self) -> MigrationReport {
        self.try_migrate(None).unwrap()
    }

    pub(crate) fn check(&self) -> CheckReport {
        mvcc_log_ledger::check(&self.path, None).unwrap()
    }

    #[track_caller]
    pub(crate) fn assert_replays(&self, rows: &[Row]) {
        let ledger = self.ledger();
        for row in rows {
            match ledger.lookup(&self.db, &row.submission()).unwrap() {
                Outcome::Replay(record) => {
                    assert_eq!(record.receipt_json(), row.receipt);
                    assert_eq!(record.scope_json(), row.scope);
                    assert_eq!(record.binding(), &row.binding);
                }
                other => panic!("row {} is {other:?}", row.sequence),
            }
        }
    }
}

pub(crate) fn commit(
    db: &Connection,
    ledger: &Ledger,
    submission: &Submission,
) -> Result<Outcome, Error> {
    let tx = rusqlite::Transaction::new_unchecked(db, TransactionBehavior::Immediate)?;
    let outcome = ledger.commit(&tx, submission)?;
    tx.commit()?;
    Ok(outcome)
}

#[track_caller]
pub(crate) fn new_sequence(outcome: Outcome) -> u64 {
    match outcome {
        Outcome::New(record) => record.sequence(),
        other => panic!("expected a new record, got {other:?}"),
    }
}
