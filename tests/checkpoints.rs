//! Warnings, grace, and carrying on as a new attempt.

use crate::site::*;

/// It gets ten steps done in each attempt, and saves them only when it is warned.
const TRAINER: &str = r#"step=$(cat saved 2>/dev/null || echo 0)
trap 'echo $step > saved; echo saved at $step; exit 0' USR1
goal=$((step + 10))
while [ $step -lt $goal ]; do step=$((step + 1)); done
echo attempt $HEDDLE_ATTEMPT reached $step; touch reached$step
[ $step = 40 ] || while [ -d home ]; do sleep 0.02; done"#;

fn states(site: &Site, id: u64) -> Vec<String> {
    let mut attempts = site.show(id)["attempts"].as_array().unwrap().clone();
    attempts.sort_by_key(|attempt| attempt["attempt"].as_u64());
    attempts.iter().map(|attempt| attempt["state"].as_str().unwrap().into()).collect()
}

#[test]
fn a_trainer_reaches_its_last_step_across_a_preemption_and_two_time_limits() {
    let site = Site::new(
        "queue = [{ name = 'root', min-run-time = 0 }, { name = 'spare' }, { name = 'own', guarantee = '100%', preempt = true }]",
        1,
    );
    site.ok("policy set capacity");
    let id = site.submit("--queue spare --time-limit 1h --signal USR1@5m --requeue-on timeout,preempt --output train.log", TRAINER);
    until(|| site.path("reached10").exists());
    let urgent = site.submit("--queue own", GATE);
    site.until_state(urgent, "running");
    site.ok(&format!("update {id} --time-limit 303s"));
    site.release();
    site.ok(&format!("wait {id}"));
    assert_eq!(states(&site, id), ["preempted", "timed-out", "timed-out", "succeeded"]);
    let lines =
        (1..=4).flat_map(|n| [format!("attempt {n} reached {n}0\n"), format!("saved at {n}0\n")]);
    assert_eq!(site.read("train.log"), String::from_iter(lines.take(7)));
}

#[test]
fn a_requeue_warns_then_terminates_then_kills_and_uses_no_retry() {
    let site = Site::new("grace = '10m'\n[[queue]]\nname = 'default'\nmax-grace = '1s'", 1);
    site.fails("submit --grace 2s -- true", "the longest grace in queue default is 1s");
    site.fails("submit --signal KILL@1m -- true", "can be caught");
    site.fails("submit --signal USR1@1m --time-limit 1m -- true", "before the task had started");
    let script = "trap 'echo warned' USR2; trap 'echo term' TERM; touch up; [ $HEDDLE_ATTEMPT = 2 ] || while [ -d home ]; do sleep 0.02; done 2>/dev/null";
    let id = site.submit("--signal sigusr2@1h --grace 1s --output out", script);
    until(|| site.path("up").exists());
    site.ok(&format!("requeue {id}"));
    site.ok(&format!("wait {id}"));
    assert_eq!(
        (states(&site, id), site.read("out")),
        (vec!["requeued".into(), "succeeded".into()], "warned\nterm\n".into())
    );
    site.fails(&format!("requeue {id}"), "no task was running");
}

#[test]
fn the_warning_comes_while_the_host_is_down_and_a_clean_exit_then_succeeds() {
    let mut site = Site::new("", 1);
    let id = site.submit(
        "--time-limit 1h --signal USR1@59m57s",
        &format!("trap 'touch warned; exit 0' USR1; touch up; {GATE}"),
    );
    until(|| site.path("up").exists());
    site.kill("host");
    until(|| site.path("warned").exists());
    site.start_host();
    site.ok(&format!("wait {id}"));
}

#[test]
fn a_gang_is_requeued_whole_when_one_member_asks() {
    let site = Site::new("", 2);
    let script = format!(
        "[ $HEDDLE_ATTEMPT = 2 ] && exit; [ $RANK = 1 ] && echo requeue > $HEDDLE_PROGRESS; {GATE}"
    );
    let id = site.submit("--gang --tasks 2", &script);
    site.ok(&format!("wait {id}"));
    assert_eq!(states(&site, id), ["requeued", "requeued", "succeeded", "succeeded"]);
}

#[test]
fn a_task_that_the_warning_kills_fails_and_is_not_requeued() {
    let site = Site::new("", 1);
    let id = site.submit("--time-limit 1h --signal USR1@59m59s --requeue-on timeout", GATE);
    site.fails(&format!("wait {id}"), "killed by signal 10");
    assert_eq!(states(&site, id), ["failed"]);
}
