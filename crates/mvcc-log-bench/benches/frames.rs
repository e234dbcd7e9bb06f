//! The reader, the writer and the checksum under criterion.

use criterion::{Criterion, Throughput};
use mvcc_log_bench::frames::{Rewriter, read};
use mvcc_log_bench::{WORKLOADS, workload};
use mvcc_log_reader::format::checksum;

fn main() -> anyhow::Result<()> {
    let mut criterion = Criterion::default().sample_size(20).configure_from_args();
    for name in WORKLOADS {
        let log = std::fs::read(workload(name, None)?.log())?;
        let mut rewriter = Rewriter::new(&log)?;
        let mut group = criterion.benchmark_group(name);
        group.throughput(Throughput::Bytes(log.len() as u64));
        group.bench_function("read", |bencher| bencher.iter(|| read(&log).unwrap()));
        group.bench_function("write", |bencher| bencher.iter(|| rewriter.write().unwrap()));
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
