use std::collections::VecDeque;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::{fmt, io};

use mvcc_log_reader::ReadAt;

use crate::{Listed, Short, Store, copy_all, lock};

const MAX_LEN_OF_ONE_STORE: usize = 8 << 20;
const MAX_LEN_OF_PROCESS: usize = 16 << 20;
/// What an object costs besides its bytes.
const OVERHEAD: usize = 256;

static LEN_OF_PROCESS: AtomicUsize = AtomicUsize::new(0);

/// A store that keeps the objects it created last in memory, so that reading them back takes no request.
pub struct Recent {
    store: Arc<dyn Store>,
    /// The oldest first.
    kept: Mutex<VecDeque<Kept>>,
}

struct Kept {
    name: String,
    bytes: Arc<Vec<u8>>,
}

impl Drop for Kept {
    fn drop(&mut self) {
        LEN_OF_PROCESS.fetch_sub(self.bytes.len() + OVERHEAD, Ordering::Relaxed);
    }
}

impl Recent {
    /// A layer over `store`.
    pub fn over(store: Arc<dyn Store>) -> Self {
        Self { store, kept: Mutex::default() }
    }

    /// Frees what it has in memory.
    pub fn forget(&self) {
        *self.kept() = VecDeque::new();
    }

    fn keep(&self, name: &str, bytes: &dyn ReadAt) -> io::Result<()> {
        let (mut kept, len) = (self.kept(), bytes.size()? as usize);
        let fits = |kept: &VecDeque<Kept>| {
            let own: usize = kept.iter().map(|kept| kept.bytes.len() + OVERHEAD).sum();
            own + len <= MAX_LEN_OF_ONE_STORE
                && LEN_OF_PROCESS.load(Ordering::Relaxed) + len <= MAX_LEN_OF_PROCESS
        };
        while !fits(&kept) {
            if len > MAX_LEN_OF_ONE_STORE || kept.pop_front().is_none() {
                return Ok(());
            }
        }
        let mut copy = Vec::with_capacity(len);
        copy_all(bytes, &mut copy)?;
        LEN_OF_PROCESS.fetch_add(copy.len() + OVERHEAD, Ordering::Relaxed);
        kept.push_back(Kept { name: name.into(), bytes: Arc::new(copy) });
        Ok(())
    }

    fn kept(&self) -> MutexGuard<'_, VecDeque<Kept>> {
        lock(&self.kept)
    }
}

impl Store for Recent {
    fn location(&self) -> &Path {
        self.store.location()
    }

    fn is_sealed(&self) -> bool {
        self.store.is_sealed()
    }

    fn list_after(&self, name: &str) -> io::Result<Vec<Listed>> {
        self.store.list_after(name)
    }

    fn has(&self, name: &str) -> io::Result<bool> {
        self.store.has(name)
    }

    fn open(&self, name: &str) -> io::Result<Arc<dyn ReadAt>> {
        let kept =
            self.kept().iter().rfind(|kept| kept.name == name).map(|kept| kept.bytes.clone());
        kept.map_or_else(|| self.store.open(name), |bytes| Ok(bytes))
    }

    fn create(&self, name: &str, bytes: &dyn ReadAt) -> io::Result<()> {
        self.store.create(name, bytes).and_then(|()| self.keep(name, bytes))
    }

    fn delete(&self, names: &[String]) -> io::Result<()> {
        self.kept().retain(|kept| !names.contains(&kept.name));
        self.store.delete(names)
    }

    fn replace(&self, name: &str, bytes: &dyn ReadAt) -> io::Result<()> {
        self.kept().retain(|kept| kept.name != name);
        self.store.replace(name, bytes)
    }

    fn read_short(&self, name: &str) -> io::Result<Option<Short>> {
        self.store.read_short(name)
    }
}

impl fmt::Debug for Recent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.store.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Folder;

    #[test]
    fn the_newest_objects_are_read_from_memory_up_to_a_limit() {
        let folder = tempfile::tempdir().unwrap();
        let store = Recent::over(Arc::new(Folder::at(folder.path())));
        let names = ["a", "b", "c", "long"];
        for (name, megabytes) in names.into_iter().zip([3, 3, 3, 9]) {
            store.create(name, &vec![7; megabytes << 20]).unwrap();
            std::fs::remove_file(folder.path().join(name)).unwrap();
        }
        let in_memory = || names.map(|name| store.open(name).is_ok());
        assert_eq!(in_memory(), [false, true, true, false]);
        assert!(!store.has("b").unwrap());
        store.delete(&["b".into()]).unwrap();
        assert_eq!(in_memory(), [false, false, true, false]);
        store.forget();
        assert_eq!((in_memory(), LEN_OF_PROCESS.load(Ordering::Relaxed)), ([false; 4], 0));
    }
}
