//! A host that shares its store: it leads while it has the lease, and relays to the leader otherwise.

use std::{
    collections::HashSet,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use heddle_proto::{Whereabouts, route::Route, token::Ticket};
use heddle_sandbox::{Choice, Source};
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep, timeout, timeout_at},
};

use crate::{
    Error, HostError, OpenError,
    net::{Relay, Role, Upstream},
    off_thread,
    store::{
        self, Readers,
        lease::{LEASE, Leader, Lease},
    },
    term::{Setup, Term},
};

const BEAT: Duration = Duration::from_millis(300);
const LOOK_AGAIN: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_millis(250);

/// Who leads, or why that is not known. It is `None` at first.
type Standing = Option<Result<Leader, String>>;

pub(crate) async fn take_part(
    lease: Lease,
    setup: &Arc<Setup>,
    role: &watch::Sender<Role>,
) -> HostError {
    let ((news, mut standing), resignation) = (watch::channel(None), Notify::new());
    let follow = async {
        loop {
            let now = standing.borrow_and_update().clone();
            tokio::select! {
                Err(error) = act(now, setup, role, &resignation) => return error,
                _ = standing.changed() => {}
            }
        }
    };
    tokio::select! {
        error = follow => error,
        Err(error) = contend(lease, setup, &news, &resignation) => error.into(),
    }
}

fn publish<T: PartialEq>(to: &watch::Sender<T>, new: T) {
    if *to.borrow() != new {
        to.send_replace(new);
    }
}

/// Releases the lease when the host stops, even in the middle of a renewal.
struct Held(Arc<Mutex<Lease>>);

impl Drop for Held {
    fn drop(&mut self) {
        self.0.lock().into_iter().for_each(|mut lease| lease.release());
    }
}

async fn contend(
    lease: Lease,
    setup: &Setup,
    news: &watch::Sender<Standing>,
    resignation: &Notify,
) -> Result<!, Error> {
    let held = Held(Mutex::new(lease).into());
    let (mut trusted_until, mut cause) = (Instant::now() + LEASE, None);
    loop {
        let (began, lease) = (Instant::now(), held.0.clone());
        let mut round = std::pin::pin!(off_thread(move || lease
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .contend()));
        let is_late = |cause: &Option<String>| {
            publish(news, Some(Err(cause.clone().unwrap_or("it does not answer".into()))))
        };
        let answer = match timeout_at(trusted_until, &mut round).await {
            Ok(done) => done?,
            Err(_) => {
                is_late(&cause);
                round.await?
            }
        };
        match answer {
            Ok((leader, hosts)) => {
                (trusted_until, cause) = (began + LEASE, None);
                publish(&setup.hosts, hosts);
                publish(news, Some(Ok(leader)));
            }
            Err(error) => _ = cause.get_or_insert(error.to_string()),
        }
        if Instant::now() >= trusted_until {
            is_late(&cause);
        }
        if timeout(BEAT, resignation.notified()).await.is_ok() {
            publish(news, Some(Ok(Leader::Other(None))));
            sleep(2 * LEASE).await;
            trusted_until = Instant::now() + LEASE;
        }
    }
}

/// Plays the part until it is dropped.
async fn act(
    standing: Standing,
    setup: &Arc<Setup>,
    role: &watch::Sender<Role>,
    resignation: &Notify,
) -> Result<!, HostError> {
    match standing {
        None => {}
        Some(Err(cause)) => refuse_work(cause, role),
        Some(Ok(Leader::Other(address))) => {
            stand_by(address, setup, role);
            compile_ahead(setup).await;
        }
        Some(Ok(Leader::This)) => loop {
            refuse_work(lead(setup, role, resignation).await?, role);
            sleep(RETRY).await;
        },
    }
    std::future::pending().await
}

fn refuse_work(cause: String, role: &watch::Sender<Role>) {
    tracing::error!("this host cannot use its database, and does nothing until it can: {cause}");
    role.send_replace(Role::WithoutStore(cause));
}

/// Gives the cause once the database has failed it. Each try has a new epoch, so a commit whose fate
/// was unknown is settled before anything is loaded.
async fn lead(
    setup: &Arc<Setup>,
    role: &watch::Sender<Role>,
    resignation: &Notify,
) -> Result<String, HostError> {
    role.send_replace(Role::Starting);
    let location = setup.location.clone();
    let begun =
        async { Term::begin(setup, off_thread(move || location.take_over()).await??).await };
    let mut term = match begun.await {
        Err(HostError::Store(OpenError::Unusable { cause, .. })) => return Ok(cause),
        Err(HostError::Start(cause @ (Error::Store(_) | Error::Stopped))) => {
            return Ok(cause.to_string());
        }
        other => other?,
    };
    tracing::info!("this host is leading");
    role.send_replace(Role::Leading(term.gate.clone()));
    let isolation = term.isolation();
    let watch_nodes = async {
        // The next leader does not resign in turn unless some node has reached it.
        if isolation.await.is_ok() && setup.hosts.borrow().len() > 1 {
            tracing::warn!("no node reaches this host any more, so it lets a standby try");
            resignation.notify_one();
        }
        std::future::pending().await
    };
    let ended = tokio::select! {
        ended = &mut term.ended => ended,
        never = watch_nodes => never,
    };
    match ended.unwrap_or(Error::Stopped) {
        Error::Store(cause) => {
            // The change of role ends every connection, so the last answers must go out first.
            sleep(RETRY).await;
            Ok(cause.to_string())
        }
        other => Err(other.into()),
    }
}

fn stand_by(leader: Option<String>, setup: &Setup, role: &watch::Sender<Role>) {
    let place =
        leader.as_ref().map_or("has no address that is known".into(), |at| format!("is at {at}"));
    let cause = format!("this host is a standby, and the holder of the lease {place}");
    tracing::info!("{cause}");
    let upstream = leader.zip(setup.authority.as_ref()).map(|(address, authority)| {
        let cluster =
            Whereabouts { hosts: vec![address], authority: authority.certificate.clone().into() };
        Upstream::new(Route::Remote(Ticket { secret: authority.host_secret(), cluster }))
    });
    role.send_replace(Role::Relaying(Relay(watch::channel(upstream.ok_or(cause)).1)));
}

/// Fills the cache with the policies in use, so that taking over need not wait for the compiler.
async fn compile_ahead(setup: &Setup) {
    let (readers, mut done) = (Readers::new(setup.location.clone()), HashSet::new());
    loop {
        let current = readers.read(|db| Ok(store::policies::lineage(db)?.current())).await;
        for part in current
            .iter()
            .flat_map(Choice::parts)
            .filter(|part| done.insert(part.component_sha256()))
        {
            let (sandbox, part) = (setup.sandbox.clone(), part.clone());
            let compile = move |db: &_| {
                let file = part
                    .sha256
                    .map(|sha256| store::policies::component(db, &sha256))
                    .transpose()?
                    .flatten();
                Ok(sandbox
                    .compile(file.as_deref().map_or(Source::BuiltIn(&part.name), Source::Component))
                    .map(drop)?)
            };
            // Whatever is wrong will show when it is needed.
            let _ = readers.read(compile).await;
        }
        sleep(LOOK_AGAIN).await;
    }
}
