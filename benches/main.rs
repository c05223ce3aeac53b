//! The benchmark suite. `cargo bench` measures the targets, and `cargo bench -- NAME…` the benchmarks
//! or groups that it names. `docs/performance.md` describes the method.

mod defaults;
mod fleet;
mod live;
mod peers;
mod placement;
mod scale;
mod site;
mod wide;

use anyhow::{Result, ensure};

use self::Goal::{AtLeast, AtMost, Below, Faster};
use crate::{
    peers::{Harness, Peer},
    placement::{FEW_QUEUES, MANY_QUEUES, MANY_SHAPES, ONE_QUEUE, microseconds},
};

const REPEATS: usize = 3;

/// All but the last are against the first of its peers.
#[derive(Clone, Copy)]
enum Goal {
    AtLeast(f64),
    AtMost(f64),
    /// For a time: the peer's is so many times as long.
    Faster(f64),
    Below(f64),
}

struct Benchmark {
    name: &'static str,
    unit: &'static str,
    measure: fn() -> Result<f64>,
    peers: &'static [Peer],
    goal: Option<Goal>,
}

const fn bench(name: &'static str, unit: &'static str, measure: fn() -> Result<f64>) -> Benchmark {
    Benchmark { name, unit, measure, peers: &[], goal: None }
}

const fn placing(name: &'static str, times: f64, measure: fn() -> Result<f64>) -> Benchmark {
    bench(name, "µs", measure).aiming(Faster(times), &[Peer::DECISION_MICROS])
}

#[rustfmt::skip]
const TARGETS: &[Benchmark] = &[
    bench("array", "tasks/s", || live::array("none")).aiming(AtLeast(2.0), &[Peer::ARRAY, Peer::FLOOR_ARRAY]),
    bench("kept-output", "tasks/s", || live::array("")).aiming(AtLeast(1.8), &[Peer::ARRAY]),
    bench("jobs", "jobs/s", live::jobs).aiming(AtLeast(1.8), &[Peer::JOBS]),
    bench("latency", "ms", live::latency).aiming(AtMost(0.5), &[Peer::LATENCY, Peer::FLOOR_LATENCY]),
    bench("run-command", "ms", live::run_command).aiming(AtMost(1.0), &[Peer::LATENCY]),
    bench("submit", "jobs/s", || live::submissions(site::JOBS_IN_CALL)).aiming(AtLeast(2.0), &[Peer::SUBMIT]),
    bench("submit-singly", "jobs/s", || live::submissions(1)).aiming(AtLeast(2.0), &[Peer::SUBMIT]),
    placing("placement-fifo", 200.0, || microseconds("fifo", ONE_QUEUE)),
    placing("placement-backfill", 100.0, || microseconds("backfill", ONE_QUEUE)),
    placing("placement-capacity", 100.0, || microseconds("capacity", ONE_QUEUE)),
    placing("placement-fair", 100.0, || microseconds("fair", ONE_QUEUE)),
    placing("placement-late", 100.0, || microseconds("late", ONE_QUEUE)),
    placing("placement-deadline", 100.0, || microseconds("deadline", ONE_QUEUE)),
    bench("fleet-backlog", "jobs/s", fleet::backlog).aiming(AtLeast(40.0), &[Peer::BINDING]),
    bench("fleet-churn", "jobs/s", fleet::churn).aiming(AtLeast(40.0), &[Peer::BINDING]),
    bench("array-memory", "MiB", live::array_memory).aiming(AtMost(0.2), &[Peer::SERVER_MIB]),
    bench("job-memory", "bytes", live::bytes_per_job).aiming(Below(1_000.0), &[]),
    bench("agent-memory", "MiB", live::agent_memory).aiming(AtMost(1.0), &[Peer::WORKER_MIB]),
    bench("swap-gap", "ms", live::swap_gap).aiming(AtMost(5.0), &[Peer::DECISION_MILLIS]),
];

const OTHERS: &[Benchmark] = &[
    bench("grant", "ms", live::grant),
    bench("many-shapes", "µs", || microseconds("fifo", MANY_SHAPES)),
    bench("capacity-10", "µs", || microseconds("capacity", FEW_QUEUES)),
    bench("capacity-1000", "µs", || microseconds("capacity", MANY_QUEUES)),
    bench("fair-10", "µs", || microseconds("fair", FEW_QUEUES)),
    bench("fair-1000", "µs", || microseconds("fair", MANY_QUEUES)),
    bench("starter-rust", "tasks/s", || placement::starter("rust")),
    bench("starter-c", "tasks/s", || placement::starter("c")),
    bench("starter-python", "tasks/s", || placement::starter("python")),
    bench("starter-javascript", "tasks/s", || placement::starter("javascript")),
    bench("slow-disk", "syncs", wide::syncs_for_refill),
    bench("idle-cpu", "% CPU", wide::idle_cpu),
];

fn median(mut samples: Vec<f64>) -> Option<f64> {
    samples.sort_by(f64::total_cmp);
    samples.get(samples.len() / 2).copied()
}

impl Goal {
    fn verdict(self, own: f64, peer: Option<f64>) -> Option<String> {
        let (is_met, goal) = match self {
            AtLeast(times) => (own >= times * peer?, format!("at least {times}×")),
            AtMost(times) => (own <= times * peer?, format!("at most {times}×")),
            Faster(times) => {
                (own * times <= peer?, format!("{times} times as fast, and is {:.0}", peer? / own))
            }
            Below(most) => (own <= most, format!("at most {most}")),
        };
        Some(format!("  {}: {goal}", if is_met { "met" } else { "MISSED" }))
    }
}

impl Benchmark {
    const fn aiming(self, goal: Goal, peers: &'static [Peer]) -> Self {
        Self { peers, goal: Some(goal), ..self }
    }

    fn run(&self, harness: &mut Harness) -> Result<()> {
        let (mut own, mut others) = (Vec::new(), vec![Vec::new(); self.peers.len()]);
        for _ in 0..REPEATS {
            own.push((self.measure)()?);
            for (samples, &peer) in others.iter_mut().zip(self.peers) {
                samples.extend(harness.measure(peer));
            }
        }
        let (own, others) =
            (median(own).unwrap_or(f64::NAN), Vec::from_iter(others.into_iter().map(median)));
        print!("{:<20}{own:>10.2} {:<8}", self.name, self.unit);
        for (theirs, Peer { label, .. }) in others.iter().zip(self.peers) {
            match theirs {
                Some(theirs) => print!("  {label} {theirs:.2} ({:.3}×)", own / theirs),
                None => print!("  {label} not measured"),
            }
        }
        let verdict = self.goal.map(|goal| {
            goal.verdict(own, others.first().copied().flatten()).unwrap_or("  not judged".into())
        });
        println!("{}", verdict.unwrap_or_default());
        Ok(())
    }
}

fn main() -> Result<()> {
    let wanted = Vec::from_iter(std::env::args().skip(1).filter(|arg| !arg.starts_with('-')));
    let mut harness = Harness::default();
    defaults::check()?;
    if wanted.is_empty() {
        TARGETS.iter().try_for_each(|benchmark| benchmark.run(&mut harness))?;
    }
    for name in &wanted {
        match TARGETS.iter().chain(OTHERS).find(|benchmark| benchmark.name == name) {
            Some(benchmark) => benchmark.run(&mut harness)?,
            None if name == "scale" => scale::run()?,
            None => ensure!(wide::run(name)?, "there is no benchmark called {name}"),
        }
    }
    Ok(())
}
