use crate::protobuf::{self, take_field};
use crate::{FormatError, Record, Rowid};

const OLD_RECORD: u64 = 1;
const KEY: u64 = 2;
const ROWID: u64 = 3;

/// What a delete says about its row: a borrowed [`DeleteExtension`](crate::wire::DeleteExtension).
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeleteIdentity<'a> {
    /// The whole old row, for `sqlite_schema` only.
    pub old_record: Option<Record<'a>>,
    /// The primary key, in declared key order.
    pub key: Option<Record<'a>>,
    /// The rowid, which the op has too.
    pub rowid: Option<Rowid>,
}

impl<'a> DeleteIdentity<'a> {
    /// Parses an op's extension bytes.
    #[inline(always)]
    pub fn parse(mut extension: &'a [u8]) -> Result<Self, FormatError> {
        let (mut old_record, mut key, mut rowid): (&[u8], &[u8], _) = (&[], &[], None);
        while !extension.is_empty() {
            match take_field(&mut extension)? {
                (OLD_RECORD, value) => old_record = value.bytes()?,
                (KEY, value) => key = value.bytes()?,
                (ROWID, value) => rowid = Some(Rowid(protobuf::unzigzag(value.varint()?))),
                _ => {}
            }
        }
        let record =
            |bytes: &'a [u8]| (!bytes.is_empty()).then(|| Record::parse(bytes)).transpose();
        Ok(Self { old_record: record(old_record)?, key: record(key)?, rowid })
    }

    /// Appends the extension bytes.
    #[inline]
    pub fn encode(&self, out: &mut Vec<u8>) {
        for (number, record) in [(OLD_RECORD, self.old_record), (KEY, self.key)] {
            if let Some(record) = record {
                protobuf::put_bytes_field(number, record.as_bytes(), out);
            }
        }
        if let Some(rowid) = self.rowid {
            protobuf::put_varint_field(ROWID, protobuf::zigzag(rowid.0), out);
        }
    }
}
