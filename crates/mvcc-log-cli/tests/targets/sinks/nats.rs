use std::path::Path;

use mvcc_log_testkit::{Model, parse_events};
use serde_json::{Value, json};

use super::{Served, Sink, Tables};
use crate::common::{Running, mvcc_log};
use crate::servers::Nats;

/// The events as a consumer keeps them: a gap voids the transaction that it interrupts.
pub(crate) fn whole_transactions(lines: &str) -> Vec<Value> {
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

impl Sink for Nats {
    const WITH_OLD_ROWS: &[&str] = &["--before-images"];
    fn start() -> Self {
        Self::start_with(|_| String::new())
    }

    fn files(&self) -> &Path {
        self.folder.path()
    }

    fn target(&self, name: &str) -> Vec<String> {
        Self::target_at(self.port, name)
    }

    fn follow_partway(&self, db: &Path, name: &str, random: &mut fastrand::Rng) -> Running {
        self.follow_until_held_up(db, name, random)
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

    fn assert_exact(&self, name: &str, db: &Path, key: Option<&str>) {
        let (held, changes) =
            (self.lines(name), mvcc_log!["changes", db, "--snapshot"].key(key).ok());
        let first_difference =
            held.lines().zip(changes.text().lines()).find(|(held, printed)| held != printed);
        assert_eq!((first_difference, held.len()), (None, changes.text().len()), "{name}");
    }
}

impl Served for Nats {
    const WRITE: &str = "HPUB ";
    const WRITES_TO_PROGRESS: usize = 150;

    fn port(&self) -> u16 {
        self.port
    }

    fn target_at(port: u16, name: &str) -> Vec<String> {
        vec![format!("nats://127.0.0.1:{port}/{name}")]
    }

    fn crash_and_restart(&mut self) {
        self.kill();
        self.launch();
    }
}
