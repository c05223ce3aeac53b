//! The workloads that a policy is checked on. They are TOML, so that a failing one can be handed over.

use rand::{RngExt, SeedableRng, seq::IndexedRandom};
use rand_chacha::ChaCha8Rng;

use super::Rule;

/// The job that must get its turn, in the scenarios about starvation.
pub(super) const VICTIM: &str = "victim";

const RANDOM_SCENARIOS: u64 = 8;
const JOBS: u32 = 30;

#[derive(Clone)]
pub(super) struct Scenario {
    /// What cannot be left out.
    pub(super) frame: String,
    /// Tables, any of which can.
    pub(super) parts: Vec<String>,
}

impl Scenario {
    pub(super) fn fixed(frame: String) -> Self {
        Self { frame, parts: Vec::new() }
    }

    pub(super) fn text(&self) -> String {
        [std::slice::from_ref(&self.frame), &self.parts].concat().join("\n\n") + "\n"
    }
}

const SMALL_CLUSTER: &str = r#"[[node]]
name = "cpu"
count = 2
cpus = 4
memory = "8G"

[[node]]
name = "gpu"
cpus = 8
memory = "32G"
gpus = 2

[[queue]]
name = "default"

[[queue]]
name = "limited"
user-maximum = { cpus = 4 }
max-running-jobs = 2"#;

fn one_of<'a>(random: &mut ChaCha8Rng, choices: &[&'a str]) -> &'a str {
    choices.choose(random).copied().unwrap_or_default()
}

fn job(rule: Rule, number: u32, random: &mut ChaCha8Rng) -> String {
    let needs = [
        "cpus = 1",
        "cpus = 1, tasks = 12",
        "cpus = 2, tasks = 3, memory = \"3G\"",
        "cpus = 4",
        "cpus = 1, gpus = 1",
        "cpus = 1, gpus = 0.5, tasks = 3",
        "cpus = 2, tasks = 2, gang = true",
        "cpus = 1, tasks = 4, speculative = true",
        "cpus = 1, tasks = 2, constraints = { node = \"cpu-1\" }",
    ];
    let stage = |name: &str, random: &mut ChaCha8Rng| {
        let (needs, limit) = (
            one_of(random, &needs),
            one_of(random, &["", ", time-limit = \"30m\"", ", time-limit = \"2h\""]),
        );
        let rerun = if rule == Rule::LostNodes {
            one_of(random, &["", ", requeue-on = [\"lost\"]", ", retries = 1"])
        } else {
            ""
        };
        format!(
            "{{ {name}duration = \"2m..{}m\", {needs}{limit}{rerun} }}",
            random.random_range(2..25)
        )
    };
    let stages = match random.random_ratio(1, 5) {
        true => [stage("name = \"a\", ", random), stage("name = \"b\", after = \"a\", ", random)]
            .join(", "),
        false => stage("", random),
    };
    let extras = [
        "",
        "",
        "",
        "priority = 1\n",
        "priority = -1\n",
        "queue = \"limited\"\n",
        "queue = \"limited\"\n",
        "deadline = \"1h\"\n",
    ];
    let (user, extra) = (one_of(random, &["ada", "bob", "cyd"]), one_of(random, &extras));
    let cancel = match rule == Rule::Cancellations && random.random_bool(0.5) {
        true => format!("cancel-after = \"{}m\"\n", random.random_range(0..30)),
        false => String::new(),
    };
    let submit = random.random_range(0..60);
    format!(
        "[[job]]\nname = \"j{number}\"\nsubmit = \"{submit}m\"\nuser = \"{user}\"\n{extra}{cancel}stage = [{stages}]"
    )
}

fn mixed(rule: Rule, random: &mut ChaCha8Rng) -> Scenario {
    let mut parts = Vec::from_iter((1..=JOBS).map(|number| job(rule, number, random)));
    let mut frame = SMALL_CLUSTER.to_owned();
    if rule == Rule::LostNodes {
        parts.extend((0..4).map(|_| {
            let (node, at) =
                (one_of(random, &["cpu-1", "cpu-2", "gpu"]), random.random_range(1..120));
            format!(
                "[[outage]]\nnode = \"{node}\"\nat = \"{at}m\"\nlasts = \"{}m\"",
                random.random_range(1..40)
            )
        }));
    }
    if rule == Rule::TakeOver {
        let [first, second] = [5..45, 45..120].map(|minutes| random.random_range(minutes));
        frame = format!("restart-policy = [\"{first}m\", \"{second}m\"]\n\n{frame}");
    }
    Scenario { frame, parts }
}

/// Two weeks of one-hour jobs that keep all four CPUs busy, out of step, with a few always waiting.
fn stream_and(victim: &str) -> Scenario {
    Scenario::fixed(format!(
        r#"[[node]]
count = 2
cpus = 2

[[job]]
name = "first"
user = "ada"
stage = [{{ tasks = 8, duration = ["15m", "30m", "45m", "1h", "1h", "1h", "1h", "1h"], time-limit = "61m" }}]

[[job]]
name = "stream"
user = "ada"
submit = "15m"
count = 1344
every = "15m"
stage = [{{ duration = "1h", time-limit = "61m" }}]

[[job]]
name = "{VICTIM}"
submit = "20m"
{victim}"#
    ))
}

fn large() -> Scenario {
    let job = |number: u32| {
        let (cpus, gib) = (1 + number % 4, 1 + number / 4);
        format!(
            "\n\n[[job]]\nname = \"j{number}\"\nuser = \"u{number}\"\ncount = 1000\n\
             stage = [{{ cpus = {cpus}, memory = \"{gib}G\", duration = \"10m..1h\", time-limit = \"2h\" }}]"
        )
    };
    Scenario::fixed(
        "[[node]]\ncount = 5000\ncpus = 4\nmemory = \"8G\"".to_owned()
            + &String::from_iter((0..20).map(job)),
    )
}

pub(super) fn for_rule(rule: Rule, seed: u64) -> Vec<Scenario> {
    match rule {
        Rule::NoStarvation => vec![
            stream_and(
                "user = \"ada\"\nstage = [{ cpus = 2, duration = \"1h\", time-limit = \"61m\" }]",
            ),
            stream_and("user = \"ada\"\nstage = [{ tasks = 3, gang = true, duration = \"1h\" }]"),
            stream_and("user = \"ada\"\nstage = [{ duration = \"5h\", time-limit = \"6h\" }]"),
            stream_and("user = \"bob\"\nstage = [{ duration = \"1h\", time-limit = \"61m\" }]"),
        ],
        Rule::Scale => vec![large()],
        _ => {
            let mut random = ChaCha8Rng::seed_from_u64(seed);
            (0..RANDOM_SCENARIOS).map(|_| mixed(rule, &mut random)).collect()
        }
    }
}
