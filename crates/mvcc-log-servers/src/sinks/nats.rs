use std::path::Path;

use mvcc_log_testkit::{Model, parse_events};
use serde_json::{Value, json};

use super::{Served, Sink, Stretch, Tables, lines_after_first_load};
use crate::Nats;

/// The events as a consumer keeps them: a gap voids the transaction that it interrupts.
pub fn whole_transactions(lines: &str) -> Vec<Value> {
    let mut kept: Vec<Value> = Vec::new();
    for event in parse_events(lines.as_bytes()) {
        if event["op"] == "gap" {
            kept.truncate(
                kept.iter().rposition(|event| event["op"] == "commit").map_or(0, |at| at + 1),
            );
        }
        kept.push(event);
    }
    kept
}

impl Nats {
    /// Checks that the stream has exactly the lines of events that `print` gives from its first load on.
    #[track_caller]
    pub fn assert_events(&self, name: &str, print: impl Fn(Stretch<'_>) -> String) {
        let held = self.lines(name);
        let printed = lines_after_first_load(&parse_events(held.as_bytes()), print);
        let first_difference =
            held.lines().zip(printed.lines()).find(|(held, printed)| held != printed);
        assert_eq!((first_difference, held.len()), (None, printed.len()), "{name}");
    }
}

impl Sink for Nats {
    fn start() -> Self {
        Self::start_with(|_| String::new())
    }

    fn files(&self) -> &Path {
        self.folder.path()
    }

    fn url(&self, name: &str) -> String {
        Self::url_via(self.port, name)
    }

    fn tables(&self, name: &str) -> Tables {
        Model::of(&whole_transactions(&self.lines(name))).contents().tables
    }

    fn plant_other_data(&self, name: &str) -> impl Fn() -> bool {
        self.create(name, json!({}));
        self.with_client(async |context| {
            context.publish(format!("{name}.mine"), "x".into()).await.unwrap().await.unwrap()
        });
        move || {
            self.lines(name) == "x\n"
                && self.api("STREAM.NAMES", json!({}))["streams"] == json!([name])
        }
    }
}

impl Served for Nats {
    const WRITE: &str = "HPUB ";
    const WRITES_TO_PROGRESS: usize = 150;

    fn port(&self) -> u16 {
        self.port
    }

    fn url_via(port: u16, name: &str) -> String {
        format!("nats://127.0.0.1:{port}/{name}")
    }

    fn crash_and_restart(&mut self) {
        self.kill();
        self.launch();
    }
}
