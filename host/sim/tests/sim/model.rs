use heddle_sandbox::FaultKind;
use heddle_sim::{RunError, html_report, write_attempts};

use crate::rig::*;

const LAB: &str = include_str!("../../../../examples/lab.toml");

#[test]
fn the_figures_of_a_small_case_are_those_worked_out_by_hand() {
    let workload = parse(
        "[[node]]\ncpus = 2\n
         [[job]]\nuser = 'a'\ndeadline = '100s'\nstage = [{ cpus = 2, duration = '100s' }]\n
         [[job]]\nuser = 'b'\nsubmit = '20s'\ndeadline = '99s'\nstage = [{ duration = '20s' }]\n
         [[job]]\nuser = 'b'\nsubmit = '60s'\nstage = [{ duration = '9h', time-limit = '40s' }]",
    );
    let (summary, _) = run(&workload, &FIFO, "");
    // Waits are 0, 80 and 40 s. Slowdowns are 1, 5 and 2. The last job's 40 s are wasted.
    assert_eq!(
        (summary.total_wait, summary.max_wait, summary.makespan),
        (120_000, 80_000, 140_000)
    );
    assert_eq!(summary.mean_bounded_slowdown, 8.0 / 3.0);
    assert_eq!((summary.utilisation, summary.fairness), (260.0 / 280.0, 4.5 * 4.5 / (2.0 * 13.25)));
    assert_eq!(
        (summary.deadlines_met, summary.deadlines, summary.failed_jobs, summary.wasted_cpu_s),
        (1, 2, 1, 40.0)
    );
}

#[test]
fn speed_outages_restarts_and_stages_each_take_their_time() {
    let workload = parse(
        "restart-cost = '7s'\n[[node]]\nname = 'n'\ncpus = 2\nspeed = 2\n
         [[outage]]\nnode = 'n'\nat = '10s'\nlasts = '5s'\n
         [[job]]\nname = 'first'\n
         stage = [{ name = 'a', duration = ['4s', '60s'], requeue-on = ['lost'] }, { name = 'b', after = 'a', duration = '2s' }]\n
         [[job]]\nafter = 'first'\nstage = [{ duration = '2s' }]",
    );
    let (summary, outcomes) = run(&workload, &FIFO, "");
    let times: Vec<_> =
        outcomes.attempts.iter().map(|a| (a.started / 1_000, a.ended / 1_000)).collect();
    assert_eq!(times, [(0, 2), (0, 10), (15, 52), (52, 53), (53, 54)]);
    assert_eq!((summary.total_wait, summary.wasted_cpu_s), (0, 10.0));
}

#[test]
fn a_seed_fixes_the_result_and_every_policy_meets_the_same_tasks() {
    let workload = parse(LAB);
    let with = |program, seed| try_run(&workload, program, "", seed).unwrap();
    assert!(with(&BACKFILL, 1) == with(&BACKFILL, 1));
    assert!(with(&BACKFILL, 1).attempts != with(&BACKFILL, 2).attempts);

    let uniform = parse(
        "stragglers = { chance = 0.25, slowdown = 100 }\n[[node]]\ncpus = 3\n
        [[job]]\ncount = 400\nstage = [{ duration = '10s..20s' }]",
    );
    let lengths = |program| {
        let mut lengths: Vec<_> = run(&uniform, program, "")
            .1
            .attempts
            .iter()
            .map(|a| (a.ask, a.ended - a.started))
            .collect();
        lengths.sort_unstable();
        lengths
    };
    assert_eq!(lengths(&FIFO), lengths(&BACKFILL));
    assert!((70..130).contains(&lengths(&FIFO).iter().filter(|(_, time)| *time > 20_000).count()));
}

#[test]
fn a_faulty_policy_gives_no_figures() {
    let workload = parse(LAB);
    for (given, kind) in [("fault=trap", FaultKind::Trap), ("fault=idle", FaultKind::Stall)] {
        let error = try_run(&workload, &FAULTY, given, 0).unwrap_err();
        assert!(matches!(&error, RunError::Fault { fault, .. } if fault.kind == kind), "{error}");
    }
    let error = try_run(&workload, &FAULTY, "fault=hold", 0).unwrap_err().to_string();
    assert!(error.contains("549 of the jobs") && error.contains("held on purpose"), "{error}");
}

#[test]
fn names_stay_text_in_the_page_and_the_table() {
    let workload = parse(
        "[[node]]\ncpus = 1\n[[job]]\nname = '=1+1'\nuser = 'a,b'\nstage = [{ duration = '1500ms' }]",
    );
    let (mut summary, outcomes) = run(&workload, &FIFO, "");
    summary.policy = "<script>".into();
    let (runs, mut table) = ([(summary, outcomes)], Vec::new());
    let page = html_report("<script>", &workload, &runs).unwrap();
    assert!(
        !page.contains("<script") && !page.contains("NaN") && page.matches("<svg").count() == 3
    );
    write_attempts(&mut table, &workload, &runs).unwrap();
    let row = "<script>,'=1+1,\"a,b\",default,main,0,1,node1,1,0,0,0,1.5,succeeded";
    assert_eq!(String::from_utf8(table).unwrap().lines().nth(1), Some(row));
}
