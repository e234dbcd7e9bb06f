//! A store in S3, or in a server that speaks its protocol and honours `If-None-Match`.

mod client;
mod failure;
mod object;
mod profile;
mod settings;
mod transport;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;
use std::{fmt, io};

use mvcc_log_reader::ReadAt;
use object_store::aws::AmazonS3;
use object_store::list::{PaginatedListOptions, PaginatedListStore};
use object_store::multipart::MultipartStore;
use object_store::path::Path as Key;
use object_store::{ObjectStore, ObjectStoreExt, PutMode, PutPayload};

use self::client::{Client, runtime};
use self::object::Object;
use crate::{Listed, Location, LocationError, Short, Store, lock, present};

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
pub struct S3 {
    location: PathBuf,
    prefix: Key,
    client: Client,
    /// The size of each object that was listed last, or written since.
    sizes: Mutex<HashMap<String, u64>>,
}

impl S3 {
    /// The store at `s3://BUCKET/PREFIX`, with the `AWS_*` settings among these environment variables.
    pub fn new(
        bucket: &str,
        prefix: &str,
        variables: impl IntoIterator<Item = (String, String)>,
    ) -> Result<Self, LocationError> {
        let place = Location::S3 { bucket: bucket.into(), prefix: prefix.into() }.to_string();
        let refuse = |cause, remedy| LocationError { place: place.clone(), cause, remedy };
        let prefix =
            Key::parse(prefix).map_err(|error| refuse(error.to_string(), "correct the prefix"))?;
        let client = settings::client(bucket, variables)
            .map_err(|cause| refuse(cause, "check the AWS_* variables"))?;
        Ok(Self { location: place.into(), prefix, client, sizes: Mutex::default() })
    }

    /// Has it repeat a request for this long, with a warning in the log, while the server stalls or throttles.
    pub fn with_patience(mut self, patience: Duration) -> Self {
        self.client.patience = patience;
        self
    }

    fn put(&self, key: &Key, whole: &PutPayload, mode: &PutMode) -> io::Result<()> {
        let put = |s3: AmazonS3, key: Key| {
            let (whole, mode) = (whole.clone(), mode.clone());
            async move { s3.put_opts(&key, whole, mode.into()).await }
        };
        self.client.ask(key, put).map(drop)
    }

    fn key(&self, name: &str) -> io::Result<Key> {
        Key::parse(format!("{}/{name}", self.prefix))
            .map_err(|error| io::Error::new(io::ErrorKind::InvalidInput, error))
    }

    fn sizes(&self) -> MutexGuard<'_, HashMap<String, u64>> {
        lock(&self.sizes)
    }

    fn create_in_parts(&self, key: &Key, bytes: &dyn ReadAt, len: u64) -> io::Result<()> {
        let upload =
            self.client.ask(key, |s3, key| async move { s3.create_multipart(&key).await })?;
        let part_len = PART_LEN.max(len.div_ceil(MAX_PARTS));
        let parts = (0..len.div_ceil(part_len)).map(|index| {
            let offset = index * part_len;
            let part = read(bytes, offset, part_len.min(len - offset))?;
            self.client.ask(key, |s3, key| {
                let (part, upload) = (part.clone(), upload.clone());
                async move { s3.put_part(&key, &upload, index as usize, part).await }
            })
        });
        let outcome = parts.collect::<io::Result<Vec<_>>>().and_then(|parts| {
            self.client.ask(key, |s3, key| {
                let (parts, upload) = (parts.clone(), upload.clone());
                async move { s3.complete_multipart(&key, &upload, parts).await }
            })
        });
        if outcome.is_err() {
            // Parts cost money until they are dropped. The server may be away, so nobody waits for this.
            let (s3, key) = (self.client.s3.clone(), key.clone());
            runtime()?.spawn(async move { s3.abort_multipart(&key, &upload).await });
        }
        outcome.map(drop)
    }
}

impl Store for S3 {
    fn location(&self) -> &Path {
        &self.location
    }

    fn list_after(&self, after: &str) -> io::Result<Vec<Listed>> {
        let folder = Some(format!("{}/", self.prefix)).filter(|folder| folder != "/");
        let mut options = PaginatedListOptions {
            offset: (!after.is_empty()).then(|| folder.clone().unwrap_or_default() + after),
            delimiter: Some("/".into()),
            ..Default::default()
        };
        let mut objects = Vec::new();
        loop {
            let page = self.client.ask(&self.prefix, |s3, _| {
                let (folder, asked) = (folder.clone(), options.clone());
                async move { s3.list_paginated(folder.as_deref(), asked).await }
            })?;
            // A folder that was made in a web console is an object with the prefix's own name.
            objects.extend(page.result.objects.iter().filter_map(|object| {
                let name = object.location.prefix_match(&self.prefix)?.next()?;
                (name.as_ref() > after)
                    .then(|| Listed { name: name.as_ref().to_owned(), len: object.size })
            }));
            options.page_token = page.page_token.filter(|token| !token.is_empty());
            if options.page_token.is_none() {
                break;
            }
        }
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
            present(self.client.ask(&key, |s3, key| async move { s3.delete(&key).await }))?;
        }
        Ok(())
    }

    fn replace(&self, name: &str, bytes: &dyn ReadAt) -> io::Result<()> {
        self.sizes().remove(name);
        self.put(&self.key(name)?, &read(bytes, 0, bytes.size()?)?, &PutMode::Overwrite)
    }

    fn read_short(&self, name: &str) -> io::Result<Option<Short>> {
        present(object::fetch_short(&self.client, &self.key(name)?))
    }

    fn neighbour(&self, location: &str) -> io::Result<Arc<dyn Store>> {
        match [Path::new(location), &self.location].map(Location::parse) {
            [Ok(Location::S3 { bucket, prefix }), Ok(Location::S3 { bucket: own, .. })]
                if bucket == own =>
            {
                Ok(Arc::new(Self {
                    location: location.into(),
                    prefix: Key::parse(prefix).map_err(io::Error::other)?,
                    client: self.client.clone(),
                    sizes: Mutex::default(),
                }))
            }
            _ => Err(io::Error::new(io::ErrorKind::InvalidInput, "it is not in the same bucket")),
        }
    }

    fn stop_waiting_at(&self, stop: &Arc<AtomicBool>) {
        self.client.stop_waiting_at(stop);
    }
}

/// A derived one would show the client's credentials.
impl fmt::Debug for S3 {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("S3").field(&self.location).finish()
    }
}

fn read(bytes: &dyn ReadAt, offset: u64, len: u64) -> io::Result<PutPayload> {
    let mut part = vec![0; len as usize];
    if bytes.read_fully_at(&mut part, offset)? < part.len() {
        return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the bytes to store ended early"));
    }
    Ok(part.into())
}
