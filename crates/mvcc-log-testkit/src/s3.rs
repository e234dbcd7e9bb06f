//! A real S3 server: SeaweedFS, on loopback and in a temporary folder.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;

use crate::wait::{PATIENCE, comes_true};

/// Names the `weed` program, if that is not on the PATH.
pub const WEED_VARIABLE: &str = "MVCC_LOG_WEED";
/// The bucket that a new server has.
pub const BUCKET: &str = "bucket";
/// The id of the one key that the server knows.
pub const KEY_ID: &str = "test-key-id";
/// That key's secret.
pub const SECRET: &str = "test-key-secret";

const SERVICES: [&str; 4] = ["s3", "master", "volume", "filer"];
/// Each has a second port, for gRPC, this far above its first.
const TO_GRPC: u16 = 10_000;
const OPTIONS: &str = "server -dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -s3 -s3.port.iceberg=0 \
    -master.volumeSizeLimitMB=256 -volume.max=40 -volume.minFreeSpace=0 -master.telemetry=false \
    -filer.localSocket=filer.sock -s3.localSocket=s3.sock";

/// A running server, which is killed when this is dropped.
pub struct Server {
    folder: TempDir,
    ports: [u16; 4],
    process: Option<Child>,
}

impl Server {
    /// Starts one on free ports, with an empty [`BUCKET`]. It takes about 17 seconds to warm up.
    pub fn start() -> Self {
        let mut server =
            Self { folder: tempfile::tempdir().unwrap(), ports: [0; 4], process: None };
        // Another test may take a port before the server does.
        let is_up = (0..3).any(|_| {
            server.ports = [(); 4].map(|()| free_ports());
            server.folder = tempfile::tempdir().unwrap();
            server.launch()
        });
        assert!(is_up, "weed did not start:\n{}", server.log());
        server.create_bucket(BUCKET);
        server
    }

    /// Adds a bucket.
    pub fn create_bucket(&self, name: &str) {
        let mut shell =
            (self.weed().args(["shell", &format!("-master=127.0.0.1:{}", self.ports[1])]))
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .stderr(Stdio::piped())
                .spawn()
                .unwrap();
        writeln!(shell.stdin.take().unwrap(), "s3.bucket.create -name {name}").unwrap();
        let output = shell.wait_with_output().unwrap();
        assert!(String::from_utf8_lossy(&output.stdout).contains("created bucket"), "{output:?}");
    }

    /// The port of its S3 service on 127.0.0.1, for a proxy.
    pub fn port(&self) -> u16 {
        self.ports[0]
    }

    /// The variables for a client.
    pub fn environment(&self) -> Vec<(String, String)> {
        environment(self.port())
    }

    /// Kills it. Its objects stay.
    pub fn stop(&mut self) {
        if let Some(mut process) = self.process.take() {
            let _ = process.kill();
            let _ = process.wait();
        }
    }

    /// Starts it again on the same ports.
    pub fn restart(&mut self) {
        assert!(self.launch(), "weed did not start again:\n{}", self.log());
    }

    fn launch(&mut self) -> bool {
        self.stop();
        let mut command = self.weed();
        command.args(OPTIONS.split_whitespace());
        for (service, port) in SERVICES.iter().zip(self.ports) {
            command.arg(format!("-{service}.port={port}"));
        }
        let log = File::create(self.folder.path().join("weed.log")).unwrap();
        command.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log);
        let process = self.process.insert(command.spawn().unwrap_or_else(|error| {
            panic!("cannot start weed: {error}; run `cargo xtask services`, or set {WEED_VARIABLE}")
        }));
        let mut has_ended = false;
        let has_settled = comes_true(|| {
            has_ended = process.try_wait().unwrap().is_some();
            has_ended || is_ready(self.ports)
        });
        has_settled && !has_ended
    }

    fn weed(&self) -> Command {
        let mut command = Command::new(std::env::var_os(WEED_VARIABLE).unwrap_or("weed".into()));
        command.current_dir(self.folder.path()).env("HOME", self.folder.path());
        command.envs([("AWS_ACCESS_KEY_ID", KEY_ID), ("AWS_SECRET_ACCESS_KEY", SECRET)]);
        // A new server would wait for its peers before it made a second volume.
        command.env("WEED_MASTER_VOLUME_GROWTH_COPY_1", "1");
        command
    }

    fn log(&self) -> String {
        fs::read_to_string(self.folder.path().join("weed.log")).unwrap_or_default()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stop();
    }
}

/// A new server may take one write, and then stalls the rest until it has warmed up. So it is asked for room twice.
fn is_ready(ports: [u16; 4]) -> bool {
    let has_room = || -> io::Result<bool> {
        let (mut master, mut answer) =
            (TcpStream::connect(("127.0.0.1", ports[1]))?, String::new());
        master.set_read_timeout(Some(PATIENCE))?;
        master.write_all(
            format!("GET /dir/assign?collection={BUCKET} HTTP/1.0\r\n\r\n").as_bytes(),
        )?;
        master.read_to_string(&mut answer)?;
        Ok(answer.contains("\"fid\""))
    };
    let is_ready = ports.iter().all(|&port| TcpStream::connect(("127.0.0.1", port)).is_ok())
        && (0..2).all(|_| has_room().unwrap_or(false));
    if !is_ready {
        // Asking costs the server more than a look at a file would.
        std::thread::sleep(std::time::Duration::from_millis(100));
    }
    is_ready
}

/// A free port whose gRPC port is free too. Both lie below those that Linux gives to clients, so that they stay free
/// while the server is stopped.
fn free_ports() -> u16 {
    let is_free = |port| TcpListener::bind(("127.0.0.1", port)).is_ok();
    let mut ports = std::iter::repeat_with(|| fastrand::u16(10_000..20_000)).take(1000);
    ports.find(|&port| is_free(port) && is_free(port + TO_GRPC)).expect("a port is free")
}

/// The variables for a client of this loopback port. They override a developer's own, and with keys among them no
/// client asks a cloud's metadata address.
pub fn environment(port: u16) -> Vec<(String, String)> {
    let endpoint = format!("http://127.0.0.1:{port}");
    let variables = [
        ("AWS_ENDPOINT_URL", endpoint.as_str()),
        ("AWS_ENDPOINT_URL_S3", ""),
        ("AWS_ACCESS_KEY_ID", KEY_ID),
        ("AWS_SECRET_ACCESS_KEY", SECRET),
        ("AWS_SESSION_TOKEN", ""),
        ("AWS_REGION", "us-east-1"),
    ];
    variables.map(|(name, value)| (name.to_owned(), value.to_owned())).into()
}
