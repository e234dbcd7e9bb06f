//! What a program that embeds the stream relies on: threads, owned events and errors as data.

use std::error::Error;
use std::{fs, io};

use mvcc_log_cdc::reader::ReadError;
use mvcc_log_cdc::{
    CdcError, ChangeStream, ErrorKind, Event, Events, Remedy, Row, Rowid, Source, Start, Step,
    StreamOptions,
};
use mvcc_log_testkit::corpus;
use mvcc_log_testkit::synthetic::{Growing, database_by_sqlite};

use crate::reading::{changes, from, keyed, read};

#[test]
fn a_stream_goes_on_in_another_thread() {
    fn is_send<T: Send + 'static>() {}
    fn is_shared<T: Send + Sync + 'static>() {}
    let _ = (is_send::<Events>, is_shared::<Event>, is_shared::<CdcError>, is_shared::<Source>);

    let source = Growing::shop(8);
    let mut stream =
        ChangeStream::open(&Source::open(&source.db).unwrap(), StreamOptions::new()).unwrap();
    for position in changes(&source.db).positions {
        stream = std::thread::spawn(move || stream.next_step().map(drop).map(|()| stream))
            .join()
            .unwrap()
            .unwrap();
        assert_eq!(stream.position(), Some(position));
    }
}

#[test]
fn owned_events_say_what_the_lent_steps_do() {
    for case in corpus() {
        let open = || {
            ChangeStream::open(
                &Source::open(case.db()).unwrap(),
                keyed(case.key()).starting(Start::Snapshot),
            )
            .unwrap()
        };
        let (mut stream, mut lent) = (open(), Vec::new());
        while let Some(step) = stream.next_step().unwrap() {
            let transaction = match step {
                Step::Transaction(transaction) => transaction,
                Step::Notice(notice) => {
                    lent.push(format!("{notice:?}"));
                    continue;
                }
                _ => panic!("a step that only a follower has"),
            };
            lent.extend(transaction.is_snapshot().then(|| "snapshot".to_owned()));
            lent.extend(transaction.schema_changes().iter().map(|change| format!("{change:?}")));
            let rows = transaction.for_each_row(|row| {
                let values = row.values().map(Vec::from_iter);
                let keys = [row.key().map(Vec::from_iter), row.old_key().map(Vec::from_iter)];
                lent.push(format!(
                    "{:?}",
                    (row.action(), row.table().name(), row.rowid(), values, keys)
                ));
                Ok::<_, CdcError>(())
            });
            rows.unwrap();
            lent.extend(transaction.header().map(|header| format!("{header:?}")));
            let meta = Vec::from_iter(transaction.meta());
            lent.push(format!("{:?}", (transaction.commit_ts(), transaction.position(), meta)));
        }
        let owned = open().into_events().map(|event| match event.unwrap() {
            Event::Snapshot => "snapshot".to_owned(),
            Event::Schema(change) => format!("{change:?}"),
            Event::Row(Row { action, table, rowid, values, key, old_key, .. }) => {
                format!("{:?}", (action, table.name(), rowid, values, [key, old_key]))
            }
            Event::Header(header) => format!("{header:?}"),
            Event::Commit(commit) => {
                format!("{:?}", (commit.commit_ts, commit.position, commit.meta))
            }
            Event::Notice(notice) => format!("{notice:?}"),
            other => panic!("{other:?}"),
        });
        assert!(owned.eq(lent), "{case:?}");
    }
}

#[test]
fn an_error_is_the_last_owned_event() {
    let source = Growing::with_unknown_table();
    let stream =
        ChangeStream::open(&Source::open(&source.db).unwrap(), StreamOptions::new()).unwrap();
    let mut events: Vec<_> = stream.into_events().collect();
    assert_eq!(events.pop().unwrap().unwrap_err().kind(), ErrorKind::Corrupt);
    assert_eq!(events.iter().filter(|event| matches!(event, Ok(Event::Commit(_)))).count(), 6);
}

#[test]
fn dropping_the_events_of_a_follower_ends_all_its_threads() {
    let (source, mut options) = (Growing::shop(8), StreamOptions::new());
    options.follow = true;
    // The stream's thread and the tailer's each hold this flag.
    let stop = options.stop.clone();
    let mut events =
        ChangeStream::open(&Source::open(&source.db).unwrap(), options).unwrap().into_events();
    assert!(events.any(|event| matches!(event, Ok(Event::Idle))));
    assert!(std::sync::Arc::strong_count(&stop) > 1);
    drop(events);
    mvcc_log_testkit::wait::eventually("the threads to end", || {
        std::sync::Arc::strong_count(&stop) == 1
    });
}

#[test]
fn an_error_has_its_file_place_and_cause_as_data() {
    let source = Growing::shop(8);
    let missing = source.db.with_file_name("missing.db");
    let error = Source::open(&missing).unwrap_err();
    assert_eq!((error.kind(), error.path()), (ErrorKind::Io, &*missing));
    assert_eq!(
        error.source().unwrap().downcast_ref::<io::Error>().unwrap().kind(),
        io::ErrorKind::NotFound
    );

    let (mut damaged, offset) = (source.bytes.clone(), source.frames[3].start);
    damaged[offset + 50] ^= 1;
    fs::write(&source.log, damaged).unwrap();
    let error = changes(&source.db).failure.unwrap();
    assert_eq!(
        (error.path(), error.offset(), error.remedy()),
        (&*source.log, Some(offset as u64), Remedy::InspectFrames)
    );
    assert!(matches!(error.source().unwrap().downcast_ref(), Some(ReadError::Corrupt { .. })));

    let folder = tempfile::tempdir().unwrap();
    let db = database_by_sqlite(
        folder.path(),
        "CREATE TABLE t(v); INSERT INTO t(rowid, v) VALUES(7, 'text')",
    );
    let mut bytes = fs::read(&db).unwrap();
    // The row is the end of page 2: its value's type, which now says that it is longer, and its four letters.
    let value_type = bytes.len() - 5;
    bytes[value_type] += 2;
    fs::write(&db, bytes).unwrap();
    let error = read(&db, from(Start::Snapshot)).failure.unwrap();
    assert_eq!(
        (error.path(), error.page(), error.table(), error.rowid()),
        (&*db, Some(2), Some("t"), Some(Rowid(7)))
    );
}
