//! The reader and the writer on the same frames, in memory.

use std::hint::black_box;

use criterion::{Criterion, Throughput};
use mvcc_log_bench::{Orders, WORKLOADS, fill, transactions, workload};
use mvcc_log_reader::format::{CommitTs, Position, Salt, checksum};
use mvcc_log_reader::{Input, Reader, ReaderOptions};
use mvcc_log_writer::{Commit, FrameEncoder};

fn main() -> anyhow::Result<()> {
    let mut criterion = Criterion::default().sample_size(20).configure_from_args();
    for name in WORKLOADS {
        let log = std::fs::read(workload(name, None)?.log())?;
        // In one array, as the reader's input is. With an allocation for each, half of the time went to fetching them.
        let transactions = transactions(&log)?;
        let (ops, lens): (_, Vec<usize>) =
            (transactions.concat(), transactions.iter().map(Vec::len).collect());
        let mut group = criterion.benchmark_group(name);
        group.throughput(Throughput::Bytes(log.len() as u64));
        group.bench_function("read", |bencher| {
            bencher.iter(|| {
                let mut reader = Reader::new(Input::slice(&log), ReaderOptions::new());
                while let Some(transaction) = reader.next_transaction().unwrap() {
                    let mut ops = transaction.ops();
                    while let Some(op) = ops.next_op().unwrap() {
                        black_box(transaction.target(&op));
                    }
                }
            });
        });
        let (mut encoder, mut commit) = (FrameEncoder::new(None), Commit::portable(CommitTs(0)));
        group.bench_function("write", |bencher| {
            bencher.iter(|| {
                let (mut at, mut ops) = (Position::start(Salt(1)), ops.iter().copied());
                for (ts, &len) in (1..).zip(&lens) {
                    fill(&mut commit, CommitTs(ts), ops.by_ref().take(len)).unwrap();
                    at = black_box(encoder.encode(&commit, &Orders, at).unwrap()).end;
                }
            });
        });
        let frames = mvcc_log_testkit::logs::frames(&log, 0);
        for (name, sum) in [
            ("checksum", checksum as fn(u32, &[u8]) -> u32),
            ("checksum by the crc32c crate", crc32c::crc32c_append),
        ] {
            group.bench_function(name, |bencher| {
                bencher
                    .iter(|| frames.iter().fold(0, |all, frame| all ^ sum(0, &log[frame.clone()])))
            });
        }
        group.finish();
    }
    Ok(())
}
