//! Sweeps, retries and dependencies, and changing jobs after their submission.

use serde_json::Value;

use crate::site::*;

fn time(value: &Value) -> i64 {
    value.as_str().unwrap().parse::<jiff::Timestamp>().unwrap().as_millisecond()
}

#[test]
fn an_array_runs_its_own_indices_and_no_more_at_once_than_it_allows() {
    let mut site = Site::new("", 8);
    let id = site.submit(
        "--array 1-9:4,20,3%2 --output %3a.out --error %a.err",
        &format!("echo $HEDDLE_TASK_INDEX | tee -a marks; echo no >&2; {GATE}"),
    );
    until(|| site.read("marks").lines().count() == 2);
    site.kill("host");
    site.start_host();
    site.until_node("a", "ready");
    assert!(site.ok(&format!("why {id}")).contains("only 2 of its tasks at once"));
    assert_eq!(site.show(id)["tasks"]["running"], 2);
    site.release();
    site.ok(&format!("wait {id}"));
    site.assert_marks("marks", [1, 3, 5, 9, 20]);
    assert_eq!(
        [site.read("020.out"), site.read("20.err"), site.ok(&format!("logs {id} --task 9"))],
        ["20\n", "no\n", "9\n"]
    );
    assert_eq!(site.show(id)["attempts"][4]["task"], 20);
    site.fails(&format!("logs {id} --task 2"), "only some from 1 to 20");
}

#[test]
fn a_retry_runs_only_what_failed_and_then_what_waited_for_it() {
    let mut site = Site::new("", 4);
    site.write("data", "staged");
    site.write(
        "job.toml",
        r#"defaults = { env = { OWN = "kept" }, file = "data", cwd = "." }
        stage = [
          { name = "sweep", array = "1-6", command = "echo $HEDDLE_TASK_INDEX >> marks; [ -e fixed ] || [ $((HEDDLE_TASK_INDEX % 3)) != 0 ]" },
          { name = "pair", tasks = 2, gang = true, command = "[ -e fixed ] && echo pair$RANK >> marks" },
          { name = "aside", command = "echo aside >> marks" },
          { name = "sum", after = ["sweep", "pair"], command = "echo sum $OWN $(cat $HEDDLE_FILES/data) >> marks" },
        ]"#,
    );
    let id: u64 = site.ok("submit job.toml").trim().parse().unwrap();
    let child = site.submit(&format!("--after {id}"), "echo child >> marks");
    site.fails(&format!("wait {id} {child}"), "failed");
    site.fails(&format!("retry {child} --failed"), "has ended the wrong way");
    // A start also erases what can no longer be needed.
    site.kill("host");
    site.start_host();
    site.write("fixed", "");
    site.ok("node drain a");
    assert_eq!(site.json(&format!("retry {id} --failed"))["tasks"], 5);
    site.fails(&format!("retry {id} --failed"), "it has not ended");
    site.ok(&format!("retry {child} --failed"));
    site.kill("host");
    site.start_host();
    site.ok("node resume a");
    site.ok(&format!("wait {id} {child}"));
    site.assert_marks(
        "marks",
        "1,2,3,4,5,6,3,6,pair0,pair1,aside,sum kept staged,child".split(','),
    );
    site.fails(&format!("retry {id} --failed"), "nothing of it failed");
}

#[test]
fn each_kind_of_dependency_holds_before_and_after_its_parent_ends() {
    let mut site = Site::new("", 2);
    let parents = ["true", "false"].map(|end| site.submit("", &format!("{GATE}; {end}")));
    let children = |site: &Site| {
        Vec::from_iter(parents.iter().flat_map(|id| {
            ["after", "after-any", "after-failed"]
                .map(|how| site.submit(&format!("--{how} {id}"), "true"))
        }))
    };
    let early = children(&site);
    site.kill("host");
    site.start_host();
    site.until_node("a", "ready");
    assert!(site.ok(&format!("why {}", early[2])).contains("waits for job 1 to fail"));
    site.release();
    site.fails("wait 1 2", "failed");
    for ids in [early, children(&site)] {
        let expected =
            ["succeeded", "succeeded", "cancelled", "cancelled", "succeeded", "succeeded"];
        ids.into_iter().zip(expected).for_each(|(id, state)| site.until_state(id, state));
    }
}

#[test]
fn delays_are_kept_through_a_restart_and_take_no_room() {
    let mut site = Site::new("", 2);
    let second_time = "[ $HEDDLE_ATTEMPT = 2 ]";
    let retried = ["", "--gang --tasks 2"]
        .map(|shape| site.submit(&format!("{shape} --retries 1 --retry-delay 4s"), second_time));
    let late = site.submit("--not-before 4s", "true");
    until(|| retried.iter().all(|id| site.ok(&format!("why {id}")).contains("retry delay")));
    site.kill("host");
    site.start_host();
    site.run("--cpus 2", "true");
    site.ok(&format!("wait {} {} {late}", retried[0], retried[1]));
    for id in retried {
        let attempts = site.show(id)["attempts"].as_array().unwrap().clone();
        assert!(
            time(&attempts.last().unwrap()["started"]) - time(&attempts[0]["started"]) >= 4_000
        );
    }
    assert!(time(&site.show(late)["started"]) >= time(&site.show(late)["not_before"]));
}

#[test]
fn one_key_makes_one_job() {
    let site = Site::new("", 1);
    let ids = ["a", "a", "b"]
        .map(|key| site.submit(&format!("--idempotency-key {key}"), "echo ran >> marks"));
    site.ok("wait 1 2");
    assert_eq!((ids, site.read("marks")), ([1, 1, 2], "ran\nran\n".into()));
}

#[test]
fn a_held_job_starts_nothing_and_a_selection_finds_its_jobs() {
    let mut site = Site::new("queue = [{ name = 'default' }, { name = 'other' }]", 1);
    let ids = ["--name x", "--name y", "--name x --queue other"]
        .map(|flags| site.submit(&format!("--hold {flags}"), GATE));
    site.kill("host");
    site.start_host();
    site.run("", "true");
    assert!(site.ok("why 1").contains("it is held") && site.ok("jobs").contains("pending (held)"));
    site.ok("release --name y");
    site.until_state(ids[1], "running");
    site.fails("cancel", "name some jobs");
    site.ok("cancel --name x --queue other --state pending");
    assert_eq!(ids.map(|id| site.show(id)["state"].clone()), ["pending", "running", "cancelled"]);
    site.ok("hold 2");
    site.ok("requeue 2");
    site.until_state(ids[1], "pending");
    site.release();
    site.ok("release 1 2");
    site.ok("wait 1 2");
}

#[test]
fn a_job_changes_its_queue_and_its_time_limit_under_each_policy() {
    let queues = "queue = [{ name = 'shut', max-running-jobs = 0 }, { name = 'open', default-time-limit = '1h' }]";
    let mut site = Site::new(queues, 2);
    for policy in ["fifo", "backfill", "capacity", "fair", "deadline"] {
        site.ok(&format!("policy set {policy}"));
        let id =
            site.submit("--queue shut", &format!("echo $HEDDLE_QUEUE > in$HEDDLE_JOB_ID; {GATE}"));
        site.fails(&format!("update {id} --queue nowhere --priority 3"), "there is no queue");
        site.ok(&format!("update {id} --queue open"));
        until(|| site.read(&format!("in{id}")) == "open\n");
        assert_eq!(
            [&site.show(id)["priority"], &site.show(id)["stages"][0]["time_limit_ms"]],
            [0, 3_600_000]
        );
        site.fails(&format!("update {id} --queue shut"), "only while nothing of it runs");
        site.fails(&format!("update {id} --time-limit 1ms"), "that limit would end it");
        site.fails(&format!("update {id} --time-limit +1h"), "the whole limit");
        assert!((1..60).any(|limit| {
            site.output(&format!("update {id} --time-limit {limit}s")).status.success()
        }));
        assert_eq!(site.ended(id)["state"], "timed-out");
    }
    assert_eq!(site.json("policy show")["faults"], serde_json::json!([]));
    let longer = site.submit("--queue open --time-limit 3s", GATE);
    site.until_state(longer, "running");
    site.ok(&format!("update {longer} --time-limit 2h"));
    site.kill("host");
    site.start_host();
    assert_eq!(site.ended(site.submit("--queue open --time-limit 3s", GATE))["state"], "timed-out");
    assert_eq!(site.show(longer)["state"], "running");

    let next = site.submit("--queue open --cpus 2", "true");
    let expected = time(&site.json(&format!("why {next}"))["expected_start"])
        - time(&site.show(longer)["started"]);
    assert_eq!(expected, 7_200_000);
}

#[test]
fn a_retry_can_have_more_time_and_memory() {
    let site = Site::new("", 1);
    let id = site.submit("--time-limit 100ms", &format!("{GATE}; echo $HEDDLE_RESOURCES > booked"));
    assert_eq!(site.ended(id)["state"], "timed-out");
    site.ok(&format!("retry {id} --failed --time-limit 1h --memory 123M"));
    site.release();
    site.ok(&format!("wait {id}"));
    assert!(site.read("booked").contains(r#""memory_mib":123"#));
    assert_eq!(site.show(id)["stages"][0]["time_limit_ms"], 3_600_000);
}
