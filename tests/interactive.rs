//! Standard input, terminals, `exec` and `forward`.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    process::{Child, Stdio},
};

use rand::{Rng, SeedableRng, rngs::StdRng};

use crate::{site::*, terminal::Terminal};

fn piped(site: &Site, line: &str) -> Child {
    site.command(line)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap()
}

fn noise(bytes: usize) -> Vec<u8> {
    let mut data = vec![0; bytes];
    StdRng::seed_from_u64(1).fill_bytes(&mut data);
    data
}

#[test]
fn standard_input_arrives_whole_through_crashes_of_the_host_and_the_agent() {
    let mut site = Site::new("", 1);
    // More than a user's other requests may come to.
    let data = noise(70 << 20);
    site.write("sent", &data);
    let mut run = site.command("run -- sh -c 'head -c 5000000 > got; touch a; until [ -e b ]; do sleep 0.02; done; cat >> got'");
    let mut run = run
        .stdin(std::fs::File::open(site.path("sent")).unwrap())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    until(|| site.path("a").exists());
    site.kill("host");
    site.start_host();
    site.kill("a");
    site.write("b", "");
    site.start_agent("a", "--cpus 1");
    assert!(run.wait().unwrap().success());
    assert!(std::fs::read(site.path("got")).unwrap() == data);
}

#[test]
fn input_is_left_alone_or_refused_where_it_cannot_be_passed() {
    let site = Site::new("", 2);
    site.write("input", "abc");
    let run = |flags: &str| {
        let input = std::fs::File::open(site.path("input")).unwrap();
        let output = site.command(&format!("run {flags} -- wc -c")).stdin(input).output().unwrap();
        (text(&output.stdout), text(&output.stderr).contains("got none"))
    };
    assert_eq!(
        [run(""), run("-n"), run("--retries 1")],
        [("3\n".into(), false), ("0\n".into(), false), ("0\n".into(), true)]
    );
    site.fails("run --pty --tasks 2 -- sh", "only a job of one task");
    // A task that never reads must not wait for its input to end.
    let mut idle = piped(&site, "run -- true");
    let _open = idle.stdin.take();
    assert!(idle.wait().unwrap().success());
}

#[test]
fn a_shell_has_a_real_terminal_that_outlasts_the_host() {
    let mut site = Site::new("", 1);
    let mut terminal = Terminal::new(site.command("run --pty -- bash --norc"));
    terminal.press("kept=yes; echo ready$((1+1))\r");
    terminal.shows("ready2");
    site.kill("host");
    until(|| !terminal.is_raw());
    site.start_host();
    until(|| terminal.is_raw());
    terminal.press("echo $kept-still\r");
    terminal.shows("yes-still");
    terminal.try_out_shell();
    // This is over before its client can attach.
    assert_eq!(site.ok("run --pty -- sh -c 'test -t 0 && echo brief'"), "brief\r\n");
    assert_eq!(site.ok("run --pty -- seq 50000").lines().count(), 50_000);
}

#[test]
fn a_job_whose_client_has_vanished_is_ended_unless_it_has_had_its_input() {
    let mut site = Site::new("client-silent-after = '2s'\ngrace = '10m'", 2);
    let mut fed = piped(&site, &format!("run -- sh -c 'cat; touch fed; {GATE}'"));
    drop(fed.stdin.take());
    until(|| site.path("fed").exists());
    let mut shell = Terminal::new(site.command("run --pty -- bash --norc"));
    shell.press("echo ready$((1+1))\r");
    shell.shows("ready2");
    let mut waiting = piped(&site, "run --cpus 2 -- cat");
    until(|| site.output("show 3").status.success());
    site.fails("requeue 2", "cannot run again");
    for client in [&mut fed, &mut waiting] {
        client.kill().and_then(|()| client.wait()).unwrap();
    }
    site.kill("host");
    drop(shell);
    site.start_host();
    for id in [2, 3] {
        site.until_state(id, "cancelled");
        assert_eq!(site.show(id)["reason"], "cancelled, since its client had gone");
    }
    site.release();
    site.ok("wait 1");
}

#[test]
fn exec_has_its_tasks_surroundings_and_ends_with_it() {
    let mut site = Site::host("");
    site.start_agent("a", "--cpus 2 --gpus 2");
    let about = "echo $HEDDLE_TASK_INDEX $CUDA_VISIBLE_DEVICES $MINE $PWD; cat /proc/self/cgroup";
    let id = site.submit(
        "--array 4,9 --gpus 1 --env MINE=x",
        &format!("({about}) > draft$$; mv draft$$ own$HEDDLE_TASK_INDEX; {GATE}"),
    );
    until(|| site.path("own4").exists() && site.path("own9").exists());
    assert_eq!(site.ok(&format!("exec {id} -- sh -c '{about}'")), site.read("own4"));
    assert_eq!(site.ok(&format!("exec {id} --task 9 -- sh -c '{about}'")), site.read("own9"));
    site.fails(&format!("exec {id} --task 5 -- true"), "no such task");
    site.fails(&format!("exec {id} -- no-such-program"), "is not in its PATH");

    let mut exec = piped(&site, &format!("exec {id} -- sh -c 'rev; echo oops >&2; exit 3'"));
    exec.stdin.take().unwrap().write_all(b"abc\n").unwrap();
    let output = exec.wait_with_output().unwrap();
    assert_eq!(
        (text(&output.stdout), text(&output.stderr), output.status.code()),
        ("cba\n".into(), "oops\n".into(), Some(3))
    );
    Terminal::new(site.command(&format!("exec {id} -- bash --norc"))).try_out_shell();

    let [mut dropped, mut outlived] = ["dropped", "outlived"].map(|name| {
        piped(&site, &format!("exec {id} -- sh -c 'echo $$ > {name}; exec sleep 1000'"))
    });
    let pids = ["dropped", "outlived"].map(|name| site.pid_in(name));
    dropped.kill().and_then(|()| dropped.wait()).unwrap();
    until(|| !is_alive(pids[0]));
    site.release();
    site.ok(&format!("wait {id}"));
    assert!(!is_alive(pids[1]) && !outlived.wait().unwrap().success());
    site.fails(&format!("exec {id} -- true"), "has already ended");
}

#[test]
fn forward_carries_connections_both_ways_until_the_job_ends() {
    let site = Site::new("", 1);
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = server.local_addr().unwrap().port();
    std::thread::spawn(move || {
        for mut stream in server.incoming().flatten() {
            // It answers only once the request has ended.
            let mut request = Vec::new();
            let _ = stream.read_to_end(&mut request).and_then(|_| stream.write_all(&request));
        }
    });
    let (id, waiting) = (site.submit("", GATE), site.submit("", "true"));
    site.until_state(id, "running");
    site.fails(&format!("forward {waiting} {port}"), "is not running");
    let mut forward = site.spawn(&format!("forward {id} {port}"));
    let address = BufReader::new(forward.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    for size in [0, 10, 5 << 20] {
        let (mut stream, data, mut answer) =
            (TcpStream::connect(&address).unwrap(), noise(size), Vec::new());
        stream.write_all(&data).and_then(|()| stream.shutdown(Shutdown::Write)).unwrap();
        stream.read_to_end(&mut answer).unwrap();
        assert!(answer == data, "{} of {size} bytes", answer.len());
    }
    site.release();
    assert!(forward.wait().unwrap().success());
}
