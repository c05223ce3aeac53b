use rustix::process::Signal;
use serde_json::Value;

use crate::site::*;

const TIGHT: &str = "[policy]\ncpu-time = '200ms'\nmemory = '32M'\nstall = '500ms'\noutput = '2K'";

fn site(config: &str) -> Site {
    let site = Site::new(config, 4);
    site.write("faulty.wasm", heddle_builtin::FAULTY);
    site
}

fn faults(site: &Site) -> Vec<Value> {
    site.json("policy show")["faults"].as_array().unwrap().clone()
}

/// An array that goes on until it is cancelled.
fn load(site: &Site) -> u64 {
    site.submit("--tasks 1000000", "echo $HEDDLE_TASK_INDEX >> marks; sleep 0.02")
}

fn until_progress(site: &Site) {
    let before = site.read("marks").len();
    until(|| site.read("marks").len() > before + 50);
}

#[test]
fn each_fault_under_load_falls_back_to_the_last_good_policy() {
    let site = site(TIGHT);
    site.ok("policy set fifo --set strict=true");
    let id = load(&site);
    let cases = [
        ("trap", "trap"),
        ("recurse", "trap"),
        ("loop", "cpu-time"),
        ("host-loop", "cpu-time"),
        ("memory", "memory"),
        ("idle", "stall"),
    ];
    for (number, (fault, kind)) in cases.into_iter().enumerate() {
        site.ok(&format!("policy set faulty.wasm --set fault={fault} --set after=5"));
        until(|| faults(&site).len() > number);
        until_progress(&site);
        let status = site.json("policy show");
        assert_eq!(
            (&status["name"], &status["settings"]["strict"]),
            (&"fifo".into(), &"true".into())
        );
        assert_eq!(status["faults"][0]["kind"], kind);
        assert_eq!(
            status["faults"][0]["backtrace"].as_array().unwrap().is_empty(),
            kind == "stall"
        );
    }
    assert_eq!(faults(&site).len(), cases.len());
    site.ok(&format!("cancel {id}"));
    site.until_state(id, "cancelled");
    let marks = site.read("marks");
    site.assert_marks("marks", marks.lines().collect::<std::collections::BTreeSet<_>>());
    assert_eq!(site.show(id)["tasks"]["failed"], 0);
}

#[test]
fn a_chain_of_broken_policies_ends_at_fifo_and_stays_there_after_a_restart() {
    let mut site = site(TIGHT);
    for fault in ["trap", "memory", "trap"] {
        site.ok(&format!("policy set faulty.wasm --set fault={fault}"));
    }
    site.ok("run -- true");
    site.kill("host");
    site.start_host();
    site.ok("run -- true");
    let kinds: Vec<_> = faults(&site).iter().map(|fault| fault["kind"].clone()).collect();
    assert_eq!(kinds, ["memory", "trap"]);
    assert_eq!(site.json("policy show")["name"], "fifo");
}

#[test]
fn a_refused_policy_leaves_the_old_one_running() {
    let site = site(TIGHT);
    let id = load(&site);
    let before = site.json("policy show");
    site.write("text.wasm", "hello");
    site.write(
        "other.wasm",
        wat::parse_str(r#"(component (import "heddle:scheduler/log@1.0.0" (instance)))"#).unwrap(),
    );
    let cases = [
        ("text.wasm", "not WebAssembly"),
        ("other.wasm", "built for heddle:scheduler@1.0.0"),
        ("absent.wasm", "cannot read absent.wasm"),
        ("fofi", "choose from"),
        ("fifo --set strict=perhaps", "strict=perhaps"),
        ("fifo --set stricts=true", "no setting \"stricts\""),
        ("faulty.wasm --set fault=loop-in-configure", "CPU time"),
        ("faulty.wasm --set fault=trap-in-observe", "in observe"),
    ];
    for (policy, cause) in cases {
        site.fails(&format!("policy set {policy}"), cause);
    }
    until_progress(&site);
    let after = site.json("policy show");
    assert_eq!((&after["since"], &after["faults"]), (&before["since"], &before["faults"]));
    site.ok(&format!("cancel {id}"));
}

#[test]
fn explained_work_on_an_idle_cluster_is_flagged() {
    let site = site("");
    site.ok("policy set faulty.wasm --set fault=hold");
    let id = site.submit("", "true");
    assert_eq!(site.json("policy show")["held_on_idle_cluster"][0]["id"], id);
    assert!(site.ok("policy show").contains("the cluster is idle"));
    assert!(site.ok(&format!("why {id}")).contains("faulty: held on purpose"));
    site.ok("policy rollback");
    site.ok(&format!("wait {id}"));
    site.fails("policy rollback", "no earlier policy");
}

#[test]
fn illegal_actions_and_floods_of_output_are_counted_under_load() {
    let site = site(TIGHT);
    let id = load(&site);
    site.ok("policy set faulty.wasm --set fault=illegal");
    until_progress(&site);
    assert!(site.json("policy show")["illegal_actions"]["unknown-id"].as_u64() > Some(0));
    site.ok("policy set faulty.wasm --set fault=chatter");
    until_progress(&site);
    assert!(site.json("policy show")["dropped_lines"].as_u64() > Some(1_000));
    let log = site.read("host.log");
    assert!(log.contains("chatter 0") && !log.contains('\x1b') && log.len() < 20_000);
    site.ok(&format!("cancel {id}"));
}

#[test]
fn the_chosen_policy_survives_a_kill_without_its_file_and_despite_the_same_start_flag() {
    let mut site = Site::empty();
    site.write("mine.wasm", heddle_builtin::FAULTY);
    let start = |site: &mut Site, line: &str| {
        site.start("host", site.command(line));
        until(|| text(&site.output("policy show").stdout).contains("(running)"));
        site.json("policy show")
    };
    start(&mut site, "host --policy fifo");
    let chosen = site.json("policy set mine.wasm --set fault=hold");
    std::fs::remove_file(site.path("mine.wasm")).unwrap();
    site.kill("host");
    let status = start(&mut site, "host --policy fifo");
    assert_eq!((&status["sha256"], &status["settings"]), (&chosen["sha256"], &chosen["settings"]));
    site.kill("host");
    assert_eq!(start(&mut site, "host --policy fifo --set strict=true")["name"], "fifo");
}

#[test]
fn a_paused_host_blames_no_policy() {
    let site = site("[policy]\ncpu-time = '100ms'");
    let id = load(&site);
    for _ in 0..5 {
        until_progress(&site);
        signal(site.pid("host"), Signal::STOP);
        // The pause is the fault under test, and must outlast the limit.
        std::thread::sleep(std::time::Duration::from_millis(200));
        signal(site.pid("host"), Signal::CONT);
    }
    assert_eq!(faults(&site), [] as [Value; 0]);
    site.ok(&format!("cancel {id}"));
}
