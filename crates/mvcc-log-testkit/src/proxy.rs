//! Stands between a client and a test server, and loses answers.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// What follows the request whose answer is lost.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Then {
    /// The connection closes, and so does each later one at its request of that number.
    Again,
    /// The connection closes, and no other is accepted.
    Down,
    /// The connection stays open and says nothing.
    Silence,
}

pub struct Proxy {
    pub port: u16,
    counts: Arc<Counts>,
}

#[derive(Default)]
struct Counts {
    cuts: AtomicUsize,
    sent_bytes: AtomicUsize,
    away: Mutex<Option<Then>>,
    /// Added to each HTTP request.
    delay: Mutex<Duration>,
    connections: AtomicUsize,
    /// The head of each HTTP request.
    requests: Mutex<Vec<String>>,
}

impl Proxy {
    /// The server gets a connection's requests up to the `count`th that has `needle`, and its answer is lost. An
    /// empty needle counts bytes.
    pub fn start(server_port: u16, needle: &'static str, count: usize, then: Then) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = Self { port: listener.local_addr().unwrap().port(), counts: Arc::default() };
        let counts = proxy.counts.clone();
        std::thread::spawn(move || {
            for client in listener
                .incoming()
                .flatten()
                .filter(|_| then != Then::Down || counts.cuts.load(SeqCst) == 0)
            {
                let Ok(server) = TcpStream::connect(("127.0.0.1", server_port)) else { continue };
                let counts = counts.clone();
                std::thread::spawn(move || {
                    relay(&client, &server, needle.as_bytes(), count, then, &counts)
                });
            }
        });
        proxy
    }

    /// Loses nothing.
    pub fn counting(server_port: u16) -> Self {
        Self::start(server_port, "", usize::MAX, Then::Again)
    }

    /// Until this is set to `None` again, no request reaches the server.
    pub fn set_away(&self, how: Option<Then>) {
        *self.counts.away.lock().unwrap() = how;
    }

    pub fn set_delay(&self, delay: Duration) {
        *self.counts.delay.lock().unwrap() = delay;
    }

    pub fn cuts(&self) -> usize {
        self.counts.cuts.load(SeqCst)
    }

    pub fn connections(&self) -> usize {
        self.counts.connections.load(SeqCst)
    }

    /// The heads of the HTTP requests since the last call.
    pub fn take_requests(&self) -> Vec<String> {
        std::mem::take(&mut self.counts.requests.lock().unwrap())
    }

    /// How many bytes of requests it has seen.
    pub fn sent_bytes(&self) -> usize {
        self.counts.sent_bytes.load(SeqCst)
    }
}

fn relay(
    mut client: &TcpStream,
    mut server: &TcpStream,
    needle: &[u8],
    mut left: usize,
    then: Then,
    counts: &Counts,
) {
    let is_muted = &AtomicBool::new(false);
    counts.connections.fetch_add(1, SeqCst);
    let _ = (client.set_nodelay(true), server.set_nodelay(true));
    std::thread::scope(|scope| {
        scope.spawn(move || {
            let mut buffer = [0; 8192];
            while let Ok(len @ 1..) = server.read(&mut buffer) {
                name_the_proxy(&mut buffer[..len], server, client);
                if !is_muted.load(SeqCst) && client.write_all(&buffer[..len]).is_err() {
                    break;
                }
            }
            if !(is_muted.load(SeqCst) && then == Then::Silence) {
                let _ = client.shutdown(Shutdown::Both);
            }
        });
        let mut buffer = vec![0; 1 << 20];
        while let Ok(len @ 1..) = client.read(&mut buffer) {
            match *counts.away.lock().unwrap() {
                Some(Then::Silence) => is_muted.store(true, SeqCst),
                Some(_) => break,
                None => {}
            }
            if is_muted.load(SeqCst) {
                continue;
            }
            let text = String::from_utf8_lossy(&buffer[..len.min(4096)]);
            let head = text.split_once("\r\n\r\n").map(|(head, _)| head.to_owned());
            if let Some(head) = head.filter(|head| head.contains(" HTTP/1.1")) {
                counts.requests.lock().unwrap().push(head);
                let delay = *counts.delay.lock().unwrap();
                std::thread::sleep(delay);
            }
            let hits: Vec<_> = (0..len).filter(|&at| buffer[at..len].starts_with(needle)).collect();
            is_muted.store(hits.len() >= left, SeqCst);
            let _ = server.write_all(&buffer[..hits.get(left).copied().unwrap_or(len)]);
            counts.sent_bytes.fetch_add(len, SeqCst);
            left = left.saturating_sub(hits.len());
            if left == 0 {
                counts.cuts.fetch_add(1, SeqCst);
                if then != Then::Silence {
                    break;
                }
            }
        }
        // The server acts on what it has got and then hangs up. Only then is the client cut off.
        let _ = server.shutdown(Shutdown::Write);
    });
}

/// A Kafka client goes on at the address that the broker tells it, which is a host and then a 32-bit port.
fn name_the_proxy(answer: &mut [u8], server: &TcpStream, client: &TcpStream) {
    let (Ok(server), Ok(proxy)) = (server.peer_addr(), client.local_addr()) else { return };
    let [told, own] =
        [server, proxy].map(|at| [&b"127.0.0.1\0\0"[..], &at.port().to_be_bytes()].concat());
    while let Some(at) = answer.windows(told.len()).position(|window| window == told) {
        answer[at..][..own.len()].copy_from_slice(&own);
    }
}
