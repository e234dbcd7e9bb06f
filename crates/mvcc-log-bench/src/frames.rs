//! The reader and the writer on the same frames, in memory and on one thread.

use std::hint::black_box;

use anyhow::Result;
use mvcc_log_reader::format::{CommitTs, Op, Position, Salt};
use mvcc_log_reader::{Input, Reader, ReaderOptions};
use mvcc_log_writer::{Commit, FrameEncoder};

use crate::{Orders, fill, transactions};

/// Verifies each frame, then walks and resolves its ops.
pub fn read(log: &[u8]) -> Result<()> {
    let mut reader = Reader::new(Input::slice(log), ReaderOptions::new());
    while let Some(transaction) = reader.next_transaction()? {
        let mut ops = transaction.ops();
        while let Some(op) = ops.next_op()? {
            black_box(transaction.target(&op));
        }
    }
    Ok(())
}

/// A log's transactions, ready to be written again.
pub struct Rewriter<'a> {
    /// In one array, as the reader's input is. With an allocation for each transaction, fetching takes half the time.
    ops: Vec<Op<'a>>,
    op_counts: Vec<usize>,
    commit: Commit,
    encoder: FrameEncoder,
}

impl<'a> Rewriter<'a> {
    /// Takes an unencrypted log apart.
    pub fn new(log: &'a [u8]) -> Result<Self> {
        let transactions = transactions(log)?;
        Ok(Self {
            ops: transactions.concat(),
            op_counts: transactions.iter().map(Vec::len).collect(),
            commit: Commit::portable(CommitTs(0)),
            encoder: FrameEncoder::new(None),
        })
    }

    /// Builds each commit from its ops, and frames it.
    pub fn write(&mut self) -> Result<()> {
        let (mut at, mut ops) = (Position::start(Salt(1)), self.ops.iter().copied());
        for (ts, &count) in (1..).zip(&self.op_counts) {
            fill(&mut self.commit, CommitTs(ts), ops.by_ref().take(count))?;
            at = black_box(self.encoder.encode(&self.commit, &Orders, at)?).end;
        }
        Ok(())
    }
}
