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
        (changed("backups/{name}", "r2://me:hunter2@bucket/{name}"), 4, "kind of URL"),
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
fn a_command_fails_if_a_globs_folder_never_appears() {
    let (site, command) = (Site::new(), ["--", "true"]);
    serve(&site, TENANTS, &command).exits(0);
    serve(&site, TENANTS.replace("tenants/", "tenant/"), &command)
        .exits(1)
        .says("there is no folder");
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

#[test]
fn the_home_folder_and_variables_are_expanded_and_no_secret_is_shown() {
    let site = Site::new();
    site.add("a$b", 8);
    let dry_run = |config: &str| {
        fs::write(site.at("serve.toml"), config).unwrap();
        let mut invocation = mvcc_log!["serve", site.at("serve.toml"), "--dry-run"];
        invocation.0.env("HOME", site.at("home")).env_remove("UNSET");
        invocation.0.envs([("FOLDER", "tenants"), ("SECRET", "hunter2"), ("EMPTY", "")]);
        let outcome = invocation.run();
        assert!(
            !format!("{}{}", outcome.text(), outcome.stderr).contains("hunter2"),
            "{outcome:?}"
        );
        outcome
    };
    let config = TENANTS.replace("tenants", "${FOLDER}").replace("backups", "~/b");
    let shown = |path| format!(" {}\n", site.at(path).display());
    dry_run(&config).exits(0).prints(&shown("home/b/a$b")).prints(&shown("replicas/a$b.db"));
    for (place, cause) in [
        ("${UNSET}/{name}", "the variable UNSET is not set"),
        ("${EMPTY}/{name}", "or is empty"),
        ("$FOLDER/{name}", "write a variable as ${NAME}"),
        ("postgres:/me:${SECRET}@127.0.0.1/{name}", "it looks like a URL"),
        ("{name}.parquet", "not a .parquet file"),
    ] {
        dry_run(&TENANTS.replace("replicas/{name}.db", place))
            .exits(2)
            .says("line 7: ")
            .says(cause);
    }
    dry_run(&format!("{TENANTS}format = '${{SECRET}}'"))
        .exits(2)
        .says("line 8: ")
        .says("${SECRET}");
    // An archive that is in a folder called ~ stays there.
    fs::create_dir_all(site.at("~/b/a$b")).unwrap();
    dry_run(&config).exits(0).prints(&shown("~/b/a$b"));
}

#[test]
fn a_dry_run_lists_all_that_is_found_and_writes_nothing() {
    let site = Site::new();
    for (folder, name) in [("audit-log", "a"), ("x-wal", "b-log"), (".old", "c")] {
        fs::create_dir(site.at(&format!("tenants/{folder}"))).unwrap();
        site.add(&format!("{folder}/{name}"), 8);
    }
    fs::rename(site.at("tenants/x-wal/b-log.db"), site.at("tenants/x-wal/b-log")).unwrap();
    let config = TENANTS.replace("*.db", "*/*") + "exclude-column = ['*.email']";
    let outcome = serve(&site, config, &["--dry-run"]).exits(0).says(".old is not served");
    let of = |database, name| {
        let site = site.path().display();
        format!(
            "{site}/tenants/{database}\n  backup {site}/backups/{name}\n  target {site}/replicas/{name}.db\n    hides customers.email\n"
        )
    };
    assert_eq!(outcome.text(), of("audit-log/a.db", "a") + &of("x-wal/b-log", "b-log"));
    assert!(!site.at("backups").exists() && !site.at("replicas").exists());
}
