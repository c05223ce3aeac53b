//! `heddle policy`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::{
    Args, Subcommand,
    builder::{PossibleValuesParser, TypedValueParser},
};
use etcetera::{BaseStrategy, base_strategy::Xdg};
use heddle_client::{Error, patiently};
use heddle_core::units;
use heddle_describe::policy::{change, short, title};
use heddle_proto::{
    Empty, PolicyFault, PolicyInfo, PolicySource, PolicyStatus, SetPolicyRequest, Swap,
    policy_source::Policy,
};
use heddle_sandbox::{Limits, Sandbox};
use heddle_templates::Language;
use strum::VariantArray;

use crate::{
    build,
    check::CheckCommand,
    connect, input,
    terminal::{self, pairs, plain, print, time},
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
    /// Start a policy of your own, in a folder that names it
    New {
        dir: PathBuf,
        #[arg(long, default_value = "rust", ignore_case = true)]
        #[arg(value_parser = PossibleValuesParser::new(Language::VARIANTS.iter().map(<&str>::from)).try_map(|name| name.parse::<Language>()))]
        lang: Language,
    },
    /// Try a policy against the rules that any should keep, in the simulator
    Check(CheckCommand),
    /// Build the policy in a folder, and print the component's path
    Build {
        #[arg(default_value = ".")]
        dir: PathBuf,
    },
}

#[derive(Args)]
pub(crate) struct Extras {
    /// Run an add-on after the policy, such as late
    #[arg(long, value_name = "ADD-ON", requires = "policy")]
    pub(crate) with: Vec<String>,
    /// Change one of the policy's settings, or an add-on's as in late.cap=5
    #[arg(long = "set", value_name = "K=V", value_parser = input::pair, requires = "policy")]
    pub(crate) settings: Vec<(String, String)>,
}

/// For this process's own use. The cache is the user's, since `HEDDLE_HOME` may be somebody else's.
pub(crate) fn sandbox(limits: Limits) -> Result<Sandbox> {
    let sandbox = Sandbox::new(limits)?;
    Ok(Xdg::new()
        .map_or(sandbox.clone(), |xdg| sandbox.caching_in(xdg.cache_dir().join("heddle/compiled"))))
}

/// A plain word is a built-in's name. Anything with a dot or a slash is a file.
pub(crate) fn named(policy: &str) -> Result<Policy> {
    let is_folder = Path::new(policy).is_dir() && heddle_builtin::named(policy).is_none();
    anyhow::ensure!(
        !is_folder,
        "{policy} is a folder; `heddle policy build {policy}` prints the file to give"
    );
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
            Self::New { dir, lang } => {
                build::write_starter(&dir, lang)?;
                let source = dir.join(lang.source());
                terminal::report(
                    json,
                    &serde_json::json!({ "path": dir, "source": source }),
                    |_| {
                        let (source, dir) = (source.display(), dir.display());
                        print(plain(&format!(
                            "edit {source}, and then run `heddle policy build {dir}`; README.md there says more"
                        )))
                    },
                )
            }
            Self::Check(command) => command.run(json),
            Self::Build { dir } => {
                let path = build::build(&dir)?;
                terminal::report(json, &serde_json::json!({ "path": path }), |_| {
                    print(path.display())
                })
            }
        }
    }
}

fn print_swap(swap: &Swap) -> Result<()> {
    print(plain(&heddle_describe::policy::swap(swap)))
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
    let PolicyStatus { dropped_lines, .. } = status;
    terminal::fields([
        ("policy", format!("{} ({})", title(&status.name, &status.with), status.state)),
        ("sha256", status.sha256.clone()),
        ("since", time(status.since)),
        ("previous", status.previous.clone().unwrap_or_default()),
        ("memory", units::size(status.memory_bytes.div_ceil(1 << 20))),
        ("refused actions", pairs(&status.refused_actions)),
        ("illegal actions", pairs(&status.illegal_actions)),
        (
            "dropped output",
            if *dropped_lines > 0 { format!("{dropped_lines} lines") } else { String::new() },
        ),
        ("faults", status.faults.len().to_string()),
    ])?;
    if !status.settings.is_empty() {
        let row = |(name, value): (&String, &String)| {
            [name.clone(), value.clone(), status.help.get(name).cloned().unwrap_or_default()]
        };
        print("").and_then(|()| {
            terminal::headed(["setting", "value", "meaning"], status.settings.iter().map(row))
        })?;
    }
    if !status.calls.is_empty() {
        let rows = status.calls.iter().map(|(name, times)| {
            [
                name.clone(),
                times.calls.to_string(),
                format!("{:.1} µs", times.mean_us),
                format!("{} µs", times.longest_us),
            ]
        });
        print("")
            .and_then(|()| terminal::headed(["function", "calls", "mean", "longest"], rows))?;
    }
    if !status.history.is_empty() {
        let rows = status.history.iter().take(FAULTS_SHOWN);
        let rows = rows.map(|past| [time(past.at), format!("{} {}", past.policy, change(past))]);
        print("").and_then(|()| terminal::headed(["time", "change"], rows))?;
    }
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
    heddle_sandbox::details(output, backtrace).iter().map(|line| plain(line)).collect()
}
