//! The file is checked whole before anything starts.

use std::fs;

use super::{Site, TENANTS};
use crate::common::{Outcome, mvcc_log};

fn serve(site: &Site, config: impl AsRef<[u8]>, options: &[&str]) -> Outcome {
    fs::write(site.at("serve.toml"), config).unwrap();
    mvcc_log!["serve", site.at("serve.toml")].args(options).run()
}

#[test]
fn each_mistake_is_named_with_its_line_and_nothing_starts() {
    let site = Site::new();
    site.add("acme", 8);
    let added = |lines: &str| format!("{TENANTS}{lines}\n");
    let changed = |old, new| TENANTS.replace(old, new);
    let second = "[[database]]\npath = 'other.db'\nbackup = 'b'\n[[database.target]]\nurl = 'x/../replicas/acme.db'";
    for (config, line, words) in [
        (format!("lisen = 1{TENANTS}"), 1, "unknown key \"lisen\""),
        (format!("listen = '9464'{TENANTS}"), 1, "HOST:PORT"),
        (changed("[[database]]", "[database]"), 2, "double brackets"),
        (changed("backup = ", "bakcup = "), 2, "\"bakcup\" in line 4"),
        (changed("*.db", "[a.db"), 3, "path: "),
        (changed("backups/{name}", "backups/all"), 4, "used twice"),
        (changed("backups/{name}", "backups/{nme}"), 4, "placeholder"),
        (changed("backups/{name}", "gs://me:hunter2@bucket/{name}"), 4, "kind of URL"),
        (changed("{name}'\n\n", "{name}'\nretain = '7'\n"), 5, "with its unit"),
        (changed("{name}'\n\n", "{name}'\nretian = '7d'\n"), 5, "unknown key \"retian\""),
        (changed("{name}'\n\n", "{name}'\nkey-file = 'none'\n"), 5, "cannot read it"),
        (changed("replicas/{name}.db", "all.db"), 7, "used twice"),
        (changed("replicas/{name}.db", "tenants/{name}-copy.db"), 7, "among the databases"),
        (changed("replicas/{name}.db", "tenants/{name}.db-log"), 7, "among the databases"),
        (changed("replicas/{name}.db", "mysql://me:hunter2@127.0.0.1/{name}"), 7, "no such target"),
        (changed("'replicas/{name}.db'", "'postgres://me:hunter2@127.0.0.1"), 7, "not TOML"),
        (added("table = ['a']\nresync = true"), 9, "unknown key \"resync\""),
        (added("table = []"), 8, "one or more"),
        (added("table = 'a'\nschema = 's'\nexclude = 'b'"), 9, "postgres://"),
        (added("table = 'a'\nexclude-column = ['[']"), 9, "["),
        (added("format = 'xml'"), 8, "debezium"),
        (added("indexes = 'yes'"), 8, "true or false"),
        (added(second), 12, "in line 7"),
        (String::new(), 1, "nothing to serve"),
    ] {
        let outcome = serve(&site, &config, &[])
            .exits(2)
            .says(&format!("serve.toml, line {line}: "))
            .says(words);
        assert!(!outcome.stderr.contains("hunter2"), "{}", outcome.stderr);
        assert!(!site.at("backups").exists(), "{config}");
    }
    serve(&site, vec![b'#'; (16 << 20) + 1], &[]).exits(2).says("over the limit");
}

#[test]
fn a_file_saved_on_windows_reads_the_same() {
    let site = Site::new();
    site.add("caf\u{e9}", 8);
    let config = TENANTS.replace("backups/", "s\u{e4}kert/");
    let expected = serve(&site, &config, &["--dry-run"]).exits(0).prints("s\u{e4}kert/caf\u{e9}\n");
    let windows = format!("\u{feff}{}", config.replace('\n', "\r\n"));
    let utf16 = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [windows.into_bytes(), utf16] {
        assert_eq!(serve(&site, bytes, &["--dry-run"]).exits(0).text(), expected.text());
    }
    let latin1: Vec<u8> = config.chars().map(|letter| letter as u8).collect();
    serve(&site, latin1, &["--dry-run"]).exits(2).says("line 4: this is not UTF-8");
}
