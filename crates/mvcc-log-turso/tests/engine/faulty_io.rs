//! The platform's I/O with chosen writes, syncs and cuts failing, and a power cut on request.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use mvcc_log_turso::turso_core::io::FileSyncType;
use mvcc_log_turso::turso_core::{
    Buffer, Clock, Completion, CompletionError, File, IO, MonotonicInstant, OpenFlags, PlatformIO,
    Result, WallClockInstant,
};

#[derive(Default)]
struct Plan {
    count: usize,
    failing: Range<usize>,
    failed: Vec<String>,
    /// Each file as of its last sync.
    durable: HashMap<String, Vec<u8>>,
}

pub(crate) struct FaultyIo {
    platform: PlatformIO,
    plan: Arc<Mutex<Plan>>,
}

impl FaultyIo {
    pub(crate) fn new() -> Arc<Self> {
        Arc::new(Self { platform: PlatformIO::new().unwrap(), plan: Arc::default() })
    }

    /// Fails these of the operations to come, counted from 0.
    pub(crate) fn fail(&self, operations: Range<usize>) {
        let mut plan = self.plan.lock().unwrap();
        (plan.count, plan.failing) = (0, operations);
    }

    /// The operations that failed, such as `sync db-log`.
    pub(crate) fn failed(&self) -> Vec<String> {
        self.plan.lock().unwrap().failed.clone()
    }

    /// Takes back all that was not synced. The files must be closed.
    pub(crate) fn cut_power(&self) {
        for (path, bytes) in &self.plan.lock().unwrap().durable {
            std::fs::write(path, bytes).unwrap();
        }
    }
}

impl Clock for FaultyIo {
    fn current_time_monotonic(&self) -> MonotonicInstant {
        self.platform.current_time_monotonic()
    }

    fn current_time_wall_clock(&self) -> WallClockInstant {
        self.platform.current_time_wall_clock()
    }
}

impl IO for FaultyIo {
    fn open_file(&self, path: &str, flags: OpenFlags, direct: bool) -> Result<Arc<dyn File>> {
        let file = self.platform.open_file(path, flags, direct)?;
        // The engine's temporary files are not under test.
        if !path.contains("app.db") {
            return Ok(file);
        }
        let mut plan = self.plan.lock().unwrap();
        plan.durable.entry(path.into()).or_insert_with(|| std::fs::read(path).unwrap());
        Ok(Arc::new(FaultyFile { file, path: path.into(), plan: self.plan.clone() }))
    }

    fn remove_file(&self, path: &str) -> Result<()> {
        self.platform.remove_file(path)
    }
}

struct FaultyFile {
    file: Arc<dyn File>,
    path: String,
    plan: Arc<Mutex<Plan>>,
}

impl FaultyFile {
    fn attempt(&self, operation: &'static str) -> Result<()> {
        let mut plan = self.plan.lock().unwrap();
        plan.count += 1;
        if !plan.failing.contains(&(plan.count - 1)) {
            return Ok(());
        }
        plan.failed.push(format!("{operation} {}", self.path.rsplit('.').next().unwrap()));
        Err(CompletionError::IOError(ErrorKind::StorageFull, operation).into())
    }
}

impl File for FaultyFile {
    /// A failed write to the log leaves its first half behind.
    fn pwrite(&self, offset: u64, buffer: Arc<Buffer>, done: Completion) -> Result<Completion> {
        if let Err(error) = self.attempt("write") {
            if self.path.ends_with("-log") {
                let half = Arc::new(Buffer::new(buffer.as_slice()[..buffer.len() / 2].to_vec()));
                drop(self.file.pwrite(offset, half, Completion::new_write(|_| {}))?);
            }
            return Err(error);
        }
        self.file.pwrite(offset, buffer, done)
    }

    fn sync(&self, done: Completion, _sync_type: FileSyncType) -> Result<Completion> {
        self.attempt("sync")?;
        self.plan
            .lock()
            .unwrap()
            .durable
            .insert(self.path.clone(), std::fs::read(&self.path).unwrap());
        done.complete(0);
        Ok(done)
    }

    fn truncate(&self, length: u64, done: Completion) -> Result<Completion> {
        self.attempt("cut").and_then(|()| self.file.truncate(length, done))
    }

    fn pread(&self, offset: u64, done: Completion) -> Result<Completion> {
        self.file.pread(offset, done)
    }

    fn size(&self) -> Result<u64> {
        self.file.size()
    }

    fn lock_file(&self, _exclusive: bool) -> Result<()> {
        Ok(())
    }

    fn unlock_file(&self) -> Result<()> {
        Ok(())
    }
}
