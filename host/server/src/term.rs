//! One spell of a host as the leader. With SQLite it lasts as long as the process.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use heddle_proto::{SetPolicyRequest, account};
use heddle_sandbox::Sandbox;
use tokio::{
    sync::{oneshot, watch},
    task::JoinSet,
};

use crate::{
    Config, Error, HostError,
    access::{Authority, Keyring, Sessions},
    engine::{Engine, Handle},
    meters::Meters,
    net::Gate,
    off_thread, retention,
    service::Services,
    store::{Location, Readers, Sieve, Store},
    swap::Swapper,
};

const ISOLATION: Duration = Duration::from_secs(10);

/// What every term of one host has in common.
pub(crate) struct Setup {
    pub(crate) config: Config,
    pub(crate) policy: Option<SetPolicyRequest>,
    pub(crate) location: Location,
    pub(crate) sandbox: Sandbox,
    /// `None` unless the host listens on the network, or shares its store.
    pub(crate) authority: Option<Authority>,
    /// Where each of the cluster's hosts listens.
    pub(crate) hosts: watch::Sender<Vec<String>>,
    /// Its URL.
    pub(crate) dashboard: Option<String>,
    pub(crate) sessions: Sessions,
    pub(crate) meters: Meters,
}

struct Running(Handle);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.send(Engine::depose);
    }
}

/// Dropping it stops its engine. Nothing needs flushing then: all is stored already.
pub(crate) struct Term {
    pub(crate) gate: Arc<Gate>,
    /// Gives the cause if the engine stops by itself.
    pub(crate) ended: oneshot::Receiver<Error>,
    engine: Running,
    _chores: JoinSet<()>,
}

impl Term {
    /// Resolves once nodes have been in reach, and then none has for a while.
    pub(crate) fn isolation(&self) -> impl Future<Output = Result<(), Error>> + use<> {
        let engine = self.engine.0.clone();
        async move {
            let mut last_heard = None;
            while last_heard.is_none_or(|at: Instant| at.elapsed() < ISOLATION) {
                tokio::time::sleep(ISOLATION / 10).await;
                last_heard = engine
                    .read(|engine| Ok(engine.has_agents()))
                    .await?
                    .then(Instant::now)
                    .or(last_heard);
            }
            Ok(())
        }
    }

    pub(crate) async fn begin(setup: &Arc<Setup>, store: Store) -> Result<Self, HostError> {
        let (config, keyring) = (&setup.config, Keyring::default());
        let load = (config.clone(), keyring.clone(), setup.meters.clone());
        let engine = off_thread(move || Engine::load(store, load.0, load.1, load.2)).await?;
        let (engine, ended) = engine
            .map_err(|error| setup.location.error(error))?
            .spawn()
            .map_err(HostError::Thread)?;
        let (running, queues) = (Running(engine.clone()), config.queues());
        engine.call(move |engine| engine.apply_queues_at_start(queues)).await?;
        let swapper = Swapper::new(engine.clone(), setup.sandbox.clone());
        swapper.choose_at_start(setup.policy.clone()).await?;
        swapper.recover().await;
        let (readers, mut chores, keeper) =
            (Readers::new(setup.location.clone()), JoinSet::new(), swapper.clone());
        chores.spawn(async { _ = keeper.keep_a_policy_running().await });
        chores.spawn(retention::enforce(engine.clone(), readers.clone(), config.clone()));
        let sieve = Sieve::default();
        chores.spawn(retention::keep_sieve_current(sieve.clone(), readers.clone()));
        let routes = Services::new(engine, readers, swapper, sieve, setup.clone()).routes();
        let own_user = account::of(account::own_uid()).await.map_err(Error::Accounts)?.name.clone();
        let gate = Gate::new(routes, keyring, own_user, setup).into();
        Ok(Self { gate, ended, engine: running, _chores: chores })
    }
}
