//! From a file's bytes to a compiled policy, with a plain cause for each refusal.

use std::{path::PathBuf, sync::Arc};

use heddle_core::Topics;
use sha2::{Digest, Sha256};
use wasi_preview1_component_adapter_provider::{
    WASI_SNAPSHOT_PREVIEW1_ADAPTER_NAME as ADAPTER_NAME,
    WASI_SNAPSHOT_PREVIEW1_REACTOR_ADAPTER as ADAPTER,
};
use wasmtime::{
    Config, Engine,
    component::{Component, HasSelf, Linker, types::ComponentItem},
};

use crate::{
    Instance, Limits, LoadError, MAX_COMPONENT_BYTES, Settings,
    bindings::{PACKAGE, Policy, PolicyPre, VERSION},
    cache::Slot,
    guest::Guest,
    ticker::Ticker,
    wasi,
};

#[derive(Debug, Clone)]
pub enum Source<'a> {
    BuiltIn(&'a str),
    Component(&'a [u8]),
}

#[derive(Debug, Clone, Default)]
pub struct Manifest {
    pub name: String,
    pub summary: String,
    pub settings: Vec<Setting>,
    pub topics: Topics,
    pub can_be_add_on: bool,
    pub keeps_hard_deadlines: bool,
}

#[derive(Debug, Clone)]
pub struct Setting {
    pub name: String,
    pub default: String,
    pub help: String,
}

#[derive(Clone)]
pub struct Sandbox {
    linker: Arc<Linker<Guest>>,
    pub(crate) ticker: Arc<Ticker>,
    pub(crate) limits: Limits,
    cache: Option<Arc<PathBuf>>,
}

/// A compiled policy.
#[derive(Clone)]
pub struct Program {
    pub(crate) sandbox: Sandbox,
    pub(crate) pre: PolicyPre<Guest>,
    pub(crate) sha256: String,
    pub(crate) has_lines: bool,
}

pub(crate) fn sha256(bytes: &[u8]) -> String {
    hex::encode(Sha256::digest(bytes))
}

/// An error with its causes, on one line.
pub(crate) fn causes(error: &wasmtime::Error) -> String {
    crate::guest::clipped(format!("{error:#}").replace('\n', " "))
}

impl Sandbox {
    pub fn new(limits: Limits) -> Result<Self, LoadError> {
        let build = || -> wasmtime::Result<Self> {
            let mut config = Config::new();
            // The last two keep floating point alike on all machines, so simulations repeat.
            config
                .epoch_interruption(true)
                .cranelift_nan_canonicalization(true)
                .relaxed_simd_deterministic(true);
            let engine = Engine::new(&config)?;
            let mut linker = Linker::new(&engine);
            Policy::add_to_linker::<_, HasSelf<_>>(&mut linker, |guest| guest)?;
            Ok(Self {
                linker: linker.into(),
                ticker: Ticker::start(engine)?.into(),
                limits,
                cache: None,
            })
        };
        build().map_err(|error| LoadError::Engine(causes(&error)))
    }

    /// Keeps compiled code in the folder, so that loading a policy again is quick.
    pub fn caching_in(self, folder: PathBuf) -> Self {
        Self { cache: Some(folder.into()), ..self }
    }

    /// This can take seconds, so keep it off the scheduling thread.
    pub fn compile(&self, source: Source<'_>) -> Result<Program, LoadError> {
        let bytes = match source {
            Source::Component(bytes) => bytes,
            Source::BuiltIn(name) => heddle_builtin::named(name).ok_or_else(|| {
                let known: Vec<_> =
                    heddle_builtin::POLICIES.iter().map(|(name, _)| *name).collect();
                LoadError::UnknownName { name: name.into(), known: known.join(", ") }
            })?,
        };
        if bytes.len() > MAX_COMPONENT_BYTES {
            return Err(LoadError::TooLarge(bytes.len()));
        }
        match bytes {
            [0, b'a', b's', b'm', 1, 0, 0, 0, ..] => return Err(LoadError::NotComponent),
            [0, b'a', b's', b'm', ..] => {}
            _ => return Err(LoadError::NotWasm),
        }
        let (engine, sha256) = (self.linker.engine(), sha256(bytes));
        let slot = self.cache.as_ref().map(|folder| Slot::new(folder, engine, &sha256));
        if let Some(component) = slot.as_ref().and_then(|slot| slot.load(engine)) {
            return self.link(&component, sha256);
        }
        let component =
            Component::from_binary(engine, bytes).map_err(|e| LoadError::Invalid(causes(&e)))?;
        let program = self.link(&component, sha256)?;
        if let Some(Err(cause)) = slot.map(|slot| slot.save(&component)) {
            tracing::warn!("cannot cache the compiled policy: {cause}");
        }
        Ok(program)
    }

    fn link(&self, component: &Component, sha256: String) -> Result<Program, LoadError> {
        let (engine, kind, mut linker) =
            (self.linker.engine(), component.component_type(), (*self.linker).clone());
        let (mut has_lines, mut built_for) = (false, VERSION);
        let mismatch = |found: &str| LoadError::Version { found: found.into(), expected: VERSION };
        // A component may import two releases of one interface of WASI.
        linker.allow_shadowing(true);
        for (import, item) in kind.imports(engine) {
            match (import.strip_prefix(PACKAGE).and_then(|rest| rest.split_once('@')), item.ty) {
                (Some((_, found)), _) if series(found) != series(VERSION) => {
                    return Err(mismatch(found));
                }
                (Some((name, found)), _) => {
                    (has_lines, built_for) = (has_lines || name == "lines", found)
                }
                (None, ComponentItem::ComponentInstance(wanted))
                    if wasi::interface(import).is_some() =>
                {
                    wasi::link(&mut linker, engine, import, &wanted)
                        .map_err(|e| LoadError::NotPolicy(causes(&e)))?;
                }
                // Names with no package are the world's own types.
                (None, _) if import.contains(':') => {
                    return Err(LoadError::ForeignImport(import.into()));
                }
                (None, _) => {}
            }
        }
        let pre = linker.instantiate_pre(component).and_then(PolicyPre::new).map_err(|error| {
            match built_for {
                VERSION => LoadError::NotPolicy(causes(&error)),
                other => mismatch(other),
            }
        })?;
        Ok(Program { sandbox: self.clone(), pre, sha256, has_lines })
    }
}

/// Versions of one series differ only in what the later ones add.
fn series(version: &str) -> Option<&str> {
    version.rsplit_once('.').map(|(series, _)| series)
}

impl Program {
    pub fn sha256(&self) -> &str {
        &self.sha256
    }

    pub fn manifest(&self) -> Result<Manifest, LoadError> {
        Ok(Instance::new(self)?.manifest().clone())
    }

    /// An instance that has accepted its settings, and knows nothing of the cluster yet.
    pub fn start(&self, settings: &Settings) -> Result<Instance, LoadError> {
        self.start_as(settings, false)
    }

    pub(crate) fn start_as(
        &self,
        settings: &Settings,
        is_add_on: bool,
    ) -> Result<Instance, LoadError> {
        let mut instance = Instance::new(self)?;
        instance.configure(settings, is_add_on)?;
        Ok(instance)
    }
}

/// Wraps a module that was built with wit-bindgen as a component. One that calls WASI 0.1, as C's
/// library does, gets the adapter to 0.2.
pub fn make_component(module: &[u8]) -> Result<Vec<u8>, LoadError> {
    let mut encoder = wit_component::ComponentEncoder::default();
    let encoder = encoder.validate(true).module(module);
    let component = encoder.and_then(|encoder| encoder.adapter(ADAPTER_NAME, ADAPTER)?.encode());
    component.map_err(|error| LoadError::NotPolicy(format!("{error:#}")))
}
