use std::fs;

use rustix::process::{Pid, Resource, Rlimit, Signal, prlimit};

use crate::site::*;

const PIPELINE: &str = r#"
[defaults]
command = 'echo $HEDDLE_STAGE.$HEDDLE_TASK_INDEX >> stages; sleep 0.1'
[[stage]]
name = "split"
[[stage]]
name = "left"
after = "split"
tasks = 40
[[stage]]
name = "right"
after = "split"
tasks = 4
gang = true
[[stage]]
name = "join"
after = ["left", "right"]
command = '[ $(wc -l < stages) = 45 ] && echo join.0 >> stages'
"#;

#[test]
fn ten_thousand_tasks_run_exactly_once_through_twenty_swaps_and_a_killed_host() {
    let mut site = Site::new("", 4);
    site.start_agent("b", "--cpus 4");
    site.start_agent("c", "--cpus 4");
    site.write("pipeline.toml", PIPELINE);
    site.write("file.wasm", heddle_builtin::FIFO);
    // Tasks stall a little past the point that the test has reached, so each swap is under load.
    site.write("allowed.0", "");
    let script = "i=$HEDDLE_TASK_INDEX; echo $i >> marks
        until [ -e allowed.$((i / 470)) ] || [ ! -d home ]; do sleep 0.01; done";
    let array = site.submit("--tasks 10000", script);
    let waiter = site.spawn(&format!("wait {array}"));
    for swap in 1..=20 {
        until(|| site.read("marks").lines().count() >= swap * 470 - 200);
        site.write(&format!("allowed.{swap}"), "");
        let policy = ["fifo", "file.wasm"][swap % 2];
        site.ok(&format!("policy set {policy} --set strict={}", swap % 3 == 0));
        if swap == 9 {
            site.ok("submit pipeline.toml --priority 1");
        }
        if swap == 10 {
            site.kill("host");
            site.start_host();
        }
    }
    assert_eq!(site.show(array)["state"], "running");
    site.write("allowed.21", "");
    assert!(waiter.wait_with_output().unwrap().status.success());
    site.ok("wait 2");
    site.assert_marks("marks", 0..10_000);
    let stages = [("split", 1), ("left", 40), ("right", 4), ("join", 1)];
    site.assert_marks(
        "stages",
        stages.iter().flat_map(|(s, n)| (0..*n).map(move |i| format!("{s}.{i}"))),
    );
    assert_eq!(site.json("policy show")["faults"], serde_json::json!([]));
}

#[test]
fn killing_hosts_and_agents_under_load_repeats_nothing() {
    let mut site = Site::new("", 4);
    site.start_agent("b", "--cpus 4");
    let id = site.submit("--tasks 3000", "echo $HEDDLE_TASK_INDEX >> marks");
    for (round, victim) in ["a", "host", "b"].into_iter().cycle().take(12).enumerate() {
        until(|| site.read("marks").lines().count() > round * 200);
        site.kill(victim);
        match victim {
            "host" => site.start_host(),
            agent => site.start_agent(agent, "--cpus 4"),
        }
    }
    site.ok(&format!("wait {id}"));
    site.assert_marks("marks", 0..3_000);
}

#[test]
fn a_task_that_ends_while_everything_is_down_keeps_its_status_and_output() {
    let mut site = Site::new("", 1);
    let run = site.spawn(&format!(
        "run -- sh -c 'echo one; echo $PPID > supervisor; {GATE}; echo two; exit 7'"
    ));
    let supervisor = site.pid_in("supervisor");
    site.kill("host");
    site.kill("a");
    site.release();
    until(|| !is_alive(supervisor));
    site.start_host();
    site.start_agent("a", "");
    let output = run.wait_with_output().unwrap();
    assert_eq!((output.status.code(), &*text(&output.stdout)), (Some(7), "one\ntwo\n"));
    assert_eq!(site.show(1)["attempts"].as_array().unwrap().len(), 1);
}

#[test]
fn a_cancellation_reaches_a_task_whose_agent_was_down() {
    let mut site = Site::new("", 1);
    let id = site.submit("", &format!("echo $$ > task; {GATE}"));
    let task = site.pid_in("task");
    site.kill("a");
    site.ok(&format!("cancel {id}"));
    site.kill("host");
    site.start_host();
    assert!(is_alive(task));
    site.start_agent("a", "");
    site.until_state(id, "cancelled");
    assert!(!is_alive(task));
}

#[test]
fn a_launch_that_never_arrived_is_repeated_only_if_the_agent_kept_its_records() {
    for keeps_records in [true, false] {
        let mut site = Site::new("", 1);
        signal(site.pid("a"), Signal::STOP);
        let id = site.submit("", "true");
        site.until_state(id, "running");
        site.kill("a");
        site.until_node("a", "unreachable");
        if !keeps_records {
            fs::remove_dir_all(site.path("home/agents/a")).unwrap();
        }
        site.start_agent("a", "");
        site.until_state(id, if keeps_records { "succeeded" } else { "failed" });
    }
}

#[test]
fn a_lost_nodes_stale_task_is_ended_before_the_node_takes_work_again() {
    let mut site = Site::new("grace = '300ms'\nnode-lost-after = '200ms'", 1);
    let first = format!("trap '' TERM; echo $$ > stale; {GATE}");
    let script =
        format!("if [ $HEDDLE_ATTEMPT = 1 ]; then {first}; else ! kill -0 $(cat stale); fi");
    let id = site.submit("--requeue-on lost", &script);
    site.pid_in("stale");
    site.kill("a");
    site.until_node("a", "lost");
    site.start_agent("a", "");
    site.ok(&format!("wait {id}"));
    assert_eq!(site.show(id)["attempts"][0]["state"], "lost");
}

#[test]
fn a_repeated_submission_makes_one_job_across_a_restart() {
    use heddle_proto::{Command, JobSpec, Stage, SubmitRequest};
    let mut site = Site::new("", 1);
    let command =
        Some(Command { argv: vec!["true".into()], cwd: "/".into(), ..Command::default() });
    let job =
        Some(JobSpec { stages: vec![Stage { command, ..Stage::default() }], ..JobSpec::default() });
    let ids = ["first", "first", "second"].map(|key| {
        site.kill("host");
        site.start_host();
        tokio::runtime::Runtime::new().unwrap().block_on(async {
            let client = heddle_client::Client::connect(&*site.path("home")).await.unwrap();
            client
                .jobs()
                .submit(SubmitRequest { job: job.clone(), key: key.into() })
                .await
                .unwrap()
                .into_inner()
                .id
        })
    });
    assert_eq!(ids, [1, 1, 2]);
}

#[test]
fn a_host_that_cannot_write_acknowledges_nothing_and_recovers() {
    let mut site = Site::empty();
    // With SIGXFSZ ignored, a file size limit makes writes fail as a full disk does.
    let mut host = std::process::Command::new("sh");
    host.args(["-c", "trap '' XFSZ; exec \"$0\" host 2>/dev/null", env!("CARGO_BIN_EXE_heddle")]);
    host.env("HEDDLE_HOME", site.path("home"));
    site.start("host", host);
    until(|| site.output("nodes").status.success());
    site.start_agent("a", "--cpus 2");
    let id = site.submit("--tasks 6", &format!("echo $HEDDLE_TASK_INDEX >> marks; {GATE}"));
    until(|| site.read("marks").lines().count() == 2);
    let limit = |current| {
        prlimit(
            Pid::from_raw(site.pid("host") as i32),
            Resource::Fsize,
            Rlimit { current, maximum: None },
        )
        .unwrap()
    };
    let follower = site.spawn(&format!("logs {id} --follow"));
    let waiter = site.spawn(&format!("wait {id}"));
    limit(Some(0));
    site.release();
    site.fails("submit -- touch refused", "nothing was acknowledged");
    for line in ["nodes", "why 1", "policy show", "jobs"] {
        site.ok(line);
    }
    limit(None);
    assert!(
        [follower, waiter].into_iter().all(|client| client
            .wait_with_output()
            .unwrap()
            .status
            .success())
    );
    site.assert_marks("marks", 0..6);
    assert!(
        site.json("jobs --all").as_array().unwrap().len() == 1 && !site.path("refused").exists()
    );
}

#[test]
fn a_damaged_or_newer_store_is_named_and_left_alone() {
    let mut site = Site::new("", 1);
    site.ok("run -- true");
    site.kill("host");
    let path = site.path("home/heddle.db");
    rusqlite::Connection::open(&path)
        .unwrap()
        .execute_batch("PRAGMA wal_checkpoint(TRUNCATE)")
        .unwrap();
    let good = fs::read(&path).unwrap();
    let overwritten = |range: std::ops::Range<usize>| {
        let mut bytes = good.clone();
        bytes[range].fill(0x7f);
        bytes
    };
    let cases = [
        (Vec::new(), "heddle.db is damaged"),
        (good[..good.len() / 2].to_vec(), "heddle.db is damaged"),
        (overwritten(0..100), "heddle.db is damaged"),
        (overwritten(good.len() / 2..good.len()), "heddle.db is damaged"),
        (overwritten(60..64), "from a newer Heddle"),
    ];
    for (bytes, cause) in cases {
        fs::write(&path, &bytes).unwrap();
        site.fails("host", cause);
        assert!(fs::read(&path).unwrap() == bytes);
    }
}

#[test]
fn a_node_that_cannot_start_tasks_leaves_instead_of_failing_them() {
    let mut site = Site::new("", 1);
    site.start_agent("b", "--cpus 1");
    fs::remove_dir_all(site.path("home/agents/a")).unwrap();
    let id = site.submit("--tasks 50", "true");
    until(|| site.show(id)["tasks"]["succeeded"] == 49);
    site.until_node("a", "unreachable");
    assert_eq!(site.show(id)["tasks"]["failed"], 0);
}

#[test]
fn an_agent_whose_folder_was_deleted_ends_its_old_tasks_before_it_joins() {
    let mut site = Site::new("", 1);
    site.submit("", &format!("echo $$ > task; {GATE}"));
    let task = site.pid_in("task");
    site.kill("a");
    site.until_node("a", "unreachable");
    fs::remove_dir_all(site.path("home/agents/a")).unwrap();
    site.start_agent("a", "");
    assert!(!is_alive(task));
}

#[test]
fn after_the_wall_clock_goes_back_two_years_time_goes_on_and_limits_hold() {
    let mut site = Site::new("", 1);
    site.kill("host");
    let store = rusqlite::Connection::open(site.path("home/heddle.db")).unwrap();
    let sql = "UPDATE host SET clock = clock + 2 * 365 * 86400000 RETURNING clock";
    let stored: i64 = store.query_row(sql, [], |row| row.get(0)).unwrap();
    drop(store);
    site.start_host();
    let id = site.submit("--time-limit 200ms", GATE);
    site.fails(&format!("wait {id}"), "ran past its time limit");
    let submitted: jiff::Timestamp = site.show(id)["submitted"].as_str().unwrap().parse().unwrap();
    assert!(submitted.as_millisecond() >= stored);
}
