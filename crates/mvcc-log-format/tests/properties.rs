//! The parsers against their encoders, and the borrowed protobuf views against prost.

use mvcc_log_format::portable::{Field, Stamp, find_message};
use mvcc_log_format::{
    CommitTs, DeleteIdentity, FormatError, FrameHeader, LogHeader, Op, OpBody, Record, Rowid, Salt,
    TableId, Value, Version, checksum, is_reserved_name, varint, wire,
};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use prost::Message;

/// Numbers of every width.
fn number() -> impl Strategy<Value = u64> {
    (any::<u64>(), 0..64u32).prop_map(|(bits, shift)| bits >> shift)
}

/// Bytes that often parse as protobuf, with known and unknown fields of every wire type.
fn message_like() -> impl Strategy<Value = Vec<u8>> {
    let keys = [8, 16, 24, 10, 18, 98, 106, 114, 32, 41, 45, 43, 44, 122];
    vec(
        prop_oneof![3 => 0..6u8, 3 => proptest::sample::select(keys.to_vec()), 1 => any::<u8>()],
        0..14,
    )
}

fn through_view(mut message: &[u8]) -> Result<wire::PortableTxn, FormatError> {
    let mut owned = wire::PortableTxn::default();
    while let Some(field) = Field::take(&mut message)? {
        match field {
            Field::EndOffset(offset) => owned.end_offset = Some(offset),
            Field::CommitTs(ts) => owned.commit_ts = Some(ts.0),
            Field::String(bytes) => owned.string_table.push(bytes.to_vec()),
            Field::Object { id, name_ref } => owned
                .object_map
                .push(wire::ObjectMap { mv_table_id: Some(id), name_ref: Some(name_ref) }),
            Field::Meta { key_ref, value_ref } => owned
                .meta
                .push(wire::MetaField { key_ref: Some(key_ref), value_ref: Some(value_ref) }),
            other => panic!("{other:?}"),
        }
    }
    Ok(owned)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 3000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn varints_come_back(value in number()) {
        let mut bytes = Vec::new();
        varint::encode(value, &mut bytes);
        prop_assert_eq!(bytes.len(), varint::len(value));
        prop_assert_eq!(varint::parse(&bytes), Some((value, &[][..])));
        prop_assert_eq!(varint::parse(&bytes[..bytes.len() - 1]), None);
    }

    #[test]
    fn ops_and_records_come_back(cells in vec((0..6u8, number(), vec(any::<u8>(), 0..70)), 0..12), padding in 0..140usize, rowid in number(), extension in vec(any::<u8>(), 0..4)) {
        let values = cells.iter().map(|(kind, number, bytes)| match kind {
            0 => Value::Integer(*number as i64),
            1 => Value::Integer(!*number as i64),
            2 => Value::Real(*number as f64 / 7.0),
            3 => Value::Text(bytes),
            4 => Value::Blob(bytes),
            _ => Value::Null,
        }).chain(std::iter::repeat_n(Value::Null, padding));
        let (mut stored, mut payload) = (Vec::new(), Vec::new());
        let record = Record::encode(values.clone(), &mut stored);
        prop_assert!(record.values().eq(values));
        let mut op = Op::new(TableId::new(-9).unwrap(), OpBody::UpsertRow { rowid: Rowid(rowid as i64), record });
        op.extension = &extension;
        op.encode(&mut payload);
        prop_assert_eq!(Op::parse(&payload), Ok((op, &[][..])));
        prop_assert_eq!(Op::needed_len(&payload), Ok(payload.len() as u64));
        for cut in [0, 5, 6, payload.len() / 2, payload.len() - 1] {
            prop_assert_eq!(Op::parse(&payload[..cut]), Err(FormatError::OpLength));
            prop_assert!((cut as u64 + 1..=payload.len() as u64).contains(&Op::needed_len(&payload[..cut]).unwrap()));
        }
    }

    #[test]
    fn the_metadata_view_reads_as_prost_does(message in message_like()) {
        let with_zeros = |mut owned: wire::PortableTxn| {
            for object in &mut owned.object_map {
                (_, _) = (object.mv_table_id.get_or_insert(0), object.name_ref.get_or_insert(0));
            }
            for field in &mut owned.meta {
                (_, _) = (field.key_ref.get_or_insert(0), field.value_ref.get_or_insert(0));
            }
            owned
        };
        prop_assert_eq!(through_view(&message).ok(), wire::PortableTxn::decode(&message[..]).ok().map(with_zeros));
    }

    #[test]
    fn the_metadata_view_writes_as_prost_does(end_offset in number(), ts in number(), string in vec(any::<u8>(), 0..200), id in any::<i64>(), reference in number()) {
        let (mut fields, mut block) = (Vec::new(), Vec::new());
        for field in [Field::String(&string), Field::Object { id, name_ref: reference }, Field::Meta { key_ref: 0, value_ref: reference }] {
            field.encode(&mut fields);
        }
        let stamp = Stamp { end_offset, commit_ts: CommitTs(ts) };
        stamp.encode_block(&fields, &mut block).unwrap();
        let message = find_message(&block, 1).unwrap().unwrap();
        prop_assert_eq!(block.len(), stamp.block_len(fields.len()));
        prop_assert_eq!(Stamp::split(message), Some((stamp, &fields[..])));
        prop_assert_eq!(through_view(message).unwrap().encode_to_vec(), message);
    }

    #[test]
    fn the_delete_view_reads_and_writes_as_prost_does(message in message_like(), rowid in any::<i64>()) {
        let is_record = |bytes: &Option<Vec<u8>>| bytes.as_ref().is_none_or(|bytes| bytes.is_empty() || Record::parse(bytes).is_ok());
        let owned = wire::DeleteExtension::decode(&message[..]).ok().filter(|owned| is_record(&owned.identity_record) && is_record(&owned.pk_record));
        prop_assert_eq!(DeleteIdentity::parse(&message).ok().map(|view| view.rowid.map(|rowid| rowid.0)), owned.map(|owned| owned.rowid));

        let owned = wire::DeleteExtension { identity_record: Some(vec![2, 9]), pk_record: Some(vec![2, 1, 7]), rowid: Some(rowid) }.encode_to_vec();
        let mut written = Vec::new();
        DeleteIdentity::parse(&owned).unwrap().encode(&mut written);
        prop_assert_eq!(written, owned);
    }

    #[test]
    fn the_checksum_is_crc32c_at_every_length_and_alignment(seed in any::<u32>(), bytes in vec(any::<u8>(), 0..1200), skip in 0..8usize) {
        let bytes = bytes.get(skip..).unwrap_or_default();
        let bit = |sum: u32, _| (sum >> 1) ^ (0x82f6_3b78 * (sum & 1));
        let bitwise = !bytes.iter().fold(!seed, |sum, &byte| (0..8).fold(sum ^ u32::from(byte), bit));
        prop_assert_eq!((checksum(seed, bytes), crc32c::crc32c_append(seed, bytes)), (bitwise, bitwise));
    }
}

#[test]
fn a_short_or_zeroed_header_is_an_empty_log_and_any_flipped_bit_an_error() {
    let header = LogHeader::new(Version::V3, Salt(7));
    assert_eq!(LogHeader::parse(&header.encode()), Ok(Some(header)));
    assert_eq!(LogHeader::parse(&header.encode()[..55]), Ok(None));
    assert_eq!(LogHeader::parse(&[0; 80]), Ok(None));
    for bit in 0..LogHeader::LEN * 8 {
        let mut bytes = header.encode();
        bytes[bit / 8] ^= 1 << (bit % 8);
        assert!(LogHeader::parse(&bytes).is_err(), "bit {bit}");
    }
}

#[test]
fn absurd_lengths_do_not_wrap() {
    let header = FrameHeader::plain(CommitTs(1), 1, u64::MAX - 10).with_extension(u64::MAX - 10, 1);
    assert_eq!([0, 48].map(|overhead| header.frame_len(overhead)), [u64::MAX; 2]);
    assert_eq!(TableId::from_root_page(i64::MIN), None);
    assert_eq!(
        [5, -5, 0].map(|page| TableId::from_root_page(page).map(TableId::get)),
        [Some(-5), Some(-5), None]
    );
}

#[test]
fn malformed_records_are_refused() {
    let huge = [10, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff];
    for bytes in
        [&[][..], &[0], &[3, 1], &[2, 10], &[2, 11], &[2, 1], &[2, 1, 7, 7], &[2, 0x81], &huge]
    {
        assert_eq!(Record::parse(bytes), Err(FormatError::Record), "{bytes:?}");
    }
    let nan = [&[2, 7][..], &f64::NAN.to_be_bytes()].concat();
    assert_eq!(Record::parse(&nan).unwrap().get(0), Some(Value::Null));
}

#[test]
fn reserved_names_are_prefixes_and_two_exact_names() {
    for name in
        ["sqlite_sequence", "__turso_internal_x", "turso_sync_x", "turso_cdc", "turso_cdc_version"]
    {
        assert!(is_reserved_name(name), "{name}");
    }
    for name in ["sqlite", "turso_cdc_mine", "turso_sync", "my_sqlite_notes"] {
        assert!(!is_reserved_name(name), "{name}");
    }
}
