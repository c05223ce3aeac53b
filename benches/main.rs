//! The benchmark suite: `cargo bench`, or `cargo bench -- NAME…` for some of it.
//!
//! If `HEDDLE_PEERS` names a program that takes `run PEER WORKLOAD` and prints a line of JSON, the
//! peers are measured in turn with Heddle. `docs/performance.md` describes the method.

mod fleet;
mod live;
mod placement;
mod scale;
mod site;

use std::process::Command;

use anyhow::Result;

use crate::placement::{FEW_QUEUES, MANY_QUEUES, ONE_QUEUE, microseconds};

const REPEATS: usize = 3;

struct Benchmark {
    name: &'static str,
    unit: &'static str,
    measure: fn() -> Result<f64>,
    /// A peer, its workload, and the field of its answer to compare with.
    peers: &'static [(&'static str, &'static str, &'static str)],
}

const ARRAY: &[(&str, &str, &str)] =
    &[("hyperqueue", "array", "tasks_per_s"), ("floor", "array", "tasks_per_s")];
const LATENCY: &[(&str, &str, &str)] =
    &[("hyperqueue", "latency", "median_ms"), ("floor", "latency", "median_ms")];

const BENCHMARKS: &[Benchmark] = &[
    Benchmark { name: "array", unit: "tasks/s", measure: || live::array("none"), peers: ARRAY },
    Benchmark { name: "kept-output", unit: "tasks/s", measure: || live::array(""), peers: &[] },
    Benchmark {
        name: "jobs",
        unit: "jobs/s",
        measure: live::jobs,
        peers: &[("hyperqueue", "jobs", "tasks_per_s")],
    },
    Benchmark { name: "latency", unit: "ms", measure: live::latency, peers: LATENCY },
    Benchmark { name: "run-command", unit: "ms", measure: live::run_command, peers: &[] },
    Benchmark {
        name: "submit",
        unit: "jobs/s",
        measure: live::submissions,
        peers: &[("hyperqueue", "submit", "submits_per_s")],
    },
    Benchmark { name: "grant", unit: "ms", measure: live::grant, peers: &[] },
    Benchmark { name: "job-memory", unit: "bytes", measure: live::bytes_per_job, peers: &[] },
    Benchmark { name: "swap-gap", unit: "ms", measure: live::swap_gap, peers: &[] },
    Benchmark { name: "fleet-backlog", unit: "jobs/s", measure: fleet::backlog, peers: &[] },
    Benchmark { name: "fleet-churn", unit: "jobs/s", measure: fleet::churn, peers: &[] },
    alone("placement-fifo", || microseconds("fifo", ONE_QUEUE)),
    alone("placement-backfill", || microseconds("backfill", ONE_QUEUE)),
    alone("placement-capacity", || microseconds("capacity", ONE_QUEUE)),
    alone("placement-fair", || microseconds("fair", ONE_QUEUE)),
    alone("capacity-10", || microseconds("capacity", FEW_QUEUES)),
    alone("capacity-1000", || microseconds("capacity", MANY_QUEUES)),
    alone("fair-10", || microseconds("fair", FEW_QUEUES)),
    alone("fair-1000", || microseconds("fair", MANY_QUEUES)),
    written_in("starter-rust", || placement::starter("rust")),
    written_in("starter-c", || placement::starter("c")),
    written_in("starter-python", || placement::starter("python")),
    written_in("starter-javascript", || placement::starter("javascript")),
];

const fn written_in(name: &'static str, measure: fn() -> Result<f64>) -> Benchmark {
    Benchmark { name, unit: "tasks/s", measure, peers: &[] }
}

const fn alone(name: &'static str, measure: fn() -> Result<f64>) -> Benchmark {
    Benchmark { name, unit: "µs", measure, peers: &[] }
}

fn peer(program: &str, (name, workload, field): (&str, &str, &str)) -> Option<f64> {
    let output = Command::new(program).args(["run", name, workload]).output().ok()?;
    serde_json::from_slice::<serde_json::Value>(&output.stdout).ok()?[field].as_f64()
}

fn median(mut samples: Vec<f64>) -> Option<f64> {
    samples.sort_by(f64::total_cmp);
    samples.get(samples.len() / 2).copied()
}

fn main() -> Result<()> {
    let wanted: Vec<_> = std::env::args().skip(1).filter(|arg| !arg.starts_with('-')).collect();
    let program = std::env::var("HEDDLE_PEERS").ok();
    for benchmark in
        BENCHMARKS.iter().filter(|b| wanted.is_empty() || wanted.iter().any(|w| w == b.name))
    {
        let (mut own, mut others) = (Vec::new(), vec![Vec::new(); benchmark.peers.len()]);
        for _ in 0..REPEATS {
            own.push((benchmark.measure)()?);
            for (samples, &spec) in others.iter_mut().zip(benchmark.peers) {
                samples.extend(program.as_ref().and_then(|program| peer(program, spec)));
            }
        }
        let own = median(own).unwrap_or(f64::NAN);
        print!("{:<20}{own:>10.2} {:<8}", benchmark.name, benchmark.unit);
        for (samples, (name, ..)) in others.into_iter().zip(benchmark.peers) {
            match median(samples) {
                Some(theirs) => print!("  {name} {theirs:.2} (Heddle is {:.2}×)", own / theirs),
                None => print!("  {name} not measured"),
            }
        }
        println!();
    }
    if wanted.iter().any(|name| name == "scale") {
        scale::run()?;
    }
    Ok(())
}
