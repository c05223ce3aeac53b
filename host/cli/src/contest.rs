//! Runs policies side by side in the simulator.

use std::{
    path::Path,
    sync::atomic::{AtomicBool, Ordering},
};

use anyhow::{Result, anyhow};
use heddle_proto::policy_source::Policy;
use heddle_sandbox::{Chain, LoadError, Program, Sandbox, Setting, Settings, Source};
use heddle_sim::{Filled, Outcomes, RunError, Summary, Totals, Workload};

use crate::{
    follow, input, policy,
    terminal::{plain, tell},
};

/// The names or files of a policy and its add-ons, and their own settings.
pub(crate) fn split_policy(text: &str) -> (Vec<&str>, &str) {
    let (names, own) =
        text.split_once(':').filter(|(_, own)| own.contains('=')).unwrap_or((text, ""));
    (if Path::new(names).is_file() { vec![names] } else { names.split('+').collect() }, own)
}

/// A policy to compare, as it was named.
pub(crate) struct Contender {
    name: String,
    /// The main one first.
    programs: Vec<Program>,
    /// Every one, defaults included.
    pub(crate) settings: Settings,
}

impl Contender {
    /// `shared` settings go to the policy if it has them.
    pub(crate) fn new(sandbox: &Sandbox, name: &str, shared: &Settings) -> Result<Self> {
        let (parts, own) = split_policy(name);
        let own = own.split_terminator(',').map(input::pair).collect::<Result<_>>()?;
        Self::from_parts(sandbox, name, parts, shared, own)
    }

    pub(crate) fn from_parts<'a>(
        sandbox: &Sandbox,
        name: &str,
        parts: impl IntoIterator<Item = &'a str>,
        shared: &Settings,
        own: Settings,
    ) -> Result<Self> {
        let compile = |part| match policy::named(part)? {
            Policy::BuiltIn(name) => Ok(sandbox.compile(Source::BuiltIn(&name))?),
            Policy::Component(bytes) => Ok(sandbox.compile(Source::Component(&bytes))?),
        };
        let programs = parts.into_iter().map(compile).collect::<Result<Vec<_>>>()?;
        let mut settings = Settings::new();
        for (position, program) in programs.iter().enumerate() {
            let manifest = program.manifest()?;
            let prefix = if position == 0 { String::new() } else { manifest.name + "." };
            for Setting { name, .. } in &manifest.settings {
                let full = prefix.clone() + name;
                let given = shared.get(&full).or(shared.get(name));
                settings.extend(given.map(|value| (full, value.clone())));
            }
        }
        settings.extend(own);
        let contender = Self { name: name.into(), programs, settings };
        Ok(Self { settings: contender.start()?.settings(), ..contender })
    }

    pub(crate) fn start(&self) -> Result<Chain, LoadError> {
        Chain::start(&self.programs[0], &self.programs[1..], &self.settings)
    }

    fn failure(&self, error: RunError) -> anyhow::Error {
        if let RunError::Invalid(..) | RunError::NoGpus = error {
            return error.into();
        }
        let mut lines = vec![plain(&format!("policy {} has no result: {error}", self.name))];
        if let RunError::Fault { fault, .. } = &error {
            lines.extend(policy::fault_details(&fault.output, &fault.backtrace));
        }
        anyhow!(lines.join("\n"))
    }
}

/// Each policy gets a thread. If one fails, no figures are given for any.
fn side_by_side<T: Send>(
    policies: Vec<Contender>,
    run: impl Fn(Contender) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    std::thread::scope(|scope| {
        let threads: Vec<_> =
            policies.into_iter().map(|policy| scope.spawn(|| run(policy))).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().map_err(|_| anyhow!("the simulation crashed"))?)
            .collect()
    })
}

/// The outcomes are those of the first seed.
pub(crate) fn run_all(
    workload: &Workload,
    policies: Vec<Contender>,
    first_seed: u64,
    seeds: u64,
) -> Result<Vec<(Summary, Outcomes)>> {
    let bar = follow::progress_bar("jobs");
    bar.set_length((workload.jobs.len() * policies.len()) as u64 * seeds);
    let (began, has_spoken) = (std::time::Instant::now(), AtomicBool::new(false));
    let run_once = |policy: &Contender, seed: u64| {
        let mut done = 0;
        let progress = |ended: usize| {
            bar.inc((ended - std::mem::replace(&mut done, ended)) as u64);
            // With no terminal to draw on, one line says that a long run is alive.
            if bar.is_hidden()
                && began.elapsed().as_secs() >= 10
                && !has_spoken.swap(true, Ordering::Relaxed)
            {
                tell(format_args!(
                    "{} done; about {} to go",
                    bar.position(),
                    indicatif::HumanDuration(bar.eta())
                ));
            }
        };
        heddle_sim::simulate(workload, policy.start()?, seed, progress)
            .map_err(|e| policy.failure(e))
    };
    let run = |policy: Contender| {
        let (mut totals, first) = (Totals::default(), run_once(&policy, first_seed)?);
        totals.add(workload, &first);
        for later in 1..seeds {
            totals.add(workload, &run_once(&policy, first_seed.wrapping_add(later))?);
        }
        Ok((totals.summary(policy.name, policy.settings, workload), first))
    };
    side_by_side(policies, run)
}

/// Counts are totals over the seeds.
#[derive(serde::Serialize)]
pub(crate) struct Packing {
    pub(crate) policy: String,
    seeds: u64,
    pub(crate) jobs: usize,
    pub(crate) placed_jobs: usize,
    pub(crate) gpu_allocation_percent: f64,
    pub(crate) lowest_percent: f64,
    pub(crate) highest_percent: f64,
}

pub(crate) fn fill_all(
    workload: &Workload,
    policies: Vec<Contender>,
    ratio: f64,
    first_seed: u64,
    seeds: u64,
) -> Result<Vec<Packing>> {
    side_by_side(policies, |policy| {
        let fill = |n| {
            heddle_sim::fill(workload, policy.start()?, ratio, first_seed.wrapping_add(n))
                .map_err(|e| policy.failure(e))
        };
        let runs: Vec<Filled> = (0..seeds).map(fill).collect::<Result<_>>()?;
        let percents = || runs.iter().map(|run| run.gpu_allocation_percent);
        Ok(Packing {
            policy: policy.name,
            seeds,
            jobs: runs.iter().map(|run| run.offered).sum(),
            placed_jobs: runs.iter().map(|run| run.placed).sum(),
            gpu_allocation_percent: percents().sum::<f64>() / seeds as f64,
            lowest_percent: percents().fold(100.0, f64::min),
            highest_percent: percents().fold(0.0, f64::max),
        })
    })
}
