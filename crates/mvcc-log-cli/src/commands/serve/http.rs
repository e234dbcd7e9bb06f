//! Answers `/metrics` and `/health`: one request for each connection, and nothing that changes anything.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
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

pub(super) fn serve(
    listener: TcpListener,
    picture: Arc<dyn Fn() -> Picture + Send + Sync>,
) -> io::Result<()> {
    let accept = move || {
        let connections = Arc::new(());
        for stream in listener.incoming() {
            match stream {
                Ok(stream) if Arc::strong_count(&connections) <= MAX_CONNECTIONS => {
                    let (picture, counted) = (picture.clone(), connections.clone());
                    // A client that has gone or stalls needs no answer.
                    let _ = thread::Builder::new()
                        .spawn(move || drop((answer(stream, &*picture), counted)));
                }
                Ok(_) => {}
                // There may be no descriptor left for a while.
                Err(_) => thread::sleep(Duration::from_millis(100)),
            }
        }
    };
    thread::Builder::new().name("mvcc-log-http".into()).spawn(accept).map(drop)
}

fn answer(mut stream: TcpStream, picture: &dyn Fn() -> Picture) -> io::Result<()> {
    let request = read_request(&mut stream)?;
    let (status, kind, body) = match request.as_ref().map(|(method, path)| (&**method, &**path)) {
        None => ("400 Bad Request", TEXT, "this is no HTTP request, or too long a one\n".into()),
        Some(("GET" | "HEAD", "/metrics")) => {
            ("200 OK", OPEN_METRICS, picture().metrics().map_err(io::Error::other)?)
        }
        Some(("GET" | "HEAD", "/health")) => match picture().failures() {
            failures if failures.is_empty() => ("200 OK", TEXT, "ok\n".into()),
            failures => ("503 Service Unavailable", TEXT, failures.join("\n") + "\n"),
        },
        Some(("GET" | "HEAD", _)) => {
            ("404 Not Found", TEXT, "there are /metrics and /health\n".into())
        }
        Some(_) => ("405 Method Not Allowed", TEXT, "only GET and HEAD are answered\n".into()),
    };
    let mut response = format!(
        "HTTP/1.1 {status}\r\nContent-Type: {kind}\r\nContent-Length: {}\r\nAllow: GET, HEAD\r\n\
         X-Content-Type-Options: nosniff\r\nConnection: close\r\n\r\n",
        body.len()
    );
    if request.is_none_or(|(method, _)| method != "HEAD") {
        response += &body;
    }
    let (deadline, mut rest) = (Instant::now() + PATIENCE, response.as_bytes());
    while !rest.is_empty() {
        stream.set_write_timeout(left_until(deadline)?)?;
        rest = &rest[stream.write(rest)?..];
    }
    Ok(())
}

/// The method, and the path without its query.
fn read_request(stream: &mut TcpStream) -> io::Result<Option<(String, String)>> {
    let (deadline, mut bytes, mut filled) =
        (Instant::now() + PATIENCE, vec![0; MAX_REQUEST_LEN], 0);
    loop {
        stream.set_read_timeout(left_until(deadline)?)?;
        let count = stream.read(&mut bytes[filled..])?;
        filled += count;
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        match request.parse(&bytes[..filled]) {
            Ok(httparse::Status::Complete(_)) => {
                let path = request.path.and_then(|path| path.split('?').next());
                return Ok(request
                    .method
                    .zip(path)
                    .map(|(method, path)| (method.into(), path.into())));
            }
            Ok(httparse::Status::Partial) if count > 0 && filled < MAX_REQUEST_LEN => {}
            _ => return Ok(None),
        }
    }
}

fn left_until(deadline: Instant) -> io::Result<Option<Duration>> {
    deadline.checked_duration_since(Instant::now()).map(Some).ok_or(io::ErrorKind::TimedOut.into())
}
