//! Limits through cgroups.

use std::path::Path;

use crate::site::*;

/// Shell that holds so many MiB in one process, and then runs `then`.
fn hold(mib: u32, then: &str) -> String {
    format!("dd if=/dev/zero bs={mib}M count=1 2>/dev/null | {{ head -c 1 >/dev/null; {then}; }}")
}

fn site(flags: &str) -> Option<Site> {
    let mut site = Site::host("");
    site.start_agent("a", &format!("--cpus 4 {flags}"));
    let is_enforced = site.node()["not_enforced"].as_object().unwrap().is_empty();
    (!lacks("the right to make cgroups", is_enforced)).then_some(site)
}

#[test]
fn a_task_that_passes_its_memory_is_killed_and_says_so_even_if_its_script_goes_on() {
    let Some(site) = site("") else { return };
    for rest in ["true", GATE] {
        let attempt =
            site.ended(site.submit("--memory 40M", &format!("{}; {rest}", hold(100, "true"))));
        let reason = attempt["reason"].as_str().unwrap();
        assert!(
            reason.contains("killed for memory at a peak of 4")
                && reason.ends_with("limit was 40 MiB"),
            "{reason}"
        );
        assert_eq!(attempt["exit_code"], 137);
    }
    // The same supervisor runs these, and neither that kill nor that peak counts against them.
    let peak =
        |script: &str| site.ended(site.submit("--memory 140M", script))["peak_memory_mib"].as_u64();
    assert!(matches!(peak(&hold(120, "true")), Some(120..130)));
    // Nor does the supervisor's own size. There is a figure only if a sample was taken.
    assert!(matches!(peak("true"), None | Some(0..3)));
    assert_eq!(site.show(3)["state"], "succeeded");
}

#[test]
fn files_that_one_task_leaves_in_memory_do_not_count_against_the_next() {
    let Some(site) = site("") else { return };
    let folder = tempfile::tempdir_in("/dev/shm").unwrap();
    site.run("--memory 100M", &format!("head -c 60M /dev/zero > {}/left", folder.path().display()));
    site.run("--memory 40M", &hold(30, "true"));
    site.fails(&format!("run --memory 40M -- sh -c '{}'", hold(70, "true")), "killed for memory");
}

#[test]
fn when_the_node_runs_short_a_task_that_booked_nothing_goes_first() {
    let Some(site) = site("--memory 200M") else { return };
    let unbooked = site.submit("", &hold(70, &format!("touch holding; {GATE}")));
    until(|| site.path("holding").exists());
    site.run("--memory 200M", &hold(180, "true"));
    assert!(site.ended(unbooked)["reason"].as_str().unwrap().contains("it booked none"));
}

#[test]
fn processes_are_limited_and_cpus_are_a_weight_in_cgroups_that_are_removed_afterwards() {
    let Some(mut site) = site("--max-processes 10") else { return };
    let forks =
        |count| format!("run --cpus 0.01 -- sh -c 'for n in $(seq {count}); do sleep 9 & done'");
    site.ok(&forks(10));
    site.fails(&forks(30), "fork");
    let find = "own=$(grep -E ':(cpu|cpu,cpuacct|):' /proc/self/cgroup | grep heddle | cut -d: -f3); ls -d /sys/fs/cgroup/cpu$own /sys/fs/cgroup$own 2>/dev/null";
    let weigh = format!("cd $({find}); pwd; cat cpu.shares cpu.weight 2>/dev/null; true");
    let said = site.run("--cpus 3", &weigh);
    let [folder, "3072" | "300"] = said.lines().collect::<Vec<_>>()[..] else { panic!("{said}") };
    site.kill("a");
    until(|| !Path::new(folder).parent().unwrap().exists());
}

#[test]
fn without_cgroups_tasks_run_their_use_is_measured_and_nodes_says_what_is_not_enforced() {
    let mut site = Site::host("");
    site.start_agent("a", "--no-cgroups");
    assert!(
        site.ok("nodes")
            .contains("a: does not enforce cpus, memory, processes: its agent has --no-cgroups")
    );
    let busy = "n=0; while [ $n -lt 100000 ]; do n=$((n + 1)); done";
    let attempt = site.ended(site.submit("--memory 10M", &hold(120, busy)));
    assert_eq!(attempt["state"], "succeeded");
    assert!(
        attempt["peak_memory_mib"].as_u64() >= Some(120) && attempt["cpu_ms"].as_u64() > Some(10),
        "{attempt}"
    );
}

#[test]
fn a_task_of_small_processes_or_of_files_in_memory_is_killed_for_memory_and_not_lost() {
    let Some(site) = site("") else { return };
    let folder = tempfile::tempdir_in("/dev/shm").unwrap();
    let many = format!("for n in $(seq 30); do {} & done; wait", hold(3, GATE));
    for script in [many, format!("head -c 100M /dev/zero > {}/file", folder.path().display())] {
        let attempt = site.ended(site.submit("--memory 50M", &script));
        assert!(attempt["reason"].as_str().unwrap().contains("killed for memory"), "{attempt}");
    }
}

#[test]
fn a_task_gets_none_of_its_agents_open_files_or_ignored_signals() {
    let mut site = Site::host("");
    site.write("private", "");
    let wrapper = words(r#"sh -c 'trap "" USR1; exec "$@" 7<private' sh"#);
    site.start("a", through(&wrapper, site.command("agent --name a")));
    let script = "trap 'echo caught' USR1; kill -USR1 $$; ls /proc/$$/fd";
    assert_eq!(site.run("", script), "caught\n0\n1\n2\n");
}
