use std::fs;
use std::path::{Path, PathBuf};

use crate::Contents;

/// The key of the fixtures whose cipher has 128 in its name.
pub const KEY_128: &str = "000102030405060708090a0b0c0d0e0f";
/// The key of the other encrypted fixtures.
pub const KEY_256: &str = "000102030405060708090a0b0c0d0e0f101112131415161718191a1b1c1d1e1f";

/// The folder with `scenarios/`, `corpus/` and `crashed/`.
pub fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures")
}

/// A database and log that the real engine wrote.
#[derive(Debug, Clone)]
pub struct Case {
    /// The script's name, or `crashed`.
    pub scenario: String,
    /// `portable`, `plain`, `pyturso-VERSION`, a cipher, or the kind of crash.
    pub variant: String,
    folder: PathBuf,
}

impl Case {
    /// The database file.
    pub fn db(&self) -> PathBuf {
        self.folder.join("app.db")
    }

    /// The log.
    pub fn log(&self) -> PathBuf {
        self.folder.join("app.db-log")
    }

    /// The log's bytes.
    pub fn log_bytes(&self) -> Vec<u8> {
        fs::read(self.log()).unwrap()
    }

    /// The key in hex, if the files are encrypted.
    pub fn key(&self) -> Option<&'static str> {
        self.variant
            .starts_with("ae")
            .then(|| if self.variant.contains("128") { KEY_128 } else { KEY_256 })
    }

    /// Whether the engine had portable logging on.
    pub fn is_portable(&self) -> bool {
        self.variant == "portable" || self.key().is_some()
    }

    /// Whether part of the contents is in the database file only.
    pub fn has_checkpoint(&self) -> bool {
        let script = fixtures().join("scenarios").join(&self.scenario).with_extension("sql");
        fs::read_to_string(script).map_or(true, |script| script.contains("wal_checkpoint"))
    }

    /// What the engine holds after recovery.
    pub fn expected(&self) -> Contents {
        let own = self.folder.join("expected.json");
        let path = if own.exists() { own } else { self.folder.with_file_name("expected.json") };
        Contents::parse(&fs::read(path).unwrap())
    }

    /// Copies the files into `folder`, and returns the database's path there.
    pub fn copy_to(&self, folder: &Path) -> PathBuf {
        for name in ["app.db", "app.db-log", "app.db-wal"] {
            if let Ok(bytes) = fs::read(self.folder.join(name)) {
                fs::write(folder.join(name), bytes).unwrap();
            }
        }
        folder.join("app.db")
    }
}

impl std::fmt::Display for Case {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.scenario, self.variant)
    }
}

/// One variant of one scenario.
pub fn case(scenario: &str, variant: &str) -> Case {
    let folder = fixtures().join("corpus").join(scenario).join(variant);
    assert!(folder.is_dir(), "no fixture {scenario}/{variant}");
    Case { scenario: scenario.into(), variant: variant.into(), folder }
}

/// Every variant of every scenario.
pub fn corpus() -> Vec<Case> {
    let root = fixtures().join("corpus");
    let variants = |scenario: String| {
        folders(&root.join(&scenario)).into_iter().map(move |variant| case(&scenario, &variant))
    };
    folders(&root).into_iter().flat_map(variants).collect()
}

/// The files that kills during a checkpoint left.
pub fn crashed() -> Vec<Case> {
    let root = fixtures().join("crashed");
    folders(&root)
        .into_iter()
        .map(|variant| Case { scenario: "crashed".into(), folder: root.join(&variant), variant })
        .collect()
}

fn folders(parent: &Path) -> Vec<String> {
    let entries =
        fs::read_dir(parent).unwrap().map(Result::unwrap).filter(|entry| entry.path().is_dir());
    let mut names: Vec<_> = entries.map(|entry| entry.file_name().into_string().unwrap()).collect();
    assert!(!names.is_empty(), "no fixtures in {}", parent.display());
    names.sort();
    names
}
