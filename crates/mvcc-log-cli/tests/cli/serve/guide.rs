//! The guide in docs/serve.md, with this test in the place of systemd.

use std::fs;
use std::path::Path;

use super::Site;
use crate::common::service::Service;
use crate::common::{Invocation, query};

#[test]
fn many_tenants_under_systemd_with_alert_rules() {
    let site = Site::new();
    let page =
        fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs/serve.md"))
            .unwrap();
    let guide = page.split_once("\n## Many tenants under systemd").unwrap().1;
    let guide =
        guide.replace("/srv/shop", site.path().to_str().unwrap()).replace(":9464\"", ":0\"");
    let blocks = |kind: &str| -> Vec<String> {
        guide
            .split(&format!("```{kind}\n"))
            .skip(1)
            .map(|rest| rest.split_once("```").unwrap().0.to_owned())
            .collect()
    };
    let unit = blocks("ini").concat();
    let setting = |name: &str| {
        unit.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('=')).unwrap()
    };
    let invocation = |line: &str| {
        let words: Vec<_> = line.split_whitespace().collect();
        assert!(words[0].ends_with("mvcc-log"), "{line}");
        let mut invocation = Invocation::new().args(&words[1..]);
        invocation.0.current_dir(setting("WorkingDirectory"));
        invocation
    };
    fs::write(site.at("serve.toml"), blocks("toml").concat()).unwrap();
    let application =
        "trap 'echo HUP > got' HUP; trap 'exit 0' TERM; touch ready; while :; do sleep 0.05; done";
    fs::write(site.at("start.sh"), application).unwrap();
    site.add("acme", 8);

    let service = Service::of(invocation(setting("ExecStart")), site.path());
    service.awaits("the replica", || {
        site.at("ready").exists() && site.is_current("acme", "replicas/acme.db")
    });
    assert!(query(&site.at("replicas/acme.db"), "SELECT count(name) FROM customers").is_some());
    assert!(query(&site.at("replicas/acme.db"), "SELECT count(email) FROM customers").is_none());
    invocation(setting("ExecReload")).ok();
    assert!(unit.contains("ExecReload=/bin/kill -HUP $MAINPID"));
    service.reload(&blocks("toml").concat());

    let rules = blocks("yaml").concat();
    let names = rules.split("mvcc_log_").skip(1);
    let names: Vec<_> = names
        .map(|rest| {
            rest.split(|letter: char| !letter.is_alphabetic() && letter != '_').next().unwrap()
        })
        .collect();
    assert!(names.len() >= 5);
    names.iter().for_each(|name| assert!(service.metric(name, &[]).is_some(), "{name}"));
    let commands = blocks("sh").concat();
    let commands: Vec<_> = commands.lines().filter(|line| line.starts_with("mvcc-log")).collect();
    assert_eq!(commands.len(), 3);
    commands.into_iter().for_each(|line| _ = invocation(line).ok());
    service.stop();
    assert!(site.at("acme-restored.db").exists() && !site.at("got").exists());
}
