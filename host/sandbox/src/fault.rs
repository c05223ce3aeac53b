//! The ways in which a policy can be refused, or fail.

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum FaultKind {
    Trap,
    CpuTime,
    Memory,
    Stall,
    /// A policy that was accepted once could not be loaded again.
    Load,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Fault {
    pub kind: FaultKind,
    pub message: String,
    /// Innermost call first.
    pub backtrace: Vec<String>,
    /// The last lines that it printed.
    pub output: Vec<String>,
}

/// A fault's output and backtrace, as indented lines under headings.
pub fn details(output: &[String], backtrace: &[String]) -> Vec<String> {
    let sections = [("last output", output), ("backtrace", backtrace)].into_iter();
    let sections = sections.filter(|(_, texts)| !texts.is_empty()).flat_map(|(title, texts)| {
        let lines = texts.iter().flat_map(|text| text.lines()).map(|line| format!("    {line}"));
        [format!("  {title}:")].into_iter().chain(lines)
    });
    sections.collect()
}

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error("there is no built-in policy {name:?}; choose from {known}, or give a .wasm file")]
    UnknownName { name: String, known: String },
    #[error("the file has {0} bytes, and a policy may have at most 64 MiB")]
    TooLarge(usize),
    #[error("the file is not WebAssembly")]
    NotWasm,
    #[error("the file is a WebAssembly module, not a component; `heddle policy build` makes one")]
    NotComponent,
    #[error("the file is not a valid component: {0}")]
    Invalid(String),
    #[error("it was built for heddle:scheduler@{found}, and this host has @{expected}; rebuild it")]
    Version { found: String, expected: &'static str },
    #[error("it imports {0}, and a policy gets only heddle:scheduler and WASI 0.2")]
    ForeignImport(String),
    #[error("the component is not a Heddle policy: {0}")]
    NotPolicy(String),
    #[error("it has no setting {name:?}; {known}")]
    UnknownSetting { name: String, known: String },
    #[error("it rejected its settings: {0}")]
    Settings(String),
    #[error("it cannot run as an add-on")]
    NotAddOn,
    #[error("{0} is there twice")]
    Twice(String),
    #[error("add-on {0}: {1}")]
    AddOn(String, Box<LoadError>),
    #[error("it failed while starting: {0}{lines}", lines = details(.0.output.as_slice(), .0.backtrace.as_slice()).iter().map(|line| format!("\n{line}")).collect::<String>())]
    Fault(Fault),
    #[error("the WebAssembly engine could not start: {0}")]
    Engine(String),
}

/// By hand, since as a source the fault would be printed twice.
impl From<Fault> for LoadError {
    fn from(fault: Fault) -> Self {
        Self::Fault(fault)
    }
}

impl From<LoadError> for Fault {
    fn from(error: LoadError) -> Self {
        match error {
            LoadError::Fault(fault) => fault,
            other => Self {
                kind: FaultKind::Load,
                message: other.to_string(),
                backtrace: Vec::new(),
                output: Vec::new(),
            },
        }
    }
}
