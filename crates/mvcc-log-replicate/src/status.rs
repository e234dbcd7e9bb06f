use mvcc_log_cdc::{
    CdcError, ChangeStream, ErrorKind, Position, Source, Start, Step, StreamOptions,
};

/// How far a position is behind its source.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Lag {
    /// The source has so many transactions after it, in so many bytes of log. None means up to date.
    #[non_exhaustive]
    Transactions {
        /// The number of transactions.
        count: u64,
        /// Their stored size.
        bytes: u64,
    },
    /// A checkpoint has removed what follows it, for this reason, so catching up takes a snapshot.
    Gap(String),
}

/// Counts what the source has after `position`. A position of another history is an error.
pub fn lag(source: &Source, position: Position, options: &StreamOptions) -> Result<Lag, CdcError> {
    let options = options.plainly(Start::After(position));
    let count = || {
        let mut stream = ChangeStream::open(source, options)?;
        let (mut count, mut bytes) = (0, 0);
        while let Some(step) = stream.next_step()? {
            if let Step::Transaction(transaction) = step {
                count += 1;
                bytes += transaction
                    .frame()
                    .map_or(0, |frame| frame.position().offset - frame.frame().offset);
            }
        }
        Ok(Lag::Transactions { count, bytes })
    };
    count().or_else(|error: CdcError| {
        if error.kind() == ErrorKind::Gap { Ok(Lag::Gap(error.cause())) } else { Err(error) }
    })
}
