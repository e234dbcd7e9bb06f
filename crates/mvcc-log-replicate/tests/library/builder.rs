//! Logs that are built in memory.

use mvcc_log_cdc::{CdcError, ChangeStream, Step, StreamOptions, Value};
use mvcc_log_replicate::{BuildError, LogBuilder};

/// A line for each transaction.
fn read(log: &LogBuilder) -> Vec<String> {
    let mut stream = ChangeStream::open(&log.source(), StreamOptions::new()).unwrap();
    let mut lines = Vec::new();
    while let Some(step) = stream.next_step().unwrap() {
        let Step::Transaction(transaction) = step else {
            panic!("a built log gives only transactions")
        };
        let created = transaction.schema_changes().iter().map(|change| change.object().name());
        let mut parts: Vec<_> = created.map(|name| format!("create {name}")).collect();
        let visited = transaction.for_each_row(|row| {
            let values: Vec<_> = row.values().into_iter().flatten().collect();
            parts.push(format!(
                "{} {} {} {values:?}",
                row.action().as_str(),
                row.table().name(),
                row.rowid()
            ));
            Ok::<_, CdcError>(())
        });
        visited.unwrap();
        lines.push(parts.join(", "));
    }
    lines
}

#[test]
fn a_transaction_holds_its_net_effect_on_each_row() -> Result<(), BuildError> {
    let (mut log, [one, two]) = (LogBuilder::new(), [1, 2].map(|number| [Value::Integer(number)]));
    assert!(read(&log).is_empty());
    log.create_table(r#"CREATE TABLE "my ""T"""(v)"#)?
        .commit()
        .create_table("CREATE TABLE [u](v)")?;
    log.insert("U", -1, &one)?.update("u", -1, &two)?.insert("u", 5, &one)?.commit();
    log.insert("u", 9, &one)?.delete("u", 9)?.commit();
    log.delete("u", -1)?.insert("u", -1, &one)?.update("u", 5, &two)?.delete("u", 5)?.commit();
    log.insert("u", 6, &one)?;
    assert_eq!(
        read(&log),
        [
            r#"create my "T""#,
            "create u, insert u -1 [Integer(2)], insert u 5 [Integer(1)]",
            "update u -1 [Integer(1)], delete u 5 []",
        ]
    );
    Ok(())
}

#[test]
fn what_no_database_would_do_is_refused_and_leaves_no_trace() -> Result<(), BuildError> {
    let mut log = LogBuilder::new();
    log.create_table("CREATE TABLE t(v)")?.insert("t", 1, &[Value::Null])?.commit();
    assert!(matches!(log.create_table("CREATE TABLE"), Err(BuildError::Sql(_))));
    assert!(matches!(log.create_table("DROP TABLE t"), Err(BuildError::Sql(_))));
    assert!(matches!(log.create_table("CREATE TABLE T(w)"), Err(BuildError::TableExists(_))));
    assert!(matches!(log.delete("u", 1), Err(BuildError::NoSuchTable(_))));
    assert!(matches!(log.insert("t", 1, &[]), Err(BuildError::RowExists { .. })));
    assert!(matches!(log.update("t", 2, &[]), Err(BuildError::NoSuchRow { .. })));
    assert!(matches!(log.delete("t", 2), Err(BuildError::NoSuchRow { .. })));
    assert_eq!(read(log.commit()), ["create t, insert t 1 [Null]"]);
    Ok(())
}
