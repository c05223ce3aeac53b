//! `heddle sim`.

use std::{
    fs::{self, File},
    io::BufWriter,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;
use heddle_core::{Resources, units};
use heddle_sandbox::Settings;
use heddle_sim::{Machines, Summary, TABLE_HEADER, read};

use crate::{
    connect,
    contest::{Contender, Packing, fill_all, run_all, split_policy},
    daemon, history, input, policy, queues,
    terminal::{self, plain, tell},
};

#[derive(Args)]
pub(crate) struct SimCommand {
    /// Standard Workload Format, `sacct --parsable2` output, a SWIM, Philly or Alibaba trace, or a TOML
    /// workload; may be gzipped
    #[arg(required_unless_present = "history", conflicts_with = "history")]
    trace: Option<PathBuf>,
    /// Replay this cluster's own jobs from the last stretch of time, such as 7d
    #[arg(long, value_name = "TIME", value_parser = units::parse_duration)]
    history: Option<u64>,
    /// A built-in or a .wasm file, with settings of its own as in backfill:mode=easy, and add-ons
    /// as in fair+late; repeat it to compare [default: every built-in]
    #[arg(long = "policy", value_name = "P")]
    policies: Vec<String>,
    /// A setting for each policy that has it
    #[arg(long = "set", value_name = "K=V", value_parser = input::pair)]
    settings: Vec<(String, String)>,
    /// A TOML file of nodes, Alibaba's list of them, or a number of CPUs in one pool [default: what the workload says]
    #[arg(long, value_name = "FILE|N")]
    nodes: Option<String>,
    /// One pool, sized so that this much work arrives for each unit that it can do, such as 1.2
    #[arg(long, value_name = "RATIO", value_parser = factor, conflicts_with_all = ["nodes", "history"])]
    load: Option<f64>,
    /// Give each job that has no deadline one at so many times what it takes alone, such as 1.5..4
    #[arg(long, value_name = "LOW..HIGH", value_parser = factors)]
    deadlines: Option<(f64, f64)>,
    /// Measure packing: offer jobs in random order, none of which ends, until they have asked for
    /// this many times all GPUs, such as 1.3
    #[arg(long, value_name = "RATIO", value_parser = factor)]
    #[arg(conflicts_with_all = ["load", "deadlines", "report", "attempts"])]
    fill: Option<f64>,
    /// A TOML file with a queue tree [default: what the workload says, or the cluster's own]
    #[arg(long, value_name = "FILE")]
    queues: Option<PathBuf>,
    /// The fields of sacct output that has no header line, as for `sacct --format`
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    columns: Option<Vec<String>>,
    /// For what the workload leaves to chance
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Run this many seeds, from that one on, and give the figures of all together
    #[arg(long, value_name = "N", default_value_t = 1, conflicts_with_all = ["report", "attempts"])]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=10_000))]
    seeds: u64,
    /// Write a page with plots
    #[arg(long, value_name = "FILE.html")]
    report: Option<PathBuf>,
    /// Write a row for each attempt
    #[arg(long, value_name = "FILE.csv")]
    attempts: Option<PathBuf>,
    /// The host configuration whose policy limits apply [default: as for `heddle host`]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

fn factor(text: &str) -> Result<f64> {
    let factor = text.trim().parse().ok().filter(|factor| (0.01..=1e3).contains(factor));
    factor.with_context(|| format!("{text:?} is not a number from 0.01 to 1000"))
}

fn factors(text: &str) -> Result<(f64, f64)> {
    let (low, high) = text.split_once("..").unwrap_or((text, text));
    let (low, high) = (factor(low)?, factor(high)?);
    ensure!(low <= high, "write a range from low to high, as in 1.5..4");
    Ok((low, high))
}

fn read_file<T>(path: &Path, read: impl FnOnce(&[u8]) -> Result<T, read::ReadError>) -> Result<T> {
    read(&input::read_bytes(path, read::MAX_BYTES)?)
        .map_err(|error| anyhow!("{}: {error}", path.display()))
}

fn machines(given: &str) -> Result<Machines> {
    match given.parse::<u32>() {
        Ok(0) => Err(anyhow!("--nodes needs at least one CPU")),
        Ok(cpus) => Ok(Machines::pool(Resources::cpus(cpus.into()))),
        Err(_) => read_file(Path::new(given), read::machines),
    }
}

fn print_packing(results: &[Packing]) -> Result<()> {
    let row = |result: &Packing| {
        let [mean, lowest, highest] =
            [result.gpu_allocation_percent, result.lowest_percent, result.highest_percent]
                .map(|percent| format!("{percent:.2}%"));
        let placed = format!("{} of {}", result.placed_jobs, result.jobs);
        [result.policy.clone(), mean, lowest, highest, placed]
    };
    let header = ["policy", "gpus allocated", "lowest", "highest", "jobs placed"];
    terminal::headed(header, results.iter().map(row))
}

impl SimCommand {
    pub(crate) async fn run(self, json: bool) -> Result<()> {
        self.check_outputs()?;
        let policies = self.start_policies()?;
        let machines = self.nodes.as_deref().map(machines).transpose()?;
        let queues = self.queues.as_deref().map(queues::read_tree).transpose()?;
        let (source, mut workload) = match (&self.trace, self.history.unwrap_or_default()) {
            (Some(path), _) => {
                let options =
                    read::Options { machines, load: self.load, queues, columns: self.columns };
                let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
                (name, read_file(path, |bytes| read::workload(bytes, options))?)
            }
            (None, span) => {
                let name = format!("the last {}", units::duration(span));
                (name, history::workload(&connect().await?, span, machines, queues).await?)
            }
        };
        workload.model.deadlines = self.deadlines;
        workload.describe().iter().for_each(|line| tell(plain(line)));
        ensure!(!workload.jobs.is_empty(), "there is no job to simulate in {source}");

        if let Some(ratio) = self.fill {
            let results = fill_all(&workload, policies, ratio, self.seed, self.seeds)?;
            return terminal::report(json, &results, |results| print_packing(results));
        }
        let runs = run_all(&workload, policies, self.seed, self.seeds)?;
        for (summary, _) in &runs {
            let Summary { policy, settings, illegal_actions, .. } = summary;
            if !self.settings.is_empty() {
                tell(plain(&format!("{policy} ran with {}", terminal::pairs(settings))));
            }
            if *illegal_actions > 0 {
                tell(plain(&format!("warning: {policy} tried {illegal_actions} illegal actions")));
            }
        }
        let cannot_write = |path: &Path| format!("cannot write {}", path.display());
        if let Some(path) = &self.attempts {
            let file = BufWriter::new(File::create(path).with_context(|| cannot_write(path))?);
            heddle_sim::write_attempts(file, &workload, &runs)
                .with_context(|| cannot_write(path))?;
        }
        if let Some(path) = &self.report {
            let page = heddle_sim::html_report(&source, &workload, &runs)
                .map_err(anyhow::Error::from_boxed)?;
            fs::write(path, page).with_context(|| cannot_write(path))?;
        }
        let summaries: Vec<_> = runs.iter().map(|(summary, _)| summary).collect();
        terminal::report(json, &summaries, |all| {
            terminal::headed(TABLE_HEADER, all.iter().map(|one| one.row()))
        })
    }

    /// Before the long part, and so that a slip of the hand overwrites no input.
    fn check_outputs(&self) -> Result<()> {
        let named = self
            .policies
            .iter()
            .flat_map(|policy| split_policy(policy).0)
            .chain(self.nodes.as_deref());
        let inputs = named.map(Path::new).chain(
            [&self.trace, &self.config, &self.queues].into_iter().flatten().map(|path| &**path),
        );
        let mut taken: Vec<_> = inputs.flat_map(fs::canonicalize).collect();
        for path in self.report.iter().chain(&self.attempts) {
            let folder = std::path::absolute(path)?.with_file_name("").canonicalize();
            let folder = folder.with_context(|| format!("cannot write {}", path.display()))?;
            let real =
                path.canonicalize().unwrap_or(folder.join(path.file_name().unwrap_or_default()));
            ensure!(
                !taken.contains(&real),
                "{} is an input, or is given for both outputs",
                path.display()
            );
            taken.push(real);
        }
        Ok(())
    }

    fn start_policies(&self) -> Result<Vec<Contender>> {
        let config = daemon::read_config(&heddle_client::home()?, self.config.clone())?;
        let sandbox = policy::sandbox(config.policy)?;
        let mut names = self.policies.clone();
        if names.is_empty() {
            names.extend(heddle_builtin::POLICIES.iter().map(|(name, _)| name.to_string()));
        }
        let shared: Settings = self.settings.iter().cloned().collect();
        let start = |name: String| {
            Contender::new(&sandbox, &name, &shared).with_context(|| format!("policy {name}"))
        };
        let policies = names.into_iter().map(start).collect::<Result<Vec<_>>>()?;
        let known: Vec<_> = policies.iter().flat_map(|policy| policy.settings.keys()).collect();
        let is_known = |key: &String| {
            known.iter().any(|name| *name == key || name.ends_with(&format!(".{key}")))
        };
        if let Some(unused) = shared.keys().find(|key| !is_known(key)) {
            let known = terminal::joined(known);
            anyhow::bail!("no policy here has the setting {unused:?}; the settings are: {known}");
        }
        Ok(policies)
    }
}
