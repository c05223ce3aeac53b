use std::{fs, os::unix::fs::PermissionsExt};

use crate::site::*;

#[test]
fn the_demo_runs_to_its_end() {
    assert!(Site::empty().ok("demo").contains("600 of 600 tasks ran exactly once"));
}

#[test]
fn up_keeps_its_files_private_and_takes_its_agent_down_with_it() {
    let mut site = Site::empty();
    for _ in 0..2 {
        site.start("up", site.command("up --name box --cpus 3 --label disk=ssd"));
        until(|| site.output("nodes").status.success());
        assert_eq!(site.ok("run --cpus 3 --constraint disk=ssd -- printenv HEDDLE_NODE"), "box\n");
        site.kill("up");
    }
    for file in ["heddle.db", "heddle.db-wal", "agents"] {
        assert_eq!(
            fs::metadata(site.path("home").join(file)).unwrap().permissions().mode() & 0o077,
            0
        );
    }
}

#[test]
fn run_passes_on_both_streams_and_the_status() {
    let site = Site::new("", 1);
    let output = site.output("run -- sh -c 'echo out; echo err >&2; exit 42'");
    assert_eq!(
        (output.status.code(), &*text(&output.stdout), &*text(&output.stderr)),
        (Some(42), "out\n", "err\n")
    );
    assert_eq!(site.output("run -- sh -c 'kill -9 $$'").status.code(), Some(137));
}

#[test]
fn a_task_gets_the_submitters_surroundings_less_credentials_and_gpus() {
    let site = Site::new("", 1);
    fs::create_dir(site.path("sub")).unwrap();
    let environment = |flags: &str| {
        let mut command = site.command(&format!("run {flags} -- env"));
        command.envs([("MINE", "1"), ("HEDDLE_TOKEN", "secret"), ("CUDA_VISIBLE_DEVICES", "7")]);
        text(&command.output().unwrap().stdout)
    };
    let full = environment("--env EXTRA=a=b --cwd sub");
    let expected = "MINE=1 EXTRA=a=b CUDA_VISIBLE_DEVICES= HEDDLE_JOB_ID=1 HEDDLE_TASK_INDEX=0 \
        HEDDLE_TASK_COUNT=1 HEDDLE_ATTEMPT=1 HEDDLE_NODE=a";
    for entry in expected.split(' ') {
        assert!(full.lines().any(|line| line == entry), "{entry}");
    }
    assert!(!full.contains("secret") && !environment("--clean-env").contains("MINE="));
    assert!(site.ok("run --cwd sub -- pwd").ends_with("/sub\n"));
}

#[test]
fn stages_run_in_order_and_flags_override_the_file() {
    let site = Site::new("", 4);
    site.write(
        "job.toml",
        "\u{feff}name = 'pipeline'\r\n[defaults]\r\nenv = { WORD = 'file' }\r\n\
         [[stage]]\r\nname = 'sum'\r\nafter = 'parts'\r\ncommand = '''\r\ncat part.*\r\necho $WORD\r\n'''\r\n\
         [[stage]]\r\nname = 'parts'\r\ntasks = 3\r\ncpus = 0.5\r\n\
         command = ['sh', '-c', 'echo $HEDDLE_TASK_INDEX > part.$HEDDLE_TASK_INDEX']\r\n",
    );
    assert_eq!(site.ok("submit job.toml --env WORD=flag"), "1\n");
    site.ok("wait 1");
    assert_eq!(site.ok("logs 1 --stage sum"), "0\n1\n2\nflag\n");
    assert_eq!(site.json("jobs --all")[0]["name"], "pipeline");
    assert_eq!(site.json("jobs"), serde_json::json!([]));
}

#[test]
fn a_job_whose_parent_fails_is_cancelled_with_that_reason() {
    let site = Site::new("", 1);
    let parent = site.submit("", &format!("{GATE}; exit 1"));
    let early = site.submit(&format!("--after {parent}"), "touch ran");
    assert!(site.ok(&format!("why {early}")).contains("waits for job 1 to succeed"));
    site.release();
    site.fails(&format!("wait {early}"), "job 1, which it waited for, failed");
    let late = site.submit(&format!("--after {parent}"), "touch ran");
    assert_eq!(site.show(late)["state"], "cancelled");
    assert!(!site.path("ran").exists());
}

#[test]
fn a_raised_priority_changes_the_order() {
    let site = Site::new("", 1);
    site.submit("", GATE);
    let jobs = ["a", "b", "c"].map(|name| site.submit("", &format!("echo {name} >> order")));
    site.ok(&format!("update {} --priority 5", jobs[2]));
    site.ok(&format!("update {} --priority -5", jobs[0]));
    site.release();
    site.ok("wait 1 2 3 4");
    assert_eq!(site.read("order"), "c\nb\na\n");
    site.fails("update 1 --priority 1", "already ended");
}

#[test]
fn a_job_that_no_node_can_hold_says_so_and_runs_when_one_joins() {
    let mut site = Site::new("", 2);
    site.ok("policy set fifo --set strict=true");
    let output = site.output("submit --gpus 0.5 --tasks 3 --gang -- printenv CUDA_VISIBLE_DEVICES");
    assert!(output.status.success() && text(&output.stderr).contains("no node can hold it"));
    site.ok("run -- true");
    site.start_agent("gpu", "--cpus 4 --gpus 2");
    assert_eq!(site.ok("logs 1 --follow"), "0\n0\n1\n");
}

#[test]
fn parallel_submissions_through_a_swap_never_overbook() {
    let site = Site::new("", 2);
    let script = "for s in 1 2; do mkdir slot$s 2>/dev/null && sleep 0.01 && rmdir slot$s && exit; done; exit 1";
    let mut ids: Vec<u64> = std::thread::scope(|scope| {
        let submit = || (0..25).map(|_| site.submit("", script)).collect::<Vec<_>>();
        let threads: Vec<_> = (0..8).map(|_| scope.spawn(submit)).collect();
        site.ok("policy set fifo --set strict=true");
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    ids.sort_unstable();
    assert_eq!(ids, Vec::from_iter(1..=200));
    site.ok(&format!("wait {}", ids.iter().map(u64::to_string).collect::<Vec<_>>().join(" ")));
}

#[test]
fn users_text_cannot_drive_the_terminal() {
    let site = Site::new("", 1);
    site.submit("--name '\x1b[2Jx\ny' --label 'k=\x1b]0;title'", "true \x1b[31m");
    for line in ["jobs --all", "show 1"] {
        let shown = site.ok(line);
        assert!(!shown.contains('\x1b') && shown.contains(r"\u{1b}[2Jx\ny"), "{shown}");
    }
}
