//! One HTTP attempt, under object_store's retries.
//!
//! object_store keeps a refusal's status only as text, and beside the answer's body, which can echo a session token. So
//! refusals become a [`Failure`] here, before it sees them. Its one timeout would also cut off a slow, healthy transfer.

use std::collections::btree_map::{BTreeMap, Entry};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant, SystemTime};

use futures_util::StreamExt;
use object_store::ClientOptions;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpRequest, HttpResponse, HttpService, ReqwestConnector,
};
use tokio::time::timeout;

use super::PART_LEN;
use super::failure::{Cause, Failure};
use crate::lock;

/// How long a server may say nothing.
const SILENCE: Duration = Duration::from_secs(7);
/// Nothing tells how far an upload has come, so it gets the time that it takes at this many bytes a second.
const UPLOAD_SPEED: f64 = (1 << 20) as f64;
/// On a slower line, each upload that runs out of time doubles that for the next, up to this factor.
const MAX_SLOWNESS: u32 = 64;
const MAX_ANSWER_LEN: usize = 2 * PART_LEN as usize;

/// The server's clock as it answered.
#[derive(Clone)]
pub(super) struct AnsweredAt(pub(super) SystemTime);

#[derive(Debug)]
pub(super) struct Connector {
    /// The file that the options' certificates came from.
    pub(super) ca_bundle: Option<String>,
}

impl HttpConnector for Connector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        // A client has its own certificates and connections, so stores with equal options share one.
        static CLIENTS: Mutex<BTreeMap<String, HttpClient>> = Mutex::new(BTreeMap::new());
        let mut clients = lock(&CLIENTS);
        let http = match clients.entry(format!("{:?} {options:?}", self.ca_bundle)) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(new) => new.insert(ReqwestConnector::default().connect(options)?).clone(),
        };
        Ok(HttpClient::new(Transport { http, slowness: AtomicU32::new(1) }))
    }
}

#[derive(Debug)]
struct Transport {
    http: HttpClient,
    slowness: AtomicU32,
}

#[async_trait::async_trait]
impl HttpService for Transport {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let host = request.uri().authority().map_or("", |authority| authority.as_str());
        let server = host.rsplit('@').next().unwrap_or_default().to_owned();
        self.exchange(request).await.map_err(|cause| Failure { server, cause }.into())
    }
}

impl Transport {
    async fn exchange(&self, request: HttpRequest) -> Result<HttpResponse, Cause> {
        let (mut head, body) = self.send(request).await?.into_parts();
        let promised =
            head.headers.get("content-length").and_then(|len| len.to_str().ok()?.parse().ok());
        let mut whole = Vec::with_capacity(promised.unwrap_or(0).min(MAX_ANSWER_LEN));
        let mut pieces = body.bytes_stream();
        while let Some(piece) = timeout(SILENCE, pieces.next()).await.map_err(|_| Cause::Silent)? {
            let piece = piece?;
            if whole.len() + piece.len() > MAX_ANSWER_LEN {
                return Err(Cause::TooLong);
            }
            whole.extend_from_slice(&piece);
        }
        if !head.status.is_success() {
            return Err(Cause::refused(head.status, &head.headers, &whole));
        }
        let date = head.headers.get("date").and_then(|date| date.to_str().ok());
        if let Some(Ok(date)) = date.map(httpdate::parse_http_date) {
            head.extensions.insert(AnsweredAt(date));
        }
        Ok(HttpResponse::from_parts(head, whole.into()))
    }

    async fn send(&self, request: HttpRequest) -> Result<HttpResponse, Cause> {
        let upload = Duration::from_secs_f64(request.body().content_length() as f64 / UPLOAD_SPEED);
        let (slowness, start) = (self.slowness.load(Ordering::Relaxed), Instant::now());
        let answer = timeout(SILENCE + upload * slowness, self.http.execute(request)).await;
        // A small upload says nothing of the line's speed.
        if upload > Duration::from_millis(100) {
            match &answer {
                Err(_) => self.slowness.store(MAX_SLOWNESS.min(slowness * 2), Ordering::Relaxed),
                Ok(Ok(_)) if start.elapsed() < upload => self.slowness.store(1, Ordering::Relaxed),
                Ok(_) => {}
            }
        }
        Ok(answer.map_err(|_| Cause::Silent)??)
    }
}
