//! `heddle policy`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::{Args, Subcommand};
use heddle_client::{Error, patiently};
use heddle_core::units;
use heddle_proto::{
    Empty, PolicyFault, PolicyInfo, PolicySource, PolicyStatus, SetPolicyRequest, Swap,
    policy_source::Policy,
};

use crate::{
    build, connect, input,
    terminal::{self, joined, pairs, plain, print, time},
};

const FAULTS_SHOWN: usize = 5;

#[derive(Subcommand)]
pub(crate) enum PolicyCommand {
    /// List the built-in policies and the files in use, with their settings
    List,
    /// Describe the running policy, and past faults
    Show,
    /// Swap the policy while jobs run
    Set {
        /// A built-in name, or a .wasm file
        policy: String,
        #[command(flatten)]
        extras: Extras,
    },
    /// Go back to the policy before this one
    Rollback,
    /// Build the Rust policy in a folder, and print the component's path
    Build {
        #[arg(default_value = ".")]
        dir: PathBuf,
    },
}

#[derive(Args)]
pub(crate) struct Extras {
    /// Run an add-on after the policy, such as late
    #[arg(long, value_name = "ADD-ON", requires = "policy")]
    with: Vec<String>,
    /// Change one of the policy's settings, or an add-on's as in late.cap=5
    #[arg(long = "set", value_name = "K=V", value_parser = input::pair, requires = "policy")]
    settings: Vec<(String, String)>,
}

/// A plain word is a built-in's name. Anything with a dot or a slash is a file.
pub(crate) fn named(policy: &str) -> Result<Policy> {
    if !policy.contains(['.', '/']) {
        return Ok(Policy::BuiltIn(policy.into()));
    }
    let bytes = input::read_bytes(Path::new(policy), heddle_sandbox::MAX_COMPONENT_BYTES)?;
    Ok(Policy::Component(bytes.into()))
}

pub(crate) fn request(policy: &str, extras: Extras) -> Result<SetPolicyRequest> {
    let source = |add_on: &String| Ok(PolicySource { policy: Some(named(add_on)?) });
    Ok(SetPolicyRequest {
        with: extras.with.iter().map(source).collect::<Result<_>>()?,
        settings: extras.settings.into_iter().collect(),
        ..named(policy)?.into()
    })
}

impl PolicyCommand {
    pub(crate) async fn run(self, json: bool) -> Result<()> {
        let host = async || connect().await.map(|client| client.policies());
        match self {
            Self::List => {
                let host = host().await?;
                let answer = patiently(|| async { host.clone().list(Empty {}).await }).await?;
                terminal::report(json, &answer.policies, |policies| print_list(policies))
            }
            Self::Show => {
                let host = host().await?;
                let answer = patiently(|| async { host.clone().show(Empty {}).await }).await?;
                terminal::report(json, &answer, print_status)
            }
            Self::Set { policy, extras } => {
                let request = request(&policy, extras)?;
                let answer = host().await?.set(request).await.map_err(Error::from)?;
                terminal::report(json, answer.get_ref(), print_swap)
            }
            Self::Rollback => {
                let answer = host().await?.rollback(Empty {}).await.map_err(Error::from)?;
                terminal::report(json, answer.get_ref(), print_swap)
            }
            Self::Build { dir } => {
                let path = build::rust_policy(&dir)?;
                terminal::report(json, &serde_json::json!({ "path": path }), |_| {
                    print(path.display())
                })
            }
        }
    }
}

fn short(sha256: &str) -> &str {
    sha256.get(..12).unwrap_or(sha256)
}

fn title(name: &String, with: &[String]) -> String {
    [std::slice::from_ref(name), with].concat().join(" with ")
}

fn print_swap(swap: &Swap) -> Result<()> {
    let details =
        joined([short(&swap.sha256), &pairs(&swap.settings)].into_iter().filter(|d| !d.is_empty()));
    print(plain(&format!(
        "{} ({details}) has replaced {}",
        title(&swap.name, &swap.with),
        swap.replaced
    )))
}

fn print_list(policies: &[PolicyInfo]) -> Result<()> {
    terminal::table(policies.iter().flat_map(|policy| {
        let mark = if policy.active { "* " } else { "  " };
        let file =
            if policy.built_in { String::new() } else { format!(" ({})", short(&policy.sha256)) };
        let settings = policy.settings.iter();
        let settings =
            settings.map(|s| [format!("    {}={}", s.name, s.default), format!("  {}", s.help)]);
        [[format!("{mark}{}{file}", policy.name), policy.summary.clone()]]
            .into_iter()
            .chain(settings)
    }))
}

fn print_status(status: &PolicyStatus) -> Result<()> {
    let PolicyStatus { rounds, mean_round_us, longest_round_us, dropped_lines, .. } = status;
    terminal::fields([
        ("policy", format!("{} ({})", title(&status.name, &status.with), status.state)),
        ("sha256", status.sha256.clone()),
        ("settings", pairs(&status.settings)),
        ("since", time(status.since)),
        ("previous", status.previous.clone().unwrap_or_default()),
        ("rounds", format!("{rounds}; mean {mean_round_us} µs, longest {longest_round_us} µs")),
        ("memory", units::size(status.memory_bytes.div_ceil(1 << 20))),
        ("illegal actions", pairs(&status.illegal_actions)),
        (
            "dropped output",
            if *dropped_lines > 0 { format!("{dropped_lines} lines") } else { String::new() },
        ),
        ("faults", status.faults.len().to_string()),
    ])?;
    if !status.held_on_idle_cluster.is_empty() {
        print("\nWarning: the cluster is idle, and the policy is holding work that fits.")?;
    }
    for held in &status.held_on_idle_cluster {
        let reason = held.reason.as_deref().unwrap_or("no reason given");
        print(format_args!("  job {}: {}", held.id, plain(reason)))?;
    }
    status.faults.iter().take(FAULTS_SHOWN).try_for_each(|fault| print("").and(print_fault(fault)))
}

fn print_fault(fault: &PolicyFault) -> Result<()> {
    let PolicyFault { policy, kind, message, fell_back_to, .. } = fault;
    let heading =
        format!("{}  {policy} failed ({kind}), and {fell_back_to} took over", time(fault.at));
    print(format_args!("{}\n  {}", plain(&heading), plain(message)))?;
    fault_details(&fault.output, &fault.backtrace).iter().try_for_each(print)
}

pub(crate) fn fault_details(output: &[String], backtrace: &[String]) -> Vec<String> {
    let sections = [("last output", output), ("backtrace", backtrace)].into_iter();
    let sections = sections.filter(|(_, texts)| !texts.is_empty()).flat_map(|(title, texts)| {
        let lines =
            texts.iter().flat_map(|text| text.lines()).map(|line| format!("    {}", plain(line)));
        [format!("  {title}:")].into_iter().chain(lines)
    });
    sections.collect()
}
