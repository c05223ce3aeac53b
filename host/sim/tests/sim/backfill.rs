use crate::rig::*;

const HOUR: u64 = 3_600;

fn row(submit: u64, run: u64, size: u64, limit: u64, user: u64) -> Row {
    Row { submit, run, size, limit, user }
}

#[test]
fn a_users_past_runs_decide_the_order_and_true_run_times_do_not() {
    // Users 1 and 2 have each run a slow or a quick job, and now do the opposite.
    let past =
        [row(0, HOUR, 2, 2 * HOUR, 1), row(0, 20, 2, 2 * HOUR, 2), row(HOUR, 100, 2, 100, 3)];
    let waiting = [row(HOUR + 50, 20, 2, 2 * HOUR, 1), row(HOUR + 60, HOUR, 2, 2 * HOUR, 2)];
    let starts = starts(&swf(2, &[&past[..], &waiting].concat()), &BACKFILL, "");
    assert!(starts[4] < starts[3], "{starts:?}");
}

#[test]
fn a_job_fills_a_gap_on_its_prediction_where_easy_would_hold_it() {
    let rows = [
        row(0, 20, 1, 10 * HOUR, 1),
        row(30, HOUR, 3, HOUR, 2),
        row(40, 100, 4, 100, 3),
        row(50, 20, 1, 10 * HOUR, 1),
    ];
    assert_eq!(starts(&swf(4, &rows), &BACKFILL, "")[3], 50);
    assert!(starts(&swf(4, &rows), &BACKFILL, "mode=easy")[3] > HOUR);
}

#[test]
fn an_endless_stream_of_cheap_jobs_starves_no_large_one() {
    // Whether jobs take a minute or hours, the wait stays in proportion.
    for (run, longest_wait) in [(60, HOUR), (4 * HOUR, 72 * HOUR)] {
        let mut rows: Vec<_> = (0..2_000).map(|n| row(n * run / 5, run, 1, 2 * run, 1)).collect();
        rows.insert(1, row(1, run, 4, 2 * run, 2));
        let start = starts(&swf(4, &rows), &BACKFILL, "")[1];
        assert!((3 * run..longest_wait).contains(&start), "{start}");
    }
}

#[test]
fn with_little_waiting_a_large_job_soon_goes_first_even_behind_one_that_waits_for_a_gpu() {
    let job = |more: &str, stage: &str| format!("[[job]]\n{more}\nstage = [{{ {stage} }}]\n");
    let workload = [
        "[[node]]\ncpus = 8\n[[node]]\ncpus = 1\ngpus = 1\n".into(),
        job("", "gpus = 1, duration = '15d', time-limit = '15d'"),
        job("submit = '1s'", "gpus = 1, duration = '10m', time-limit = '30m'"),
        job("submit = '61m'", "cpus = 8, duration = '10m', time-limit = '30m'"),
        job("count = 500\nevery = '4m'", "duration = '15m..25m', time-limit = '30m'"),
    ];
    let workload = parse(workload.concat());
    let large = workload.jobs.iter().position(|job| job.submit == 61 * 60_000).unwrap();
    assert!(starts(&workload, &BACKFILL, "")[large] < 3 * HOUR);
}

#[test]
fn priority_comes_before_cost_and_age() {
    let job = |priority, submit, time| {
        format!(
            "[[job]]\npriority = {priority}\nsubmit = '{submit}'\nstage = [{{ duration = '{time}', time-limit = '{time}' }}]\n"
        )
    };
    let jobs = [job(0, "0s", "9d"), job(0, "1s", "1m"), job(1, "8d", "1d")].concat();
    let starts = starts(&parse(format!("[[node]]\ncpus = 1\n{jobs}")), &BACKFILL, "");
    assert!(starts[2] < starts[1]);
}
