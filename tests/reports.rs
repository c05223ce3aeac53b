//! Events, usage, metrics, logs as JSON, and searches of the history.

use std::io::{BufRead, BufReader};

use heddle_proto::{JobFilter, JobSpec, JobState, ListRequest, Stage};
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use serde_json::Value;

use crate::site::*;

fn lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn kinds(events: &[Value]) -> Vec<&str> {
    events.iter().map(|event| event["kind"].as_str().unwrap()).collect()
}

#[test]
fn a_follower_gets_each_event_once_through_a_crash() {
    let mut site = Site::new("", 1);
    let mut follower = site.spawn("events --follow --json --after 0");
    site.output("run --name flaky --retries 1 -- sh -c 'exit 3'");
    site.ok("policy set fair");
    site.kill("host");
    site.start_host();
    site.until_node("a", "ready");
    site.run("", "true");
    let expected = "node-ready job-submitted job-started task-failed task-failed job-failed policy-set \
        node-ready job-submitted job-started job-succeeded";
    let expected = Vec::from_iter(expected.split_whitespace());
    let seen = BufReader::new(follower.stdout.take().unwrap()).lines().take(expected.len());
    let seen = lines(&Vec::from_iter(seen.map(Result::unwrap)).join("\n"));
    follower.kill().and_then(|()| follower.wait()).unwrap();
    assert_eq!(kinds(&seen), expected);
    assert_eq!([&seen[5]["name"], &seen[5]["detail"]], ["flaky", "the task exited with status 3"]);
    assert_eq!(lines(&site.ok("events --json")), seen);
    assert_eq!(lines(&site.ok(&format!("events --json --after {}", seen[7]["id"]))), seen[8..]);
    assert_eq!(lines(&site.ok(&format!("events --json --since {}", seen[7]["at"]))), seen[7..]);
    site.fails("events --after 999", "the newest is 11");
    site.submit("--name '\u{1b}[2J'", "true");
    assert!(!site.ok("events").contains('\u{1b}'));
}

#[test]
fn usage_counts_ended_and_running_tasks_once_each() {
    let mut site = Site::host("queue = [{ name = 'x' }, { name = 'y' }]");
    site.start_agent("a", "--cpus 8 --memory 8G --gpus 2");
    let id = site.submit("--queue x --tasks 2 --cpus 2 --gpus 0.5 --memory 1G", GATE);
    let hours = |flags: &str, column: &str| {
        site.json(&format!("usage {flags}"))["rows"][0][column].as_f64()
    };
    until(|| hours("", "gpu_hours") > Some(0.0));
    site.release();
    site.ok(&format!("wait {id}"));
    let held = |attempt: &Value| {
        let [started, ended] = ["started", "ended"]
            .map(|key| attempt[key].as_str().unwrap().parse::<jiff::Timestamp>().unwrap());
        ended.duration_since(started).as_secs_f64() / 3_600.0
    };
    let held: f64 = site.show(id)["attempts"].as_array().unwrap().iter().map(held).sum();
    for (column, rate) in [("cpu_hours", 2.0), ("gpu_hours", 0.5), ("memory_gib_hours", 1.0)] {
        assert!((hours("", column).unwrap() / (held * rate) - 1.0).abs() < 1e-9, "{column}");
    }
    site.run("--queue y", "true");
    let rows = |flags: &str| site.json(&format!("usage {flags}"))["rows"].as_array().unwrap().len();
    assert_eq!(
        [rows("--by queue"), rows("--by user"), rows("--since 2020-01-01 --until 2h")],
        [2, 1, 0]
    );
    site.fails("usage --since 1h --until 2h", "must begin before it ends");
}

#[test]
fn metrics_follow_the_cluster_and_their_number_is_bounded() {
    let queues = String::from_iter((0..300).map(|n| format!("[[queue]]\nname = 'q{n}'\n")));
    let site = Site::new(&queues, 2);
    let scrape = format!("-H 'Authorization: Bearer {}'", site.token("--metrics"));
    let before = site.curl(&scrape, "metrics").1.lines().count();
    site.output("run --queue q0 --name secret -- false");
    site.until_state(site.submit("--queue q0 --tasks 5", GATE), "running");
    let (_, text) = site.curl(&scrape, "metrics");
    let expected = r#"heddle_jobs_submitted_total 2
        heddle_jobs_ended_total{state="failed"} 1
        heddle_tasks{state="waiting"} 3.0
        heddle_used{resource="cpus"} 2.0
        heddle_nodes{state="ready"} 1.0
        heddle_queue_demand{queue="q0",resource="cpus"} 5.0
        heddle_job_wait_seconds_count 2
        heddle_leading 1.0"#;
    for line in expected.lines() {
        assert!(text.lines().any(|found| found == line.trim()), "{line} is not in {text}");
    }
    assert_eq!(text.lines().count(), before);
    assert!(!text.contains("secret") && !text.contains("q299") && text.ends_with("# EOF\n"));
}

#[test]
fn daemons_log_json_on_request() {
    let mut site = Site::empty();
    let mut up = site.command("up --json --name a");
    up.env("HEDDLE_LOG", "debug");
    site.start("up", up);
    site.run("", "true");
    site.kill("up");
    let log = site.read("up.log");
    let log = lines(&log[..log.rfind('\n').unwrap()]);
    let has = |message: &str, key: &str, value: Value| {
        log.iter().any(|line| line["message"] == message && line[key] == value)
    };
    assert!(
        has("job-succeeded", "job", 1.into())
            && has("the node has joined the host", "node", "a".into())
    );
    assert!(log.iter().any(|line| line["span"]["method"] == "/heddle.v1.Jobs/Submit"));
}

#[test]
fn bash_completes_commands_and_flags() {
    let site = Site::empty();
    site.write("complete", site.ok("completions bash"));
    let mut bash = std::process::Command::new("bash");
    let script = ". ./complete; COMP_WORDS=(heddle events --fol); COMP_CWORD=2; _heddle heddle --fol events; echo $COMPREPLY";
    bash.args(["-c", script]).current_dir(site.path(""));
    assert_eq!(ok(bash), "--follow\n");
}

#[test]
fn the_recent_part_of_a_log_is_its_end() {
    let site = Site::new("", 1);
    for output in ["", "--output out"] {
        let id = site.submit(output, "seq 500000");
        site.ok(&format!("wait {id}"));
        let (all, recent) =
            (site.ok(&format!("logs {id}")), site.ok(&format!("logs {id} --recent")));
        assert!(
            all.ends_with(&recent) && (128 << 10..512 << 10).contains(&(recent.len() + 1_000)),
            "{}",
            recent.len()
        );
    }
}

#[test]
fn nodes_are_filtered_and_name_the_holders_of_gpus() {
    let mut site = Site::new("", 1);
    site.start_agent("b", "--cpus 2 --gpus 2 --gpu-model H100");
    let id = site.submit("--gpus 1", GATE);
    site.until_state(id, "running");
    site.ok("node drain a");
    assert!(site.ok("events").contains("node-drained"));
    let names = |flags: &str| {
        String::from_iter(
            site.json(&format!("nodes {flags}"))
                .as_array()
                .unwrap()
                .iter()
                .map(|n| n["name"].as_str().unwrap()),
        )
    };
    assert_eq!(
        ["", "--limit 1", "--state troubled", "--state ready", "--search h1", "--search zz"]
            .map(names),
        ["ab", "a", "a", "b", "b", ""]
    );
    assert_eq!(site.ok("nodes --gpus").matches(&format!("job {id} of")).count(), 1);
}

/// After the restart, most of the jobs are in blocks that the sieve can pass over.
#[tokio::test]
async fn a_filter_finds_just_what_a_reading_of_every_job_finds() {
    let mut site = Site::host("queue = [{ name = 'a' }, { name = 'a.x' }, { name = 'ab' }]");
    let client = heddle_client::Client::connect(&*site.path("home")).await.unwrap();
    let mut random = StdRng::seed_from_u64(5);
    let words = ["Train", "éval", "x", "sweep-17", "sweep-170", "lr=0.1", "a%", "_"];
    let mut submissions = tokio::task::JoinSet::new();
    for n in 0..900 {
        let command = heddle_proto::Command {
            argv: vec!["true".into()],
            cwd: "/".into(),
            ..Default::default()
        };
        let is_rare = random.random_ratio(1, 80);
        let job = JobSpec {
            name: if is_rare {
                words.choose(&mut random).unwrap().to_string()
            } else {
                format!("job {n}")
            },
            queue: if random.random_ratio(1, 150) { "a.x" } else { "ab" }.into(),
            labels: random
                .random_ratio(1, 200)
                .then(|| ("lr".into(), "0.1".into()))
                .into_iter()
                .collect(),
            stages: vec![Stage { command: Some(command), ..Stage::default() }],
            ..JobSpec::default()
        };
        let client = client.clone();
        submissions.spawn(async move { client.submit(job).await.unwrap() });
    }
    submissions.join_all().await;
    client.cancel(&Vec::from_iter((1..=900).filter(|id| !(300..303).contains(id)))).await.unwrap();
    site.kill("host");
    site.start_host();
    let list = async |filter, limit| {
        client
            .list(ListRequest { include_ended: true, filter, limit, ..Default::default() })
            .await
            .unwrap()
    };
    let (all, mut found) = (list(None, None).await, 0);
    for round in 0..150 {
        // Jobs also end after their block was learnt.
        if round == 75 {
            client.cancel(&[300]).await.unwrap();
        }
        let state = |job: &heddle_proto::Job| {
            if job.id == 300 && round >= 75 { JobState::Cancelled } else { job.state() }
        };
        let word = words.choose(&mut random).unwrap();
        let search = if random.random_bool(0.7) { word.to_uppercase() } else { String::new() };
        let queue = *[None, None, Some("a"), Some("a.x"), Some("ab")].choose(&mut random).unwrap();
        let wanted = random.random_bool(0.4).then(|| *JobState::ALL.choose(&mut random).unwrap());
        let passes = |job: &&heddle_proto::Job| {
            let text = format!("{} {} {}", job.name, job.user, heddle_describe::pairs(&job.labels));
            text.to_uppercase().contains(&search)
                && queue.is_none_or(|queue| {
                    job.queue == queue || job.queue.starts_with(&format!("{queue}."))
                })
                && wanted.is_none_or(|wanted| wanted == state(job))
        };
        let expected = Vec::from_iter(all.iter().rev().filter(passes).take(200).map(|job| job.id));
        let states = wanted.into_iter().map(i32::from).collect();
        let filter =
            JobFilter { search, queue: queue.map(Into::into), states, ..JobFilter::default() };
        let listed = list(Some(filter.clone()), Some(200)).await;
        assert_eq!(Vec::from_iter(listed.iter().rev().map(|job| job.id)), expected, "{filter:?}");
        found += usize::from(!expected.is_empty());
    }
    assert!(found > 40);
    assert_eq!(site.json("jobs --state pending,failed --queue root").as_array().unwrap().len(), 2);
}
