//! `serve`, on copies of a fixture whose logs grow.

mod file;
mod guide;
mod running;

use std::fs;
use std::path::{Path, PathBuf};

use mvcc_log_testkit::synthetic::Growing;
use mvcc_log_testkit::{Contents, case};
use tempfile::TempDir;

use crate::common::{append, mvcc_log};

const TENANTS: &str = "
[[database]]
path = 'tenants/*.db'
backup = 'backups/{name}'

[[database.target]]
url = 'replicas/{name}.db'
";

struct Site {
    folder: TempDir,
    shop: Growing,
}

impl Site {
    fn new() -> Self {
        let site = Self { folder: tempfile::tempdir().unwrap(), shop: Growing::shop(8) };
        fs::create_dir(site.at("tenants")).unwrap();
        site
    }

    fn path(&self) -> &Path {
        self.folder.path()
    }

    fn at(&self, path: &str) -> PathBuf {
        self.path().join(path)
    }

    /// A shop with so many of its eight commits. Its file appears last, and whole.
    fn add(&self, name: &str, frames: usize) {
        let log = &self.shop.bytes[..self.shop.frames[frames - 1].end];
        fs::write(self.at(&format!("tenants/{name}.db-log")), log).unwrap();
        fs::copy(&self.shop.db, self.at("new")).unwrap();
        fs::rename(self.at("new"), self.at(&format!("tenants/{name}.db"))).unwrap();
    }

    fn complete(&self, name: &str) {
        let log = self.at(&format!("tenants/{name}.db-log"));
        append(&log, &self.shop.bytes[log.metadata().unwrap().len() as usize..]);
    }

    fn is_current(&self, name: &str, replica: &str) -> bool {
        let source = self.at(&format!("tenants/{name}.db"));
        let status = mvcc_log!["status", self.at(replica), "--source", source, "--json"].run();
        status.code == Some(0) && status.json()["lag"]["transactions"] == 0
    }

    #[track_caller]
    fn assert_complete(&self, replica: &str) {
        Contents::of_sqlite(&self.at(replica))
            .assert_is(&case("shop", "portable").expected(), replica);
    }
}
