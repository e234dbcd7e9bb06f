//! A NATS server of its own, and a client for looking into it.

use std::fs::File;
use std::path::Path;
use std::process::{Child, Command};

use async_nats::jetstream::message::StreamMessage;
use async_nats::jetstream::{self, Context};
use futures_util::{StreamExt, TryStreamExt};
use mvcc_log_testkit::wait::eventually;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::free_port;

pub struct Nats {
    pub folder: TempDir,
    process: Option<Child>,
    pub port: u16,
}

impl Nats {
    /// `prepare` may add files to the server's folder, and returns lines for the configuration.
    pub fn start_with(prepare: impl FnOnce(&Path) -> String) -> Self {
        let (folder, port) = (tempfile::tempdir().unwrap(), free_port());
        let settings = format!(
            "listen: 127.0.0.1:{port}\nserver_name: n{port}\njetstream {{ store_dir: store }}\n{}\n",
            prepare(folder.path())
        );
        std::fs::write(folder.path().join("server.conf"), settings).unwrap();
        let mut server = Self { folder, process: None, port };
        server.launch();
        server
    }

    pub fn cluster() -> Vec<Self> {
        let ports = [(); 3].map(|()| free_port());
        let routes = ports.map(|port| format!("\"nats://127.0.0.1:{port}\"")).join(", ");
        let node = |port| {
            Self::start_with(|_| {
                format!(
                    "cluster {{ name: test, listen: \"127.0.0.1:{port}\", routes: [{routes}] }}"
                )
            })
        };
        ports.into_iter().map(node).collect()
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn launch(&mut self) {
        // Debian puts it in /usr/sbin, which only root has on the PATH.
        let program = Some("/usr/sbin/nats-server")
            .filter(|path| Path::new(path).exists())
            .unwrap_or("nats-server");
        let mut command = Command::new(std::env::var_os("MVCC_LOG_NATS").unwrap_or(program.into()));
        let log = self.folder().join("server.log");
        command
            .args(["--config", "server.conf"])
            .current_dir(self.folder())
            .stderr(File::create(&log).unwrap());
        self.process = Some(command.spawn().expect("nats-server is installed"));
        // A connection proves nothing: a child that another test has forked may still hold `free_port`'s listener.
        eventually("nats-server to listen", || {
            std::fs::read_to_string(&log).unwrap().contains("Server is ready")
        });
    }

    pub fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            let _ = process.kill();
            let _ = process.wait();
        }
    }

    pub fn with_client<T>(&self, work: impl AsyncFnOnce(Context) -> T) -> T {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async {
            work(jetstream::new(
                async_nats::connect(format!("127.0.0.1:{}", self.port)).await.unwrap(),
            ))
            .await
        })
    }

    /// JetStream's answer; null if there is none.
    pub fn api(&self, subject: &str, body: Value) -> Value {
        self.with_client(async |context| {
            context.request(subject.to_owned(), &body).await.unwrap_or_default()
        })
    }

    /// Creates a stream with these settings besides its name and subjects.
    pub fn create(&self, stream: &str, settings: Value) {
        let mut config = json!({ "name": stream, "subjects": [format!("{stream}.>")] });
        config.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
        assert_eq!(self.api(&format!("STREAM.CREATE.{stream}"), config)["config"]["name"], stream);
    }

    pub fn last_sequence(&self, stream: &str) -> u64 {
        self.api(&format!("STREAM.INFO.{stream}"), json!({}))["state"]["last_seq"]
            .as_u64()
            .unwrap_or(0)
    }

    pub fn messages(&self, stream: &str) -> Vec<StreamMessage> {
        self.with_client(async |context| {
            let stream = context.get_stream(stream).await.unwrap();
            let state = &stream.cached_info().state;
            let sequences =
                futures_util::stream::iter(state.first_sequence.max(1)..=state.last_sequence);
            sequences
                .map(|sequence| stream.get_raw_message(sequence))
                .buffered(64)
                .try_collect()
                .await
                .unwrap()
        })
    }

    /// The payloads, one a line.
    pub fn lines(&self, stream: &str) -> String {
        self.messages(stream)
            .iter()
            .map(|message| format!("{}\n", str::from_utf8(&message.payload).unwrap()))
            .collect()
    }
}

impl Drop for Nats {
    fn drop(&mut self) {
        self.kill();
    }
}
