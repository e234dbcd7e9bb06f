//! A layer over a store that encrypts and authenticates all that an archive knows of its database.
//!
//! Segments are compressed before they come here. The lease's notes and the guard stay clear, since they tell nothing of the database.

mod blocks;
mod keys;

use std::collections::HashSet;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};
use std::{fmt, io};

use mvcc_log_crypto::{Cipher, Key, Sealer};
use mvcc_log_reader::ReadAt;
use mvcc_log_store::{Listed, Short, Store, copy_all, present};

pub(crate) use self::blocks::BrokenSeal;
use self::blocks::{Binding, Opened, Sealing, broken, looks_sealed, opened_len};
use self::keys::{Keys, NAMES};
use super::{Numbers, catalog, damaged, is_guard, is_numbered, newer_format, note, start_in};
use crate::{ErrorKind, HistoryError, Remedy, lock};

/// Format 3 in sealed objects.
pub(super) const SEALED_FORMAT: u32 = 4;
/// Its nonces are long enough to be random.
const CIPHER: Cipher = Cipher::Aegis256;
const NONCE_LEN: usize = 32;

/// A store whose objects are sealed with a key of their own, which the user's keys wrap.
pub struct Sealed {
    store: Arc<dyn Store>,
    user_key: Key,
    /// Whether it is a staging folder, whose files are all sealed, and are renamed.
    is_staging: bool,
    known: Mutex<Known>,
}

#[derive(Default)]
struct Known {
    opened: Option<(Key, Sealer, Keys)>,
    /// Whether a listing has missed a copy of the keys.
    lacks_copy: bool,
    /// The start marks of a prune whose seal has been checked. A reader goes by their name alone, so a listing checks them.
    starts: HashSet<String>,
}

/// Whether an object of this name is the note with a sealed archive's keys.
pub fn is_keys(name: &str) -> bool {
    NAMES.contains(&name)
}

/// The error for a sealed archive that is opened with no key.
pub(super) fn needs_key(path: &Path) -> HistoryError {
    HistoryError::new(ErrorKind::Key, path, "this archive is sealed", Remedy::GiveArchiveKey)
}

impl Sealed {
    /// `store` itself if there is no key. Nothing is read yet.
    pub fn over(store: Arc<dyn Store>, key: Option<&Key>) -> Arc<dyn Store> {
        key.map_or(store.clone(), |key| Arc::new(Self::new(store, key, false)))
    }

    /// Like [`over`](Self::over), for a staging folder. What another key has sealed there can no longer be read.
    pub fn over_staging(store: Arc<dyn Store>, key: Option<&Key>) -> Arc<dyn Store> {
        key.map_or(store.clone(), |key| Arc::new(Self::new(store, key, true)))
    }

    fn new(store: Arc<dyn Store>, key: &Key, is_staging: bool) -> Self {
        Self { store, user_key: key.clone(), is_staging, known: Mutex::default() }
    }

    /// Makes `new_keys` the only keys that open the archive in `store`. No other object is written.
    pub fn rekey(store: Arc<dyn Store>, key: &Key, new_keys: &[Key]) -> Result<(), HistoryError> {
        let (path, sealed) = (store.location().to_owned(), Self::new(store, key, false));
        let rewrap = || {
            let mut known = lock(&sealed.known);
            sealed.load(&mut known)?;
            let (inner, ..) =
                known.opened.as_ref().ok_or_else(|| io::Error::from(io::ErrorKind::NotFound))?;
            sealed.store_copies(&Keys::wrapping(inner, new_keys).map_err(io::Error::other)?)
        };
        rewrap().map_err(HistoryError::io(&path))
    }

    fn refuse(&self, cause: &str, remedy: impl Into<Remedy>) -> io::Error {
        io::Error::other(HistoryError::new(ErrorKind::Key, self.location(), cause, remedy))
    }

    /// The copies of the keys that can be understood.
    fn read_copies(&self) -> impl Iterator<Item = io::Result<Keys>> {
        let read =
            |name: &&str| Ok(self.store.read_short(name)?.and_then(|it| note::decode(&it.bytes)));
        NAMES.iter().map(read).filter_map(Result::transpose)
    }

    fn store_copies(&self, keys: &Keys) -> io::Result<()> {
        NAMES.iter().try_for_each(|name| self.store.replace(name, &note::encode(keys)))?;
        // An empty delete syncs a folder, which makes the new names durable.
        self.store.delete(&[])
    }

    /// Reads the keys, unless they are known or the store has no archive yet.
    fn load(&self, known: &mut Known) -> io::Result<()> {
        if known.opened.is_some() {
            return Ok(());
        }
        let mut has_keys = false;
        for keys in self.read_copies() {
            let keys = keys?;
            if keys.format > SEALED_FORMAT {
                return Err(io::Error::other(newer_format(self.location(), keys.format)));
            }
            has_keys = true;
            if let Some(inner) = keys.unwrap(&self.user_key) {
                return known.open(inner, keys);
            }
        }
        if self.is_staging {
            return Ok(());
        }
        if has_keys {
            return Err(self.refuse("the archive key is wrong", Remedy::GiveArchiveKey));
        }
        let objects = present(self.store.list())?.unwrap_or_default();
        let is_history = |it: &&Listed| is_numbered(&it.name) && !is_guard(&it.name);
        match objects.iter().rfind(is_history) {
            None => Ok(()),
            // Another writer has just begun it.
            Some(_) if self.read_copies().next().is_some() => self.load(known),
            Some(last) if is_keys(&last.name) || looks_sealed(&*self.store.open(&last.name)?)? => {
                let path = self.location().join(NAMES[0]);
                Err(io::Error::other(damaged(&path, "both copies of the keys are lost")))
            }
            Some(_) => Err(self.refuse(
                "an archive key is given, and this archive is not sealed",
                Remedy::SealCopy,
            )),
        }
    }

    /// The sealer for a write, which is the first of the archive if it has no keys yet.
    fn sealer_for_writing(&self) -> io::Result<Sealer> {
        let mut known = lock(&self.known);
        self.load(&mut known)?;
        if known.opened.is_none() {
            let inner = Key::random().map_err(io::Error::other)?;
            let keys = Keys::wrapping(&inner, std::slice::from_ref(&self.user_key))
                .map_err(io::Error::other)?;
            match self.store.create(NAMES[0], &note::encode(&keys)) {
                Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
                Err(_) if !self.is_staging => self.load(&mut known)?,
                Err(_) => self.store_copies(&keys).and_then(|()| known.open(inner, keys))?,
                Ok(()) => known.open(inner, keys)?,
            }
            known.lacks_copy = true;
        }
        let (_, sealer, keys) =
            known.opened.as_ref().ok_or_else(|| io::Error::other("its keys have vanished"))?;
        let sealer = sealer.clone();
        if known.lacks_copy {
            // The user's keys may have been changed since these were read.
            let latest = self.read_copies().next().transpose()?;
            self.store_copies(latest.as_ref().unwrap_or(keys))?;
            known.lacks_copy = false;
        }
        Ok(sealer)
    }

    fn is_sealed_name(&self, name: &str) -> bool {
        let is_history =
            Numbers::parse(name).is_some() || start_in(name).is_some() || name == catalog::NAME;
        is_history || (self.is_staging && !is_keys(name))
    }

    fn binding(&self, sealer: Sealer, name: &str) -> Binding {
        Binding { sealer, name: if self.is_staging { String::new() } else { name.into() } }
    }

    fn opened(&self, name: &str, stored: Arc<dyn ReadAt>) -> io::Result<Opened> {
        let mut known = lock(&self.known);
        self.load(&mut known)?;
        let sealer = known.opened.as_ref().map(|(_, sealer, _)| sealer.clone());
        drop(known);
        Opened::new(self.binding(sealer.ok_or_else(broken)?, name), stored)
    }

    /// The bytes to store under `name`; `None` if that object stays clear.
    fn sealing<'a>(&self, name: &str, bytes: &'a dyn ReadAt) -> io::Result<Option<Sealing<'a>>> {
        let seal = || Sealing::new(self.binding(self.sealer_for_writing()?, name), bytes);
        self.is_sealed_name(name).then(seal).transpose()
    }

    fn is_forged_start(&self, name: &str) -> io::Result<bool> {
        if start_in(name).is_none() || lock(&self.known).starts.contains(name) {
            return Ok(false);
        }
        match self.open(name) {
            Ok(_) => {
                lock(&self.known).starts.insert(name.into());
                Ok(false)
            }
            Err(error)
                if matches!(error.kind(), io::ErrorKind::InvalidData | io::ErrorKind::NotFound) =>
            {
                Ok(true)
            }
            Err(error) => Err(error),
        }
    }
}

impl Known {
    fn open(&mut self, inner: Key, keys: Keys) -> io::Result<()> {
        let sealer = Sealer::new(CIPHER, &inner).map_err(io::Error::other)?;
        self.opened = Some((inner, sealer, keys));
        Ok(())
    }
}

impl Store for Sealed {
    fn location(&self) -> &Path {
        self.store.location()
    }

    fn is_sealed(&self) -> bool {
        true
    }

    fn list_after(&self, after: &str) -> io::Result<Vec<Listed>> {
        let (listed, mut objects) = (self.store.list_after(after)?, Vec::new());
        let mut known = lock(&self.known);
        self.load(&mut known)?;
        let copies = listed.iter().filter(|object| is_keys(&object.name)).count();
        known.lacks_copy |= after.is_empty() && copies < NAMES.len() && known.opened.is_some();
        drop(known);
        for Listed { name, len } in listed {
            let is_sealed = self.is_sealed_name(&name);
            // Objects of format 1 have no seal, so anyone could have put them there.
            let is_clear_history = is_numbered(&name) && !is_sealed && !is_guard(&name);
            if !is_clear_history && !self.is_forged_start(&name)? {
                objects.push(Listed { len: if is_sealed { opened_len(len) } else { len }, name });
            }
        }
        Ok(objects)
    }

    fn has(&self, name: &str) -> io::Result<bool> {
        self.store.has(name)
    }

    fn open(&self, name: &str) -> io::Result<Arc<dyn ReadAt>> {
        let stored = self.store.open(name)?;
        Ok(if self.is_sealed_name(name) { Arc::new(self.opened(name, stored)?) } else { stored })
    }

    fn create(&self, name: &str, bytes: &dyn ReadAt) -> io::Result<()> {
        let sealed = self.sealing(name, bytes)?;
        self.store.create(name, sealed.as_ref().map_or(bytes, |sealed| sealed))
    }

    fn delete(&self, names: &[String]) -> io::Result<()> {
        self.store.delete(names)
    }

    fn replace(&self, name: &str, bytes: &dyn ReadAt) -> io::Result<()> {
        let sealed = self.sealing(name, bytes)?;
        self.store.replace(name, sealed.as_ref().map_or(bytes, |sealed| sealed))
    }

    fn read_short(&self, name: &str) -> io::Result<Option<Short>> {
        let Some(short) = self.store.read_short(name)? else { return Ok(None) };
        if !self.is_sealed_name(name) {
            return Ok(Some(short));
        }
        let mut bytes = Vec::new();
        copy_all(&self.opened(name, Arc::new(short.bytes))?, &mut bytes)?;
        Ok(Some(Short { bytes, age: short.age }))
    }

    fn neighbour(&self, location: &str) -> io::Result<Arc<dyn Store>> {
        self.store.neighbour(location)
    }

    fn stop_waiting_at(&self, stop: &Arc<AtomicBool>) {
        self.store.stop_waiting_at(stop);
    }
}

impl fmt::Debug for Sealed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.store.fmt(f)
    }
}
