use rustix::process::Signal;

use crate::site::*;

const SHORT_GRACE: &str = "grace = '300ms'";

/// Starts a process that leaves the task's session and ignores TERM, and waits until it has.
fn daemon() -> String {
    format!(
        "(setsid sh -c 'trap \"\" TERM; echo $$ > daemon; {GATE}' &); until [ -s daemon ]; do sleep 0.01; done"
    )
}

#[test]
fn a_successor_starts_only_when_all_of_a_cancelled_task_is_gone() {
    let site = Site::new(SHORT_GRACE, 1);
    let id = site.submit(
        "",
        &format!("trap 'echo term > got; exit' TERM; {}; echo $$ > ready; {GATE}", daemon()),
    );
    let successor = site.submit("", "! kill -0 $(cat daemon)");
    site.pid_in("ready");
    site.ok(&format!("cancel {id}"));
    site.ok(&format!("wait {successor}"));
    assert_eq!(
        (site.show(id)["state"].as_str(), &*site.read("got")),
        (Some("cancelled"), "term\n")
    );
}

#[test]
fn what_a_finished_task_leaves_running_is_ended_and_its_status_kept() {
    let site = Site::new(SHORT_GRACE, 1);
    site.ok(&format!("wait {}", site.submit("", &daemon())));
    assert!(!is_alive(site.pid_in("daemon")));
}

#[test]
fn a_time_limit_fails_the_job_even_if_the_task_exits_cleanly() {
    let site = Site::new("", 1);
    let id = site.submit("--time-limit 500ms", &format!("trap 'exit 0' TERM; {GATE}"));
    site.fails(&format!("wait {id}"), "ran past its time limit");
    assert_eq!(site.show(id)["attempts"][0]["state"], "timed-out");
}

#[test]
fn ctrl_c_cancels_a_run() {
    let site = Site::new("", 1);
    let run = site.spawn(&format!("run -- sh -c 'echo $$ > task; {GATE}'"));
    let task = site.pid_in("task");
    signal(run.id(), Signal::INT);
    assert_eq!(run.wait_with_output().unwrap().status.code(), Some(130));
    assert!(!is_alive(task) && site.show(1)["state"] == "cancelled");
}

#[test]
fn one_failed_member_takes_its_gang_down() {
    let mut site = Site::new("", 2);
    site.start_agent("b", "--cpus 2");
    let id =
        site.submit("--tasks 4 --gang", &format!("[ $HEDDLE_TASK_INDEX = 2 ] && exit 9; {GATE}"));
    site.fails(&format!("wait {id}"), "task 2 exited with status 9");
    assert_eq!(site.show(id)["tasks"]["cancelled"], 3);
}

#[test]
fn a_task_cannot_end_its_supervisor_by_accident() {
    let site = Site::new("", 1);
    site.ok("run -- sh -c 'trap \"\" TERM; kill 0; kill $PPID'");
}

#[test]
fn a_task_whose_supervisor_dies_is_killed_and_not_run_again() {
    for agent_is_down in [false, true] {
        let mut site = Site::new("", 1);
        let id = site.submit(
            "",
            &format!("echo ran >> marks; {}; echo $PPID > supervisor; {GATE}", daemon()),
        );
        let supervisor = site.pid_in("supervisor");
        if agent_is_down {
            site.kill("a");
        }
        signal(supervisor, Signal::KILL);
        if agent_is_down {
            site.start_agent("a", "");
        }
        site.fails(&format!("wait {id}"), "was lost");
        assert!(!is_alive(site.pid_in("daemon")));
        site.ok("run -- true");
        site.assert_marks("marks", ["ran"]);
    }
}
