//! Answers `/metrics` and `/health`: one request for each connection, and nothing that changes anything.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::thread;
use std::time::{Duration, Instant};

use super::metrics::Picture;

const MAX_CONNECTIONS: usize = 64;
const MAX_REQUEST_LEN: usize = 16 << 10;
const MAX_HEADERS: usize = 100;
/// For a whole request, and again for its answer.
const PATIENCE: Duration = Duration::from_secs(5);
const TEXT: &str = "text/plain; charset=utf-8";
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// A status, a content type and a body.
type Answer = (&'static str, &'static str, String);
/// A method and a path, and where the answer goes.
type Question = (Option<(String, String)>, Sender<Answer>);

pub(super) fn serve(
    listener: TcpListener,
    picture: impl Fn() -> Picture + Send + 'static,
) -> io::Result<()> {
    // One thread makes all pages: metrics can take megabytes, which the allocator would keep for each thread.
    let (asker, questions) = channel::<Question>();
    thread::Builder::new().name("mvcc-log-pages".into()).spawn(move || {
        for (request, to) in questions {
            let request = request.as_ref().map(|(method, path)| (&**method, &**path));
            let _ = to.send(page(request, &picture));
        }
    })?;
    let accept = move || {
        let connections = Arc::new(());
        for stream in listener.incoming() {
            match stream {
                Ok(stream) if Arc::strong_count(&connections) <= MAX_CONNECTIONS => {
                    let (asker, counted) = (asker.clone(), connections.clone());
                    // A client that has gone or stalls needs no answer.
                    let _ = thread::Builder::new()
                        .spawn(move || drop((answer(stream, &asker), counted)));
                }
                Ok(_) => {}
                // There may be no descriptor left for a while.
                Err(_) => thread::sleep(Duration::from_millis(100)),
            }
        }
    };
    thread::Builder::new().name("mvcc-log-http".into()).spawn(accept).map(drop)
}

fn page(request: Option<(&str, &str)>, picture: impl Fn() -> Picture) -> Answer {
    match request {
        None => ("400 Bad Request", TEXT, "this is no HTTP request, or too long a one\n".into()),
        Some(("GET" | "HEAD", "/metrics")) => match picture().metrics() {
            Ok(metrics) => ("200 OK", OPEN_METRICS, metrics),
            Err(error) => ("500 Internal Server Error", TEXT, format!("{error}\n")),
        },
        Some(("GET" | "HEAD", "/health")) => match picture().health() {
            Ok(text) => ("200 OK", TEXT, text + "\n"),
            Err(failures) => ("503 Service Unavailable", TEXT, failures.join("\n") + "\n"),
        },
        Some(("GET" | "HEAD", _)) => {
            ("404 Not Found", TEXT, "there are /metrics and /health\n".into())
        }
        Some(_) => ("405 Method Not Allowed", TEXT, "only GET and HEAD are answered\n".into()),
    }
}

fn answer(mut stream: TcpStream, asker: &Sender<Question>) -> io::Result<()> {
    let (request, (to, answered)) = (read_request(&mut stream)?, channel());
    let wants_body = request.as_ref().is_none_or(|(method, _)| method != "HEAD");
    asker.send((request, to)).map_err(io::Error::other)?;
    let (status, kind, body) = answered.recv().map_err(io::Error::other)?;
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: {kind}\r\nContent-Length: {}\r\nAllow: GET, HEAD\r\n\
         X-Content-Type-Options: nosniff\r\nConnection: close\r\n\r\n",
        body.len()
    );
    let deadline = Instant::now() + PATIENCE;
    for mut rest in [head.as_bytes(), if wants_body { body.as_bytes() } else { &[] }] {
        while !rest.is_empty() {
            stream.set_write_timeout(left_until(deadline)?)?;
            rest = &rest[stream.write(rest)?..];
        }
    }
    Ok(())
}

/// The method, and the path without its query.
fn read_request(stream: &mut TcpStream) -> io::Result<Option<(String, String)>> {
    let deadline = Instant::now() + PATIENCE;
    let (mut bytes, mut filled) = (vec![0; MAX_REQUEST_LEN], 0);
    loop {
        stream.set_read_timeout(left_until(deadline)?)?;
        let count = stream.read(&mut bytes[filled..])?;
        filled += count;
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        match request.parse(&bytes[..filled]) {
            Ok(httparse::Status::Complete(_)) => {
                let path = request.path.and_then(|path| path.split('?').next());
                let found = request.method.zip(path);
                return Ok(found.map(|(method, path)| (method.into(), path.into())));
            }
            Ok(httparse::Status::Partial) if count > 0 && filled < MAX_REQUEST_LEN => {}
            _ => return Ok(None),
        }
    }
}

fn left_until(deadline: Instant) -> io::Result<Option<Duration>> {
    deadline.checked_duration_since(Instant::now()).map(Some).ok_or(io::ErrorKind::TimedOut.into())
}
