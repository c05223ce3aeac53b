//! `heddle policy check`.

use std::{io::Write, path::PathBuf, str::FromStr};

use anyhow::{Context, Result, ensure};
use clap::{
    Args,
    builder::{PossibleValuesParser, TypedValueParser},
};
use heddle_sandbox::Settings;
use heddle_sim::check::{Checker, Failure, Rule, Verdict};
use strum::VariantArray;

use crate::{
    contest::Contender,
    daemon, input,
    policy::{self, Extras},
    terminal::{self, plain, print},
};

#[derive(Args)]
pub(crate) struct CheckCommand {
    /// A built-in name, or a .wasm file
    policy: String,
    #[command(flatten)]
    extras: Extras,
    /// Check only this rule [default: all]
    #[arg(long, value_parser = PossibleValuesParser::new(Rule::VARIANTS.iter().map(<&str>::from)).try_map(|name| Rule::from_str(&name)))]
    rule: Option<Rule>,
    /// Judge the rule on this workload, such as one that a failure gave
    #[arg(long, value_name = "FILE", requires = "rule")]
    scenario: Option<PathBuf>,
    /// For the scenarios, and the policy's random numbers
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// The host configuration whose policy limits apply [default: as for `heddle host`]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

#[derive(Default, serde::Serialize)]
struct Finding {
    rule: &'static str,
    meaning: &'static str,
    passed: bool,
    illegal_actions: u64,
    cause: Option<String>,
    output: Vec<String>,
    backtrace: Vec<String>,
    scenario: Option<String>,
    scenario_file: Option<PathBuf>,
}

fn finding(rule: Rule, Verdict { failure, illegal_actions }: Verdict) -> Result<Finding> {
    let passed = Finding {
        rule: rule.into(),
        meaning: rule.meaning(),
        passed: true,
        illegal_actions,
        ..Finding::default()
    };
    let Some(Failure { cause, fault, scenario }) = failure else { return Ok(passed) };
    let (output, backtrace) =
        fault.map(|fault| (fault.output, fault.backtrace)).unwrap_or_default();
    let (mut file, path) = tempfile::Builder::new()
        .prefix(&format!("heddle-{}-", passed.rule))
        .suffix(".toml")
        .tempfile()?
        .keep()?;
    file.write_all(scenario.as_bytes())?;
    Ok(Finding {
        passed: false,
        cause: Some(cause),
        output,
        backtrace,
        scenario: Some(scenario),
        scenario_file: Some(path),
        ..passed
    })
}

impl CheckCommand {
    pub(crate) fn run(self, json: bool) -> Result<()> {
        // It runs hundreds of times. What it printed before a fault is shown with that.
        let _quiet = tracing::subscriber::set_default(tracing::subscriber::NoSubscriber::new());
        let sandbox = policy::sandbox(
            daemon::read_config(&heddle_client::home()?, self.config.clone())?.policy,
        )?;
        let parts = [&self.policy].into_iter().chain(&self.extras.with).map(String::as_str);
        let settings = Settings::from_iter(self.extras.settings.clone());
        let contender =
            Contender::from_parts(&sandbox, &self.policy, parts, &Settings::new(), settings)?;
        let (checker, mut findings) =
            (Checker { start: || contender.start(), seed: self.seed }, Vec::<Finding>::new());
        let scenario = self.scenario.as_deref().map(input::read_text).transpose()?;
        for &rule in
            Rule::VARIANTS.iter().filter(|&&rule| self.rule.is_none_or(|only| only == rule))
        {
            let verdict = scenario
                .as_ref()
                .map_or_else(|| checker.check(rule), |text| checker.replay(rule, text))?;
            findings.push(finding(rule, verdict).context("cannot save the scenario")?);
            if !json {
                findings.last().into_iter().try_for_each(|finding| self.print_finding(finding))?;
            }
            // Every other rule would fail for the same cause.
            if !findings[0].passed {
                break;
            }
        }
        terminal::report(json, &findings, |_| Ok(()))?;
        let broken = terminal::joined(
            findings.iter().filter(|finding| !finding.passed).map(|finding| finding.rule),
        );
        ensure!(broken.is_empty(), "the policy fails {broken}");
        Ok(())
    }

    fn print_finding(&self, finding: &Finding) -> Result<()> {
        let Finding { rule, meaning, illegal_actions, .. } = finding;
        print(format_args!(
            "{:<6}{rule:<15}{meaning}",
            if finding.passed { "ok" } else { "FAIL" }
        ))?;
        if *illegal_actions > 0 {
            print(format_args!(
                "      it tried {illegal_actions} illegal actions, which were refused"
            ))?;
        }
        let (Some(cause), Some(file)) = (&finding.cause, &finding.scenario_file) else {
            return Ok(());
        };
        print(format_args!("\n  {}", plain(cause)))?;
        policy::fault_details(&finding.output, &finding.backtrace).iter().try_for_each(print)?;
        let (seed, file) = (self.seed.to_string(), file.to_string_lossy());
        let mut again = vec![
            "heddle",
            "policy",
            "check",
            &self.policy,
            "--rule",
            rule,
            "--scenario",
            &file,
            "--seed",
            &seed,
        ];
        let settings = Vec::from_iter(
            self.extras.settings.iter().map(|(key, value)| format!("{key}={value}")),
        );
        again.extend(self.extras.with.iter().flat_map(|add_on| ["--with", add_on]));
        again.extend(settings.iter().flat_map(|setting| ["--set", setting]));
        let config = self.config.as_ref().map(|path| path.to_string_lossy());
        again.extend(config.iter().flat_map(|path| ["--config", path]));
        let again = plain(&shlex::try_join(again)?);
        print(format_args!(
            "  To replay it:\n    {again}\n  `heddle sim` runs that file too, and its --attempts lists every start.\n"
        ))
    }
}
