//! The live host. One thread, the engine, owns the core, the policy and the store's writer.
//! The gRPC services hand it work, and read finished history from the store on their own.

mod access;
mod clock;
mod config;
mod election;
mod engine;
mod error;
mod login;
mod meters;
mod net;
mod output_path;
pub mod replay;
mod retention;
mod service;
mod spec;
mod store;
mod swap;
mod term;

use std::{fs::File, io, path::Path, sync::Arc, time::Duration};

pub use access::RequestLimits;
pub use config::{Config, queue_toml};
pub use error::Error;
use futures_util::future::OptionFuture;
use heddle_proto::{SetPolicyRequest, folder};
use heddle_sandbox::Sandbox;
pub use login::relay;
pub use net::{Api, Dashboard, WEB_PORT, WebConfig};
pub use spec::{node, resources};
pub use store::{OpenError, SqlError, Url};
use tokio::{
    net::{TcpListener, UnixListener},
    sync::watch,
};

use crate::{
    access::{Authority, Tls},
    net::{Door, Role, WebPort},
    store::{
        Location, Store,
        lease::{Holder, Lease},
    },
    term::{Setup, Term},
};

#[derive(Debug, thiserror::Error)]
pub enum HostError {
    #[error(
        "a host or a relay is already running in {0}; stop it, or set HEDDLE_HOME to another folder"
    )]
    AlreadyRunning(String),
    #[error("cannot use {folder}: {cause}")]
    Folder { folder: String, cause: io::Error },
    #[error("cannot listen on {address}: {cause}")]
    Listen { address: String, cause: io::Error },
    #[error("the dashboard cannot start; under [web], {0}")]
    Web(String),
    #[error("cannot start a thread: {0}")]
    Thread(io::Error),
    #[error(transparent)]
    Store(#[from] OpenError),
    #[error(transparent)]
    Start(#[from] Error),
    #[error(
        "this relay has not joined a cluster; give --join a token from `heddle token create --relay`"
    )]
    NotJoined,
    #[error("the host refused this relay: {0}")]
    Refused(String),
}

impl HostError {
    fn folder(home: &Path, cause: io::Error) -> Self {
        Self::Folder { folder: home.display().to_string(), cause }
    }
}

fn lock(home: &Path) -> Result<File, HostError> {
    let lock = folder::lock(home, "host.lock").map_err(|cause| HostError::folder(home, cause))?;
    lock.ok_or_else(|| HostError::AlreadyRunning(home.display().to_string()))
}

async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Error> {
    tokio::task::spawn_blocking(work).await.map_err(|_| Error::Stopped)
}

#[derive(Default)]
pub struct Options {
    /// Its queues are applied unless the last start had the same, so that a restart with unchanged
    /// settings undoes no later change.
    pub config: Config,
    /// The same goes for this.
    pub policy: Option<SetPolicyRequest>,
    /// Without it, the store is SQLite in the home folder.
    pub database: Option<Url>,
    /// `NAME:PORT`.
    pub listen: Option<String>,
    /// Where others reach it, if that is not where it listens.
    pub advertise: Option<String>,
    /// Lets the machine's other users open its socket.
    pub is_shared: bool,
    pub dashboard: Option<Dashboard>,
}

enum Tenure {
    Sole(Term),
    Elected(Box<Lease>),
}

/// A host that has opened its store and is listening.
pub struct Host {
    setup: Arc<Setup>,
    tenure: Tenure,
    local: UnixListener,
    network: Option<(TcpListener, Tls)>,
    web: Option<WebPort>,
    address: Option<String>,
    _lock: File,
}

/// Gives the address that others are told, too.
async fn listen(
    address: String,
    advertise: Option<String>,
) -> Result<(TcpListener, String), HostError> {
    let bound = async {
        let listener = TcpListener::bind(&address).await?;
        // After a fail-over, every agent connects at once.
        rustix::net::listen(&listener, 4_096)?;
        Ok((listener.local_addr()?, listener))
    };
    let (own, listener) =
        bound.await.map_err(|cause| HostError::Listen { address: address.clone(), cause })?;
    let name = match own.ip().is_unspecified() {
        true => &heddle_proto::host_name(),
        false => address.rsplit_once(':').map_or("", |(name, _)| name),
    };
    Ok((listener, advertise.unwrap_or(format!("{name}:{}", own.port()))))
}

impl Host {
    pub async fn start(home: &Path, options: Options) -> Result<Self, HostError> {
        let Options { config, policy, database, listen: address, advertise, is_shared, dashboard } =
            options;
        let _lock = lock(home)?;
        // Listening comes first, so that clients wait out a long start instead of giving up.
        let local =
            net::listen_locally(home, is_shared).map_err(|cause| HostError::folder(home, cause))?;
        let (listener, address) = match address {
            Some(address) => Some(listen(address, advertise).await?),
            None => None,
        }
        .unzip();
        let mut web = match dashboard {
            Some(dashboard) => WebPort::open(dashboard, &config.web).await?,
            None => None,
        };
        let uncertified = web.as_mut().filter(|web| web.needs_certificate());
        let holder = Holder::new(address.clone());
        let lease = database.clone().map(|url| Lease::new(url, holder.clone()));
        let location = database.map_or(Location::File(home.join(store::FILE_NAME)), |url| {
            Location::Database(url.into(), holder)
        });
        let (place, needs_authority) =
            (location.clone(), address.is_some() || lease.is_some() || uncertified.is_some());
        let prepare = move || {
            let db = place.prepare()?;
            let authority = needs_authority.then(|| Authority::of(&db)).transpose();
            authority.map(|authority| (db, authority)).map_err(|error| place.error(error))
        };
        let (db, authority) = off_thread(prepare).await??;
        let tls = authority
            .as_ref()
            .zip(address.as_ref())
            .map(|(authority, address)| authority.tls(address));
        let network = listener.zip(tls.transpose().map_err(|error| location.error(error))?);
        uncertified.zip(authority.as_ref()).map(|(web, by)| web.certify(by, home)).transpose()?;
        let dashboard = web.as_ref().map(|web| web.url(&config.web));
        let sandbox =
            Sandbox::new(config.policy).map_err(Error::from)?.caching_in(home.join("compiled"));
        let hosts = watch::Sender::new(Vec::from_iter(address.clone()));
        let (sessions, meters) = Default::default();
        let setup = Arc::new(Setup {
            config,
            policy,
            location,
            sandbox,
            authority,
            hosts,
            dashboard,
            sessions,
            meters,
        });
        let tenure = match lease {
            Some(lease) => Tenure::Elected(lease.into()),
            None => Tenure::Sole(Term::begin(&setup, Store::new(db)).await?),
        };
        Ok(Self { setup, tenure, local, network, web, address, _lock })
    }

    /// Where other machines are told to reach it.
    pub fn address(&self) -> Option<&str> {
        self.address.as_deref()
    }

    pub fn dashboard(&self) -> Option<&str> {
        self.setup.dashboard.as_deref()
    }

    /// Serves until the future is dropped. Nothing needs flushing then: all is stored already.
    pub async fn serve(self) -> HostError {
        let (role, roles) = watch::channel(Role::Starting);
        let door = Door::new(roles, Duration::from_millis(self.setup.config.node_silent_after));
        let govern = async {
            match self.tenure {
                Tenure::Elected(lease) => election::take_part(*lease, &self.setup, &role).await,
                Tenure::Sole(mut term) => {
                    role.send_replace(Role::Leading(term.gate.clone()));
                    (&mut term.ended).await.unwrap_or(Error::Stopped).into()
                }
            }
        };
        let network = OptionFuture::from(self.network.map(|port| door.serve_network(port)));
        let web = OptionFuture::from(self.web.map(|port| door.serve_web(port)));
        tokio::select! {
            error = govern => error,
            never = door.serve_local(self.local) => never,
            Some(never) = network => never,
            Some(never) = web => never,
        }
    }
}
