/// Why some bytes are not what the format allows. The caller knows where they came from and adds the place.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message is the variant's documentation")]
pub enum FormatError {
    #[error("the file does not start with the log magic")]
    LogMagic,
    #[error("log version {0} is not 2 or 3")]
    LogVersion(u8),
    #[error("the log header has unknown flags, a wrong length or non-zero reserved bytes")]
    LogHeaderFields,
    #[error("the log header's checksum does not match")]
    LogHeaderChecksum,
    #[error("no frame magic where a frame should start")]
    FrameMagic,
    #[error("the frame's flags contradict its extension size and record count")]
    FrameFlags,
    #[error("an extension frame stands in a version 2 log")]
    FrameVersion,
    #[error("the frame's length does not lead to a trailer")]
    FrameLength,
    #[error("the frame's checksum does not match")]
    FrameChecksum,
    #[error("the extension block does not hold the records that the frame declares")]
    ExtensionBlock,
    #[error("an extension record has unknown flags")]
    ExtensionFlags,
    #[error("malformed protobuf in an extension")]
    Protobuf,
    #[error("portable metadata refers to a string that is missing or not UTF-8")]
    StringReference,
    #[error("the object map has an invalid table id, or two names for one id")]
    ObjectMap,
    #[error("portable metadata disagrees with its frame about the end offset or commit timestamp")]
    MetadataMismatch,
    #[error("unknown op tag {0}")]
    OpTag(u8),
    #[error("an op has unknown flags or an invalid table id")]
    OpFields,
    #[error("an op runs past the end of the payload")]
    OpLength,
    #[error("the payload does not hold the number of ops that the frame declares")]
    OpCount,
    #[error("a database header op is malformed or repeated")]
    DatabaseHeader,
    #[error("a delete's extension names another rowid than the delete")]
    DeleteRowid,
    #[error("malformed SQLite record")]
    Record,
    #[error("a sqlite_schema row is not (type, name, table, root page, SQL)")]
    SchemaRow,
}
