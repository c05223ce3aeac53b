//! Brings a policy in: compiles it and teaches it the state on other threads, while the engine
//! goes on scheduling. A swap, a rollback, a restart and a fall-back all come this way.

use std::{collections::HashMap, sync::Arc};

use heddle_core::{Name, SpecError};
use heddle_proto::{PolicyInfo, PolicySetting, SetPolicyRequest, Swap, policy_source::Policy};
use heddle_sandbox::{Chain, Choice, LoadError, Program, Sandbox, Settings, Source};
use prost::Message;
use sha2::{Digest, Sha256};
use tokio::sync::Mutex;

use crate::{
    Error,
    access::CONFIGURATION,
    engine::{Feed, Handle, Learner, Purpose},
    store,
};

const MOST_ADD_ONS: usize = 4;

#[derive(Clone)]
pub(crate) struct Swapper {
    engine: Handle,
    sandbox: Sandbox,
    /// The lineage's policies and the built-ins by hash, so that a fall-back compiles nothing.
    programs: Arc<Mutex<HashMap<String, Program>>>,
    /// Operators' swaps take turns.
    turn: Arc<Mutex<()>>,
    listing: Arc<Mutex<()>>,
}

/// A policy that has started, and knows nothing of the cluster yet.
pub(crate) struct Newcomer {
    pub(crate) chain: Box<Chain>,
    pub(crate) choice: Choice,
    programs: Vec<Program>,
    /// The files among its parts, by hash.
    components: Vec<(String, bytes::Bytes)>,
}

async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, LoadError> + Send + 'static,
) -> Result<T, Error> {
    // If compiling a file panics, that is a refusal of the file.
    let result = tokio::task::spawn_blocking(work).await;
    Ok(result.map_err(|error| LoadError::Invalid(error.to_string()))??)
}

impl Swapper {
    pub(crate) fn new(engine: Handle, sandbox: Sandbox) -> Self {
        Self {
            engine,
            sandbox,
            programs: Arc::default(),
            turn: Arc::default(),
            listing: Arc::default(),
        }
    }

    pub(crate) async fn choose_at_start(
        &self,
        policy: Option<SetPolicyRequest>,
    ) -> Result<(), Error> {
        let mark =
            policy.as_ref().map(|policy| hex::encode(Sha256::digest(policy.encode_to_vec())));
        let last = self
            .engine
            .read(|engine| Ok((engine.store().start_policy()?, engine.store().is_shared())));
        let (last, is_shared) = last.await?;
        // Hosts that share a store take turns to start, and one without a policy has no say in it.
        if mark == last || (mark.is_none() && is_shared) {
            return Ok(());
        }
        if let Some(policy) = policy {
            self.set(policy, CONFIGURATION.into()).await?;
        }
        self.engine.call(move |engine| Ok(engine.store().set_start_policy(mark.as_deref())?)).await
    }

    pub(crate) async fn prepare(&self, request: SetPolicyRequest) -> Result<Newcomer, Error> {
        SpecError::count("add-ons", request.with.len(), 0, MOST_ADD_ONS)?;
        let (mut programs, mut parts, mut components) = (Vec::new(), Vec::new(), Vec::new());
        for source in [request.main.unwrap_or_default()].into_iter().chain(request.with) {
            let (program, sha256) = match source.policy {
                Some(Policy::Component(bytes)) => {
                    let (sandbox, file) = (self.sandbox.clone(), bytes.clone());
                    let program =
                        off_thread(move || sandbox.compile(Source::Component(&file))).await?;
                    let sha256 = String::from(program.sha256());
                    components.push((sha256.clone(), bytes));
                    (program, Some(sha256))
                }
                Some(Policy::BuiltIn(name)) => (self.program(&built_in(&name)).await?, None),
                None => return Err(Error::Invalid("no policy was named".into())),
            };
            programs.push(program);
            parts.push(Choice { sha256, ..Choice::last_resort() });
        }
        let chain = start(programs.clone(), request.settings.clone()).await?;
        for (part, instance) in parts.iter_mut().zip(chain.all()) {
            part.name.clone_from(&instance.manifest().name);
        }
        let main = parts.remove(0);
        let choice = Choice { settings: request.settings, with: parts, ..main };
        Ok(Newcomer { chain, choice, programs, components })
    }

    pub(crate) async fn set(&self, request: SetPolicyRequest, by: Name) -> Result<Swap, Error> {
        let _turn = self.turn.lock().await;
        let Newcomer { chain, choice, programs, components } = self.prepare(request).await?;
        let swap = self.teach(chain, choice, Purpose::Set { by, components }).await?;
        let wanted = self.known().await?.0;
        let wanted: Vec<_> = wanted.iter().map(Choice::component_sha256).collect();
        let mut kept = self.programs.lock().await;
        kept.extend(programs.into_iter().map(|program| (program.sha256().into(), program)));
        kept.retain(|sha256, _| wanted.contains(sha256));
        swap.ok_or(Error::Stopped)
    }

    /// The built-ins and then all in the lineage, and the current choice.
    async fn known(&self) -> Result<(Vec<Choice>, Choice), Error> {
        let lineage = self.engine.read(|engine| Ok(engine.lineage().clone())).await?;
        let built_in = heddle_builtin::POLICIES.iter().map(|(name, _)| built_in(name));
        Ok((built_in.chain(lineage.parts().cloned()).collect(), lineage.current()))
    }

    pub(crate) async fn roll_back(&self, by: Name) -> Result<Swap, Error> {
        let _turn = self.turn.lock().await;
        let previous = self.engine.read(|e| e.lineage().previous().ok_or(Error::NoEarlierPolicy));
        self.bring_back(previous.await?, Purpose::RollBack { by }).await?.ok_or(Error::Stopped)
    }

    pub(crate) async fn keep_a_policy_running(self) -> Result<(), Error> {
        let vacancy = self.engine.read(|engine| Ok(engine.vacancy())).await?;
        loop {
            vacancy.notified().await;
            self.recover().await;
        }
    }

    /// If no policy is running, tries the one that should be. A failure signals the vacancy again.
    pub(crate) async fn recover(&self) {
        let Ok(Some((choice, pause))) = self.engine.read(|e| Ok(e.needed_policy())).await else {
            return;
        };
        tokio::time::sleep(pause).await;
        let Err(error) = self.bring_back(choice.clone(), Purpose::Recover).await else { return };
        self.engine.send(move |engine| match error {
            Error::Policy(error) if engine.needs_policy(&choice) => engine.give_up(error),
            _ => engine.vacancy().notify_one(),
        });
    }

    async fn bring_back(&self, choice: Choice, purpose: Purpose) -> Result<Option<Swap>, Error> {
        self.teach(self.start_again(&choice).await?, choice, purpose).await
    }

    pub(crate) async fn copy_of_current(&self) -> Result<(Box<Chain>, Choice), Error> {
        let choice = self.known().await?.1;
        Ok((self.start_again(&choice).await?, choice))
    }

    async fn start_again(&self, choice: &Choice) -> Result<Box<Chain>, Error> {
        let mut programs = vec![self.program(choice).await?];
        for add_on in &choice.with {
            programs.push(self.program(add_on).await.map_err(|error| match error {
                Error::Policy(cause) => LoadError::AddOn(add_on.name.clone(), cause.into()).into(),
                other => other,
            })?);
        }
        start(programs, choice.settings.clone()).await
    }

    /// The program of a built-in, or of a policy in the lineage.
    async fn program(&self, choice: &Choice) -> Result<Program, Error> {
        let sha256 = choice.component_sha256();
        if let Some(program) = self.programs.lock().await.get(&sha256) {
            return Ok(program.clone());
        }
        let file = match choice.sha256.clone() {
            Some(hash) => Some(
                self.engine
                    .read(move |e| Ok(store::policies::component(e.store().db(), &hash)?))
                    .await?,
            ),
            None => None,
        };
        let (sandbox, name) = (self.sandbox.clone(), choice.name.clone());
        let program = off_thread(move || match file {
            Some(file) => sandbox.compile(Source::Component(&file.unwrap_or_default())),
            None => sandbox.compile(Source::BuiltIn(&name)),
        });
        let program = program.await?;
        self.programs.lock().await.insert(sha256, program.clone());
        Ok(program)
    }

    async fn teach(
        &self,
        mut chain: Box<Chain>,
        choice: Choice,
        purpose: Purpose,
    ) -> Result<Option<Swap>, Error> {
        let learner = Learner::new(chain.topics());
        loop {
            let (learner, choice, purpose) = (learner.clone(), choice.clone(), purpose.clone());
            let fed = self.engine.call(move |engine| engine.feed(chain, &learner, choice, purpose));
            chain = match fed.await? {
                Feed::Installed(swap, replaced) => {
                    tokio::task::spawn_blocking(|| drop(replaced));
                    return Ok(Some(swap));
                }
                Feed::Obsolete => return Ok(None),
                Feed::More(mut pupil) => off_thread(move || pupil.study().map(|()| pupil)).await?,
            };
        }
    }

    /// The built-ins, then the files in the lineage.
    pub(crate) async fn list(&self) -> Result<Vec<PolicyInfo>, Error> {
        // Anybody may ask, and each answer takes a thread.
        let _turn = self.listing.lock().await;
        let (known, current) = self.known().await?;
        let active: Vec<_> = current.parts().map(Choice::component_sha256).collect();
        let mut policies: Vec<PolicyInfo> = Vec::new();
        for choice in known {
            let sha256 = choice.component_sha256();
            if policies.iter().any(|listed| listed.sha256 == sha256) {
                continue;
            }
            let program = self.program(&choice).await?;
            let manifest = off_thread(move || program.manifest()).await?;
            let setting = |heddle_sandbox::Setting { name, default, help }| PolicySetting {
                name,
                default,
                help,
            };
            policies.push(PolicyInfo {
                name: manifest.name,
                summary: manifest.summary,
                built_in: choice.sha256.is_none(),
                active: active.contains(&sha256),
                can_be_add_on: manifest.can_be_add_on,
                sha256,
                settings: manifest.settings.into_iter().map(setting).collect(),
            });
        }
        Ok(policies)
    }
}

fn built_in(name: &str) -> Choice {
    Choice { name: name.into(), ..Choice::last_resort() }
}

/// The first program is the main one.
async fn start(programs: Vec<Program>, settings: Settings) -> Result<Box<Chain>, Error> {
    off_thread(move || Chain::start(&programs[0], &programs[1..], &settings).map(Box::new)).await
}
