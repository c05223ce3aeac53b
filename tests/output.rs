use std::io::Read;

use crate::site::*;

#[test]
fn logs_are_byte_for_byte() {
    let site = Site::new("", 1);
    let bytes: Vec<u8> =
        (0..3_000_000_u32).map(|n| (n.wrapping_mul(2_654_435_761) >> 24) as u8).collect();
    site.write("data", &bytes);
    assert!(site.output("run -- cat data").stdout == bytes);
    assert!(site.output("logs 1").stdout == bytes);
}

#[test]
fn following_a_queued_job_waits_and_then_streams_while_it_runs() {
    let site = Site::new("", 1);
    let blocker = site.submit("", GATE);
    let id = site.submit("", &format!("printf early; {GATE}; printf late"));
    let mut follower = site.spawn(&format!("logs {id} --follow"));
    site.ok(&format!("cancel {blocker}"));
    let mut early = [0; 5];
    follower.stdout.as_mut().unwrap().read_exact(&mut early).unwrap();
    site.release();
    assert_eq!((&early, &*text(&follower.wait_with_output().unwrap().stdout)), (b"early", "late"));
}

#[test]
fn tasks_and_attempts_can_be_picked() {
    let site = Site::new("", 2);
    let script = "'echo $HEDDLE_TASK_INDEX.$HEDDLE_ATTEMPT; [ $HEDDLE_ATTEMPT = 2 ]'";
    assert_eq!(
        site.ok(&format!("run --tasks 2 --retries 3 -- sh -c {script}")),
        "0.1\n0.2\n1.1\n1.2\n"
    );
    assert_eq!(site.ok("logs 1"), "0.2\n1.2\n");
    assert_eq!(site.ok("logs 1 --task 1 --attempt 1"), "1.1\n");
    site.fails("logs 1 --task 2", "only 0 to 1");
    site.fails("logs 1 --attempt 3", "no attempt 3");
    site.fails("logs 1 --stage other", "only main");
}

#[test]
fn an_output_file_is_emptied_only_by_the_first_attempt_of_its_only_task() {
    let site = Site::new("", 2);
    site.write("own.txt", "old\n");
    site.write("shared.txt", "old\n");
    let flaky = "sh -c 'echo $HEDDLE_ATTEMPT; [ $HEDDLE_ATTEMPT = 2 ]'";
    assert_eq!(site.ok(&format!("run --retries 1 --output own.txt -- {flaky}")), "1\n2\n");
    site.ok("run --tasks 2 --output shared.txt -- echo new");
    site.ok("run --tasks 2 --output out/%j-%a.txt -- echo each");
    let files = ["own.txt", "shared.txt", "out/3-1.txt"].map(|name| site.read(name));
    assert_eq!(files, ["1\n2\n", "old\nnew\nnew\n", "each\n"]);
    assert_eq!(site.ok("run --output /dev/stdout -- echo here"), "here\n");
    std::fs::remove_file(site.path("own.txt")).unwrap();
    site.fails("logs 1", "No such file");
    assert_eq!(site.ok("run --output none -- echo gone"), "");
}

#[test]
fn output_that_is_out_of_reach_is_an_error_and_not_silence() {
    let mut site = Site::new("", 1);
    site.ok("run -- echo kept");
    site.kill("a");
    site.until_node("a", "unreachable");
    site.fails("logs 1", "unreachable");
    std::fs::remove_dir_all(site.path("home/agents/a/logs")).unwrap();
    site.start_agent("a", "");
    site.fails("logs 1", "no longer has the file");
}

#[test]
fn a_reader_that_stalls_holds_up_nobody() {
    let site = Site::new("", 1);
    site.ok("run --output none -- true");
    let id = site.submit("", "head -c 30000000 /dev/zero");
    site.ok(&format!("wait {id}"));
    let mut stalled = site.spawn(&format!("logs {id}"));
    stalled.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    assert_eq!(site.ok("run -- echo through"), "through\n");
    assert_eq!(stalled.wait_with_output().unwrap().stdout.len(), 29_999_999);
}

#[test]
fn wait_shows_progress_on_a_terminal() {
    use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
    let site = Site::new("", 2);
    let id = site.submit("--tasks 3", GATE);
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let mut terminal = std::fs::File::from(openpt(flags).unwrap());
    unlockpt(&terminal).unwrap();
    let screen = ioctl_tiocgptpeer(&terminal, flags).unwrap();
    let mut wait =
        site.command(&format!("wait {id}")).env("TERM", "xterm").stderr(screen).spawn().unwrap();
    let (mut shown, mut buffer) = (String::new(), [0; 1_024]);
    until(|| {
        let length = terminal.read(&mut buffer).unwrap();
        shown += &text(&buffer[..length]);
        shown.contains("0/3 tasks") && shown.contains("2 running")
    });
    site.release();
    // Reading fails once the command has closed the terminal.
    let _ = terminal.read_to_end(&mut Vec::new());
    assert!(wait.wait().unwrap().success());
}
