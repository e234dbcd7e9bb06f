//! Records, ops, and the SQL in schema rows.
#![no_main]

use mvcc_log_format::{Op, Record, SchemaRow, TableId};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(record) = Record::parse(bytes) {
        assert_eq!(record.values().count(), record.len());
        assert!(Record::encode(record.values(), &mut Vec::new()).values().eq(record.values()));
        let _ = SchemaRow::parse(record);
    }
    if let Ok((op, rest)) = Op::parse(bytes) {
        assert_eq!(Op::needed_len(bytes), Ok((bytes.len() - rest.len()) as u64));
        let mut again = Vec::new();
        op.encode(&mut again);
        assert_eq!(Op::parse(&again), Ok((op, &[][..])));
    }
    if let Ok(sql) = str::from_utf8(bytes) {
        let _ = mvcc_log_cdc::Table::parse(TableId::SCHEMA, "t", sql);
    }
});
