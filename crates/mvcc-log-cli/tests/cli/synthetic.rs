//! Sources made for a test.

pub(crate) use mvcc_log_testkit::synthetic::*;
