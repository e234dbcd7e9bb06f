//! Extension blocks and their protobuf, against prost.
#![no_main]

use mvcc_log_format::portable::{Field, Stamp, find_message};
use mvcc_log_format::{DeleteIdentity, wire};
use prost::Message;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = (find_message(bytes, 1), find_message(bytes, 2), Stamp::split(bytes));
    let mut rest = bytes;
    let fields: Result<Vec<_>, _> =
        std::iter::from_fn(|| Field::take(&mut rest).transpose()).collect();
    if let Ok(owned) = wire::PortableTxn::decode(bytes) {
        let strings = fields.unwrap().into_iter().filter_map(|field| {
            if let Field::String(string) = field { Some(string) } else { None }
        });
        assert!(strings.eq(owned.string_table.iter().map(Vec::as_slice)));
    }
    if let (Ok(view), Ok(owned)) =
        (DeleteIdentity::parse(bytes), wire::DeleteExtension::decode(bytes))
    {
        assert_eq!(view.rowid.map(|rowid| rowid.0), owned.rowid);
    }
});
