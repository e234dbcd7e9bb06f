//! A store in S3, Google Cloud Storage or Azure, or in a server that speaks one's protocol and has conditional writes.

mod azure;
mod client;
mod failure;
mod google;
mod object;
mod profile;
mod s3;
mod settings;
mod transport;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;
use std::{fmt, io};

use mvcc_log_reader::ReadAt;
use object_store::list::PaginatedListOptions;
use object_store::path::Path as Key;
use object_store::{ListResult, ObjectStoreExt, PutMode, PutPayload};

use self::client::{Api, Client, runtime};
use self::object::{Fetched, Object};
use crate::{Cloud, Listed, Location, LocationError, MAX_SHORT_LEN, Short, Store, lock, present};

/// The most that one request carries, each way.
const PART_LEN: u64 = 8 << 20;
/// S3's limit. Parts grow for an object that would need more.
const MAX_PARTS: u64 = 10_000;

/// The objects directly under one prefix of a bucket.
///
/// - An error that trying again may cure is [`TimedOut`](io::ErrorKind::TimedOut) or
///   [`ConnectionRefused`](io::ErrorKind::ConnectionRefused). A write that ends so may have happened.
/// - A write whose answer is lost is repeated, so [`AlreadyExists`](io::ErrorKind::AlreadyExists) may be about the
///   caller's own object.
/// - Up to 8 MiB, only one of two rival writes succeeds. Above that, the name is checked before the upload only.
/// - An object of the last listing opens without a request, so its first read may find it gone.
pub struct Bucket {
    location: PathBuf,
    prefix: Key,
    client: Client,
    /// The size of each object that was listed last, or written since.
    sizes: Mutex<HashMap<String, u64>>,
}

impl Bucket {
    /// The store under this prefix, with the cloud's settings among these environment variables.
    pub fn new(
        cloud: Cloud,
        bucket: &str,
        prefix: &str,
        variables: impl IntoIterator<Item = (String, String)>,
    ) -> Result<Self, LocationError> {
        let place =
            Location::Bucket { cloud, bucket: bucket.into(), prefix: prefix.into() }.to_string();
        let refuse = |cause, remedy| LocationError { place: place.clone(), cause, remedy };
        let prefix =
            Key::parse(prefix).map_err(|error| refuse(error.to_string(), "correct the prefix"))?;
        let variables = settings::trimmed(variables);
        let (client, remedy) = match cloud {
            Cloud::S3 => (s3::client(bucket, variables), "check the AWS_* variables"),
            Cloud::Google => (google::client(bucket, variables), "check the GOOGLE_* variables"),
            Cloud::Azure => (azure::client(bucket, variables), "check the AZURE_* variables"),
        };
        let client = client.map_err(|cause| refuse(cause, remedy))?;
        Ok(Self { location: place.into(), prefix, client, sizes: Mutex::default() })
    }

    /// Has it repeat a request for this long, with a warning in the log, while the server stalls or throttles.
    pub fn with_patience(mut self, patience: Duration) -> Self {
        self.client.patience = patience;
        self
    }

    fn put(&self, key: &Key, whole: &PutPayload, mode: &PutMode) -> io::Result<()> {
        let put = |api: Arc<dyn Api>, key: Key| {
            let (whole, mode) = (whole.clone(), mode.clone());
            async move { api.put_opts(&key, whole, mode.into()).await }
        };
        self.client.ask(key, put).map(drop)
    }

    fn key(&self, name: &str) -> io::Result<Key> {
        Key::parse(format!("{}/{name}", self.prefix))
            .map_err(|error| io::Error::new(io::ErrorKind::InvalidInput, error))
    }

    /// `None` for a folder that was made in a web console, which is an object with the prefix's own name.
    fn name_of(&self, key: &Key) -> Option<String> {
        Some(key.prefix_match(&self.prefix)?.next()?.as_ref().to_owned())
    }

    /// A server may disregard `after`.
    fn for_each_page(&self, after: &str, mut visit: impl FnMut(ListResult)) -> io::Result<()> {
        let folder = Some(format!("{}/", self.prefix)).filter(|folder| folder != "/");
        let has_offset = !after.is_empty() && self.client.takes_offsets;
        let mut options = PaginatedListOptions {
            offset: has_offset.then(|| folder.clone().unwrap_or_default() + after),
            delimiter: Some("/".into()),
            ..Default::default()
        };
        loop {
            let page = self.client.ask(&self.prefix, |api, _| {
                let (folder, asked) = (folder.clone(), options.clone());
                async move { api.list_paginated(folder.as_deref(), asked).await }
            })?;
            visit(page.result);
            options.page_token = page.page_token.filter(|token| !token.is_empty());
            if options.page_token.is_none() {
                return Ok(());
            }
        }
    }

    fn sizes(&self) -> MutexGuard<'_, HashMap<String, u64>> {
        lock(&self.sizes)
    }

    fn create_in_parts(&self, key: &Key, bytes: &dyn ReadAt, len: u64) -> io::Result<()> {
        let upload =
            self.client.ask(key, |api, key| async move { api.create_multipart(&key).await })?;
        let part_len = PART_LEN.max(len.div_ceil(MAX_PARTS));
        let parts = (0..len.div_ceil(part_len)).map(|index| {
            let offset = index * part_len;
            let part = read(bytes, offset, part_len.min(len - offset))?;
            self.client.ask(key, |api, key| {
                let (part, upload) = (part.clone(), upload.clone());
                async move { api.put_part(&key, &upload, index as usize, part).await }
            })
        });
        let outcome = parts.collect::<io::Result<Vec<_>>>().and_then(|parts| {
            self.client.ask(key, |api, key| {
                let (parts, upload) = (parts.clone(), upload.clone());
                async move { api.complete_multipart(&key, &upload, parts).await }
            })
        });
        if outcome.is_err() {
            // Parts cost money until they are dropped. The server may be away, so nobody waits for this.
            let (api, key) = (self.client.api.clone(), key.clone());
            runtime()?.spawn(async move { api.abort_multipart(&key, &upload).await });
        }
        outcome.map(drop)
    }
}

impl Store for Bucket {
    fn location(&self) -> &Path {
        &self.location
    }

    fn folders(&self) -> io::Result<Vec<String>> {
        let mut names = Vec::new();
        self.for_each_page("", |page| {
            names.extend(page.common_prefixes.iter().filter_map(|folder| self.name_of(folder)));
        })?;
        names.sort_unstable();
        Ok(names)
    }

    fn list_after(&self, after: &str) -> io::Result<Vec<Listed>> {
        let mut objects = Vec::new();
        self.for_each_page(after, |page| {
            objects.extend(page.objects.iter().filter_map(|object| {
                let name = self.name_of(&object.location).filter(|name| **name > *after)?;
                Some(Listed { name, len: object.size })
            }));
        })?;
        objects.sort_unstable();
        let mut sizes = self.sizes();
        sizes.retain(|name, _| **name <= *after);
        sizes.extend(objects.iter().map(|object| (object.name.clone(), object.len)));
        Ok(objects)
    }

    fn has(&self, name: &str) -> io::Result<bool> {
        Ok(present(object::fetch(&self.client, &self.key(name)?, 0..1))?.is_some())
    }

    fn open(&self, name: &str) -> io::Result<Arc<dyn ReadAt>> {
        let size = self.sizes().get(name).copied();
        Ok(Arc::new(Object::open(self.client.clone(), self.key(name)?, size)?))
    }

    fn create(&self, name: &str, bytes: &dyn ReadAt) -> io::Result<()> {
        let (key, len) = (self.key(name)?, bytes.size()?);
        if len > PART_LEN {
            if self.has(name)? {
                return Err(io::ErrorKind::AlreadyExists.into());
            }
            self.create_in_parts(&key, bytes, len)?;
        } else {
            self.put(&key, &read(bytes, 0, len)?, &PutMode::Create)?;
        }
        self.sizes().insert(name.to_owned(), len);
        Ok(())
    }

    fn delete(&self, names: &[String]) -> io::Result<()> {
        // One at a time, since a request for many has no order.
        for name in names {
            self.sizes().remove(name);
            let key = self.key(name)?;
            present(self.client.ask(&key, |api, key| async move { api.delete(&key).await }))?;
        }
        Ok(())
    }

    fn replace(&self, name: &str, bytes: &dyn ReadAt) -> io::Result<()> {
        self.sizes().remove(name);
        self.put(&self.key(name)?, &read(bytes, 0, bytes.size()?)?, &PutMode::Overwrite)
    }

    fn read_short(&self, name: &str) -> io::Result<Option<Short>> {
        let fetched = present(object::fetch(&self.client, &self.key(name)?, 0..MAX_SHORT_LEN))?;
        Ok(fetched.map(|Fetched { bytes, age, .. }| Short { bytes: bytes.into(), age }))
    }

    fn neighbour(&self, location: &str) -> io::Result<Arc<dyn Store>> {
        match [Path::new(location), &self.location].map(Location::parse) {
            [
                Ok(Location::Bucket { cloud, bucket, prefix }),
                Ok(Location::Bucket { cloud: own_cloud, bucket: own, .. }),
            ] if (cloud, &bucket) == (own_cloud, &own) => Ok(Arc::new(Self {
                location: location.into(),
                prefix: Key::parse(prefix).map_err(io::Error::other)?,
                client: self.client.clone(),
                sizes: Mutex::default(),
            })),
            _ => Err(io::Error::new(io::ErrorKind::InvalidInput, "it is not in the same bucket")),
        }
    }

    fn stop_waiting_at(&self, stop: &Arc<AtomicBool>) {
        self.client.stop_waiting_at(stop);
    }
}

/// A derived one would show the client's credentials.
impl fmt::Debug for Bucket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Bucket").field(&self.location).finish()
    }
}

fn read(bytes: &dyn ReadAt, offset: u64, len: u64) -> io::Result<PutPayload> {
    let mut part = vec![0; len as usize];
    if bytes.read_fully_at(&mut part, offset)? < part.len() {
        return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the bytes to store ended early"));
    }
    Ok(part.into())
}
