//! Draining nodes, silent nodes, and how much is kept for how long.

use std::time::{Duration, SystemTime};

use rustix::process::Signal;

use crate::site::*;

#[test]
fn a_drained_node_finishes_its_tasks_and_takes_no_more_until_it_is_resumed() {
    let mut site = Site::new("", 2);
    let first = site.submit("--gang --tasks 2", GATE);
    site.fails("node drain a typo", "no node \"typo\"");
    assert_eq!(site.node()["state"], "ready");
    site.ok("node drain a --reason 'new fan'");
    let second = site.submit("", "true");
    for daemon in ["host", "a"] {
        site.kill(daemon);
        if daemon == "host" {
            site.start_host()
        } else {
            site.start("a", site.command("agent --name a --cpus 2"))
        }
        site.until_node("a", "draining");
    }
    assert!(site.ok(&format!("why {second}")).contains("drained, such as a"));
    site.release();
    assert!(site.ok("node drain a --wait").contains("drained"));
    assert!(site.ok("nodes").contains(": new fan"));
    assert_eq!(
        (&site.show(first)["state"], &site.show(second)["state"]),
        (&"succeeded".into(), &"pending".into())
    );
    site.ok("node resume a");
    site.ok(&format!("wait {second}"));
}

#[test]
fn a_node_that_falls_silent_is_unreachable_and_its_task_runs_on() {
    let site = Site::new("node-silent-after = '2s'", 1);
    let id = site.submit("", &format!("echo mark >> marks; {GATE}"));
    until(|| !site.read("marks").is_empty());
    signal(site.pid("a"), Signal::STOP);
    site.until_node("a", "unreachable");
    site.release();
    signal(site.pid("a"), Signal::CONT);
    site.ok(&format!("wait {id}"));
    site.assert_marks("marks", ["mark"]);
}

#[test]
fn waiting_for_a_drain_fails_if_the_nodes_tasks_were_only_given_up() {
    let mut site = Site::new("node-lost-after = '1s'", 1);
    site.submit("", GATE);
    site.kill("a");
    site.fails("node drain a --wait", "may still be running");
}

#[test]
fn run_fails_if_its_reader_was_too_slow_for_the_cap() {
    let mut site = Site::host("");
    site.start_agent("a", "--max-log 1M");
    let run = site.spawn("run -- seq 9000000");
    until(|| site.json("jobs --all")[0]["state"] == "succeeded");
    let output = run.wait_with_output().unwrap();
    assert!(!output.status.success() && text(&output.stderr).contains("output is missing"));
}

fn log_file(site: &Site) -> Option<std::path::PathBuf> {
    let folder = site.path("home/agents/a/logs").read_dir().unwrap().next()?.unwrap();
    Some(folder.path().read_dir().ok()?.next()?.unwrap().path())
}

#[test]
fn a_log_past_its_cap_keeps_its_head_and_its_tail_and_says_so() {
    let mut site = Site::host("");
    site.start_agent("a", "--max-log 1M");
    assert_eq!(site.ended(site.submit("", "seq 2000000"))["state"], "succeeded");
    let on_disk =
        std::os::unix::fs::MetadataExt::blocks(&log_file(&site).unwrap().metadata().unwrap()) * 512;
    let (output, whole) =
        (site.output("logs 1"), String::from_iter((1..=2_000_000).map(|n| format!("{n}\n"))));
    let kept = text(&output.stdout);
    assert!(
        !output.status.success() && text(&output.stderr).contains("of the task is left out here")
    );
    assert!((800_000..1_200_000).contains(&kept.len()) && on_disk < 1_300_000, "{}", kept.len());
    let head = kept.bytes().zip(whole.bytes()).take_while(|(a, b)| a == b).count();
    assert!(head > 400_000 && whole.ends_with(&kept[head..]) && kept.len() - head > 300_000);
}

#[test]
fn a_failed_tasks_last_lines_outlast_its_node_and_its_log() {
    let mut site = Site::new("", 1);
    site.ended(site.submit("", "seq 5000; printf 'bad \\033[2Jinput\\n' >&2; exit 3"));
    site.kill("a");
    site.until_node("a", "unreachable");
    assert!(site.ok("show 1").ends_with("  5000\n  bad \\u{1b}[2Jinput\n"));
    let assert_only_the_end = |site: &Site, cause: &str| {
        let output = site.output("logs 1");
        assert!(text(&output.stderr).contains(cause) && !output.status.success());
        assert!(output.stdout.len() == 1_024 && output.stdout.ends_with(b"input\n"));
    };
    assert_only_the_end(&site, "unreachable");

    let long_ago = SystemTime::now() - Duration::from_secs(91 * 86_400);
    std::fs::File::open(log_file(&site).unwrap()).unwrap().set_modified(long_ago).unwrap();
    site.start_agent("a", "");
    until(|| log_file(&site).is_none());
    assert_only_the_end(&site, "no longer has the file");
}

#[test]
fn old_jobs_are_deleted_and_ended_ones_environments_erased_while_live_ones_keep_theirs() {
    let mut site = Site::new("keep-history = '1s'", 1);
    let submit = |site: &Site, secret: &str, line: &str| {
        assert!(site.command(line).env("SECRET", secret).output().unwrap().status.success())
    };
    submit(&site, "spent-secret", "run --tasks 3 -- true");
    submit(&site, "live-secret", "submit --constraint node=b -- printenv SECRET");
    submit(&site, "spent-secret", "run -- true");
    let holds = |site: &Site, file: &str, secret| {
        text(&std::fs::read(site.path(file)).unwrap()).contains(secret)
    };
    // The host tidies up as it starts, and then only once a minute.
    until(|| {
        site.kill("host");
        site.start_host();
        !site.output("show 1").status.success()
            && !holds(&site, "home/heddle.db-wal", "spent-secret")
    });
    site.start_agent("b", "");
    assert_eq!(site.ok("logs 2 --follow"), "live-secret\n");
    assert_eq!(site.submit("", "true"), 4);
    assert!(
        holds(&site, "home/heddle.db", "live-secret")
            && !holds(&site, "home/heddle.db", "spent-secret")
    );
    site.kill("host");
    let store = rusqlite::Connection::open(site.path("home/heddle.db")).unwrap();
    let count = |sql| store.query_row(sql, [], |row| row.get::<_, i64>(0)).unwrap();
    assert_eq!(count("SELECT count(*) FROM attempts WHERE ask >> 20 = 1"), 0);
}

#[test]
fn a_task_runs_on_through_an_upgrade_of_its_agent() {
    let mut site = Site::host("");
    site.open_to_all();
    site.start_agent("a", "--cpus 2");
    let run = site.spawn(&format!("run -- sh -c 'echo mark | tee -a marks; {GATE}; exit 7'"));
    until(|| !site.read("marks").is_empty());
    site.run("", "cp heddle new && mv new heddle");
    let program = || std::fs::read_link(format!("/proc/{}/exe", site.pid("a"))).unwrap();
    assert_ne!(program(), site.path("heddle"));
    signal(site.pid("a"), Signal::USR2);
    until(|| program() == site.path("heddle"));
    site.run("", "true");
    site.release();
    let output = run.wait_with_output().unwrap();
    assert_eq!((output.status.code(), &*text(&output.stdout)), (Some(7), "mark\n"));
    site.assert_marks("marks", ["mark"]);
}

#[test]
fn a_failing_health_check_drains_its_node_until_it_passes() {
    let mut site = Site::host("");
    site.fails("agent --health missing", "cannot run");
    site.write("check", "#!/bin/sh\n[ -e well ] || { echo checking; echo 'disk full'; exit 1; }");
    std::fs::set_permissions(
        site.path("check"),
        std::os::unix::fs::PermissionsExt::from_mode(0o755),
    )
    .unwrap();
    let id = site.submit("", "true");
    site.start("a", site.command("agent --name a --health check --health-every 100ms"));
    site.until_node("a", "drained");
    assert_eq!(
        [&site.node()["drain_note"], &site.show(id)["state"]],
        ["drained by its health check: disk full", "pending"]
    );
    site.write("well", "");
    site.ok(&format!("wait {id}"));
    std::fs::remove_file(site.path("well")).unwrap();
    site.until_node("a", "drained");
    // An operator's drain is not the check's to lift.
    site.ok("node drain a");
    site.write("well", "");
    until(|| !site.node()["drain_note"].to_string().contains("disk full"));
    assert_eq!(site.node()["state"], "drained");
}

#[test]
fn a_node_that_cannot_launch_is_drained_but_a_mistyped_job_drains_none() {
    if lacks("root", is_root()) {
        return;
    }
    let mut site = Site::new("", 2);
    std::fs::create_dir_all(site.path("shared/work")).unwrap();
    let unmounted =
        ["unshare", "-m", "sh", "-c", "mount -t tmpfs none shared && exec \"$0\" \"$@\""]
            .map(String::from);
    site.start("broken", through(&unmounted, site.command("agent --name broken --cpus 2")));
    site.until_node("broken", "ready");
    // The good node's tasks last, so that the broken one could take all the rest.
    let id = site.submit("--tasks 500 --cwd shared/work", &format!("cd ../..; {GATE}"));
    site.until_node("broken", "drained");
    assert!(site.ok("nodes").contains("launches in a row failed"));
    assert!(site.show(id)["tasks"]["failed"].as_u64().unwrap() < 20);
    site.ok(&format!("cancel {id}"));
    site.ok("node resume broken");
    site.fails("run --tasks 200 --unchecked -- no-such-program", "could not start");
    assert!(!site.ok("nodes").contains("drained"));
}

#[test]
fn a_sqlite_store_on_a_network_file_system_is_refused() {
    if lacks(
        "root, bindfs and /dev/fuse",
        is_root()
            && ["/usr/bin/bindfs", "/dev/fuse"]
                .iter()
                .all(|path| std::path::Path::new(path).exists()),
    ) {
        return;
    }
    let site = Site::empty();
    let script =
        "mkdir far && bindfs -o subtype=sshfs far home && { \"$0\" \"$@\"; umount home; false; }";
    fails(
        through(&["unshare", "-m", "sh", "-c", script].map(String::from), site.command("host")),
        "fuse.sshfs, a network file system",
    );
    assert!(!site.path("far/heddle.db").exists());
}
