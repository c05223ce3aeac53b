//! The past, as bounded totals that outlive jobs, policies and restarts.

use std::collections::{BTreeMap, VecDeque};

use crate::{
    Instant, Millis, Name, Resources,
    units::{DAY, HOUR},
};

/// What one user's ended attempts consumed in one queue during one period.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Usage {
    pub user: Name,
    pub queue: Name,
    pub since: Instant,
    pub cpu_seconds: f64,
    pub memory_mib_seconds: f64,
    pub gpu_seconds: f64,
}

impl Usage {
    pub const PERIOD: Millis = HOUR;
    pub const KEPT_FOR: Millis = 28 * DAY;

    pub fn new(since: Instant, (user, queue): &(Name, Name), totals: [f64; 3]) -> Self {
        let [cpu_seconds, memory_mib_seconds, gpu_seconds] = totals;
        let (user, queue) = (user.clone(), queue.clone());
        Self { user, queue, since, cpu_seconds, memory_mib_seconds, gpu_seconds }
    }

    /// The seconds of CPU, of a MiB of memory, and of GPU.
    pub fn seconds(each: &Resources, held: Millis) -> [f64; 3] {
        [each.cpu_millis as f64 / 1e3, each.memory_mib as f64, each.gpu_millis as f64 / 1e3]
            .map(|rate| rate * held as f64 / 1e3)
    }
}

/// How long a finished stage's tasks took, beside what they asked for.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Run {
    pub user: Name,
    /// Counts the user's runs.
    pub number: u64,
    pub tasks: u32,
    pub cpu_millis: u64,
    pub gpu_millis: u64,
    pub time_limit: Option<Millis>,
    pub took: Millis,
    pub ended: Instant,
}

impl Run {
    pub const KEPT_PER_USER: u64 = 32;
}

#[derive(Default)]
pub(crate) struct History {
    /// By the period's start first, so that old periods drop off the front.
    usage: BTreeMap<Instant, BTreeMap<(Name, Name), [f64; 3]>>,
    pub(crate) usage_count: usize,
    runs: BTreeMap<Name, VecDeque<Run>>,
}

impl History {
    /// Charges an attempt to the periods that it spanned, and reports what each gained.
    /// Those that are recent enough to be kept here come with their new total.
    pub(crate) fn charge(
        &mut self,
        account: (Name, Name),
        each: &Resources,
        (started, ended): (Instant, Instant),
        mut changed: impl FnMut(Usage, Option<Usage>),
    ) {
        let horizon = ended.saturating_sub(Usage::KEPT_FOR);
        while let Some(oldest) = self.usage.first_entry()
            && oldest.key() + Usage::PERIOD <= horizon
        {
            self.usage_count -= oldest.remove().len();
        }
        let mut from = started;
        while from < ended {
            let since = from - from % Usage::PERIOD;
            let to = ended.min(since + Usage::PERIOD);
            let added = Usage::seconds(each, to - from);
            let total = (since + Usage::PERIOD > horizon).then(|| {
                let totals = self.totals(since, account.clone());
                totals.iter_mut().zip(added).for_each(|(total, more)| *total += more);
                Usage::new(since, &account, *totals)
            });
            changed(Usage::new(since, &account, added), total);
            from = to;
        }
    }

    pub(crate) fn restore_usage(&mut self, usage: Usage) {
        let totals = [usage.cpu_seconds, usage.memory_mib_seconds, usage.gpu_seconds];
        *self.totals(usage.since, (usage.user, usage.queue)) = totals;
    }

    fn totals(&mut self, since: Instant, account: (Name, Name)) -> &mut [f64; 3] {
        self.usage.entry(since).or_default().entry(account).or_insert_with(|| {
            self.usage_count += 1;
            [0.0; 3]
        })
    }

    pub(crate) fn user_count(&self) -> usize {
        self.runs.len()
    }

    pub(crate) fn next_run_number(&self, user: &str) -> u64 {
        self.runs.get(user).and_then(VecDeque::back).map_or(0, |run| run.number + 1)
    }

    pub(crate) fn add_run(&mut self, run: Run) {
        let runs = self.runs.entry(run.user.clone()).or_default();
        if runs.len() as u64 == Run::KEPT_PER_USER {
            runs.pop_front();
        }
        runs.push_back(run);
    }

    pub(crate) fn usage(&self) -> impl Iterator<Item = Usage> {
        self.usage.iter().flat_map(|(&since, accounts)| {
            accounts.iter().map(move |(account, totals)| Usage::new(since, account, *totals))
        })
    }

    pub(crate) fn runs(&self) -> impl Iterator<Item = &Run> {
        self.runs.values().flatten()
    }
}
