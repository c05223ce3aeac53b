//! The options of `sbatch` that are supported, and what each becomes. The parser refuses any other by name.

use clap::Parser;

use crate::{
    Layout,
    values::{self, Gpus, Parsed},
};

#[derive(Parser)]
#[command(
    no_binary_name = true,
    args_override_self = true,
    disable_help_flag = true,
    rename_all = "kebab-case"
)]
pub(crate) struct Sbatch {
    #[arg(long, short = 'J', alias = "job")]
    job_name: Option<String>,
    #[arg(long, short = 'p')]
    partition: Option<String>,
    #[arg(long, short = 't', value_parser = values::time, allow_negative_numbers = true)]
    time: Option<u64>,
    #[arg(long, short = 'N', value_parser = values::nodes)]
    nodes: Option<u32>,
    #[arg(long, short = 'n', alias = "tasks", value_parser = values::count)]
    ntasks: Option<u32>,
    #[arg(long, alias = "tasks-per-node", value_parser = values::count)]
    ntasks_per_node: Option<u32>,
    #[arg(long, short = 'c', value_parser = values::count)]
    cpus_per_task: Option<u32>,
    #[arg(long, value_parser = values::count)]
    cpus_per_gpu: Option<u32>,
    #[arg(long, value_parser = values::memory, group = "memory")]
    mem: Option<u64>,
    #[arg(long, value_parser = values::memory, group = "memory")]
    mem_per_cpu: Option<u64>,
    #[arg(long, value_parser = values::memory, group = "memory")]
    mem_per_gpu: Option<u64>,
    #[arg(long, value_parser = values::resource, value_delimiter = ',', action = clap::ArgAction::Set)]
    gres: Vec<(String, Gpus)>,
    #[arg(long, short = 'G', value_parser = values::gpus)]
    gpus: Option<Gpus>,
    #[arg(long, value_parser = values::gpus)]
    gpus_per_node: Option<Gpus>,
    #[arg(long, value_parser = values::gpus)]
    gpus_per_task: Option<Gpus>,
    #[arg(long, short = 'w')]
    nodelist: Option<String>,
    #[arg(long, short = 'a')]
    array: Option<String>,
    #[arg(long, short = 'd', value_parser = values::dependency, value_delimiter = ',', action = clap::ArgAction::Set)]
    dependency: Vec<String>,
    #[arg(long, short = 'b', value_parser = values::begin)]
    begin: Option<String>,
    #[arg(long, short = 'H')]
    hold: bool,
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "100")]
    nice: Option<i32>,
    #[arg(long, short = 'o', alias = "out")]
    output: Option<String>,
    #[arg(long, short = 'e', alias = "err")]
    error: Option<String>,
    #[arg(long, value_parser = ["append", "truncate"])]
    open_mode: Option<String>,
    #[arg(long, short = 'D', alias = "workdir")]
    chdir: Option<String>,
    #[arg(long)]
    export: Option<String>,
    #[arg(long, value_parser = values::signal)]
    signal: Option<(String, bool)>,
    #[arg(long, overrides_with = "no_requeue")]
    requeue: bool,
    #[arg(long)]
    no_requeue: bool,
    #[arg(long, short = 'A')]
    account: Option<String>,
    #[arg(long, short = 'q')]
    qos: Option<String>,
    #[arg(long)]
    comment: Option<String>,
    #[arg(long, aliases = ["mail-user"])]
    mail_type: Option<String>,
    #[arg(long, aliases = ["threads-per-core", "ntasks-per-core"])]
    hint: Option<String>,
    #[arg(long)]
    time_min: Option<String>,
    /// These say what Heddle does anyway.
    #[arg(long, aliases = ["wait-all-nodes"], value_parser = ["yes", "1"])]
    kill_on_invalid_dep: Option<String>,
    #[arg(long, short = 'Q', alias = "parsable")]
    quiet: bool,
}

/// What each node is to have.
struct Share {
    nodes: u32,
    tasks: u32,
    gpus: Option<Gpus>,
}

impl Sbatch {
    fn share(&self) -> Parsed<Share> {
        let needed =
            self.ntasks.zip(self.ntasks_per_node).map(|(tasks, each)| tasks.div_ceil(each));
        let named = self.nodelist.as_ref().map(|list| list.split(',').count() as u32);
        let nodes =
            self.nodes.or(needed).or(named).unwrap_or(1).min(self.ntasks.unwrap_or(u32::MAX));
        let tasks =
            self.ntasks.map_or(self.ntasks_per_node.unwrap_or(1), |tasks| tasks.div_ceil(nodes));
        if self.ntasks_per_node.is_some_and(|most| tasks > most) {
            return Err("--ntasks is more than --nodes times --ntasks-per-node".into());
        }
        if self.gpus.as_ref().is_some_and(|all| all.count % nodes != 0) {
            return Err(
                "--gpus must be the same for each of the nodes; give --gpus-per-node".into()
            );
        }
        let scaled = |gpus: &Gpus, count| Gpus { count, ..gpus.clone() };
        let ways = self.gres.iter().filter(|(name, _)| name == "gpu").map(|(_, gpus)| gpus.clone());
        let ways = ways
            .chain(self.gpus_per_node.clone())
            .chain(self.gpus.iter().map(|all| scaled(all, all.count / nodes)))
            .chain(
                self.gpus_per_task
                    .iter()
                    .map(|each| scaled(each, each.count.saturating_mul(tasks))),
            );
        let mut gpus: Option<Gpus> = None;
        for way in ways {
            let agreed = gpus.get_or_insert(way.clone());
            if agreed.count != way.count
                || way
                    .model
                    .as_ref()
                    .is_some_and(|model| model != agreed.model.get_or_insert(model.clone()))
            {
                return Err(
                    "--gres and the --gpus options ask for different GPUs on each node".into()
                );
            }
        }
        Ok(Share { nodes, tasks, gpus })
    }

    fn resources(
        &self,
        Share { nodes, tasks, gpus }: &Share,
        flags: &mut Vec<String>,
    ) -> Parsed<()> {
        let gpu_count = u64::from(gpus.as_ref().map_or(0, |gpus| gpus.count));
        if gpu_count == 0 && (self.cpus_per_gpu.is_some() || self.mem_per_gpu.is_some()) {
            return Err("--cpus-per-gpu and --mem-per-gpu need GPUs".into());
        }
        let by_task = u64::from(*tasks) * u64::from(self.cpus_per_task.unwrap_or(1));
        let cpus = by_task.max(gpu_count * u64::from(self.cpus_per_gpu.unwrap_or(0)));
        // Otherwise the queue's default applies.
        if cpus > 1 || self.cpus_per_task.is_some() || self.mem_per_cpu.is_some() {
            flags.push(format!("--cpus={cpus}"));
        }
        let times = |each: Option<u64>, count| each.map(|mib| mib.saturating_mul(count));
        let memory =
            self.mem.or(times(self.mem_per_cpu, cpus)).or(times(self.mem_per_gpu, gpu_count));
        flags.extend(memory.map(|mib| format!("--memory={mib}M")));
        flags.extend(gpus.iter().map(|gpus| format!("--gpus={}", gpus.count)));
        flags.extend(
            gpus.iter().flat_map(|gpus| &gpus.model).map(|model| format!("--gpu-model={model}")),
        );
        for (name, amount) in self.gres.iter().filter(|(name, _)| name != "gpu") {
            if amount.model.is_some() {
                return Err(format!("--gres: only GPUs can have a type, and {name} has one"));
            }
            flags.push(format!("--resource={name}={}", amount.count));
        }
        if *nodes > 1 {
            flags.extend([
                format!("--tasks={nodes}"),
                "--gang".into(),
                "--tasks-per-node=1".into(),
            ]);
        }
        let Some(list) = &self.nodelist else { return Ok(()) };
        if list.contains(['[', '/']) {
            return Err("--nodelist takes only names, with commas between".into());
        }
        flags.push(format!("--constraint=node={}", list.replace(',', "|")));
        Ok(())
    }

    fn surroundings(&self, is_array: bool, flags: &mut Vec<String>) -> Parsed<()> {
        let usual = if is_array { "slurm-%A_%a.out" } else { "slurm-%j.out" };
        flags.push(format!(
            "--output={}",
            values::pattern(self.output.as_deref().unwrap_or(usual), is_array)?
        ));
        if let Some(error) = self.error.as_ref().filter(|_| self.error != self.output) {
            flags.push(format!("--error={}", values::pattern(error, is_array)?));
        }
        flags.extend((self.open_mode.as_deref() == Some("append")).then(|| "--append".into()));
        let Some(list) = &self.export else { return Ok(()) };
        let is = |entry: &str, word| entry.eq_ignore_ascii_case(word);
        let mut entries = Vec::from_iter(
            list.split(',')
                .filter(|entry| !["ALL", "NONE", "NIL"].iter().any(|word| is(entry, word))),
        );
        if !list.split(',').any(|entry| is(entry, "ALL")) {
            flags.push("--clean-env".into());
            // Slurm would get these from a login.
            entries.splice(
                ..0,
                ["HOME", "USER", "LOGNAME", "SHELL", "PATH=/usr/local/bin:/usr/bin:/bin"],
            );
        }
        let given = |entry: &str| {
            if entry.contains('=') {
                Some(entry.into())
            } else {
                std::env::var(entry).ok().map(|value| format!("{entry}={value}"))
            }
        };
        flags.extend(
            entries.into_iter().filter_map(given).map(|pair: String| format!("--env={pair}")),
        );
        Ok(())
    }

    pub(crate) fn translate(
        self,
        is_array: bool,
        notes: &mut Vec<String>,
    ) -> Parsed<(Vec<String>, Layout)> {
        if self.partition.as_ref().is_some_and(|name| name.contains(',')) {
            return Err("--partition: a choice of several is not supported; name one queue".into());
        }
        let (share, mut flags) = (self.share()?, self.dependency.clone());
        if share.nodes > 1 && (is_array || self.array.is_some()) {
            return Err("an array's tasks can have only one node each".into());
        }
        self.resources(&share, &mut flags)?;
        self.surroundings(is_array || self.array.is_some(), &mut flags)?;
        let (signal, is_for_script) = self.signal.unzip();
        let plain = [
            ("name=", self.job_name),
            ("queue=", self.partition),
            (
                "time-limit=",
                self.time.filter(|&millis| millis > 0).map(|millis| format!("{}s", millis / 1_000)),
            ),
            ("array=", self.array),
            ("not-before=", self.begin),
            ("priority=", self.nice.map(|nice| nice.saturating_neg().to_string())),
            ("cwd=", self.chdir),
            ("signal=", signal),
            ("requeue-on=", self.requeue.then(|| "preempt,lost".into())),
            ("hold", self.hold.then(String::new)),
            ("label=account=", self.account.clone()),
            ("label=qos=", self.qos.clone()),
            ("label=comment=", self.comment),
        ];
        flags.extend(
            plain.into_iter().filter_map(|(flag, value)| Some(format!("--{flag}{}", value?))),
        );
        let ignored = [
            (
                &self.mail_type,
                "no mail is sent; `heddle wait` and `heddle events` tell of a job's end",
            ),
            (&self.qos, "--qos only labels the job; its queue sets its limits"),
            (
                &self.hint,
                "--hint and the options for cores count for nothing, as no task is bound to any",
            ),
            (&self.time_min, "--time-min counts for nothing; the job gets all of its --time"),
        ];
        notes.extend(
            ignored.into_iter().filter(|(given, _)| given.is_some()).map(|(_, note)| note.into()),
        );
        let given = [
            (
                "SLURM_SUBMIT_DIR",
                std::env::current_dir().ok().map(|here| here.display().to_string()),
            ),
            ("SLURM_SUBMIT_HOST", Some(heddle_proto::host_name())),
            ("SLURM_JOB_ACCOUNT", self.account),
            ("SLURM_JOB_QOS", self.qos),
            ("SLURM_MEM_PER_CPU", self.mem_per_cpu.map(|mib| mib.to_string())),
            ("SLURM_MEM_PER_GPU", self.mem_per_gpu.map(|mib| mib.to_string())),
            ("SLURM_CPUS_PER_GPU", self.cpus_per_gpu.map(|count| count.to_string())),
            ("SLURM_GPUS", self.gpus.map(|gpus| gpus.count.to_string())),
            ("SLURM_GPUS_PER_NODE", self.gpus_per_node.map(|gpus| gpus.count.to_string())),
        ];
        let layout = Layout {
            tasks: self.ntasks,
            tasks_per_node: self.ntasks_per_node,
            gpus_per_task: self.gpus_per_task.map(|gpus| gpus.count),
            has_cpus_per_task: self.cpus_per_task.is_some(),
            warns_steps: is_for_script == Some(false),
            given: given
                .into_iter()
                .filter_map(|(key, value)| Some((key.into(), value?)))
                .collect(),
            ..Layout::default()
        };
        Ok((flags, layout))
    }
}
