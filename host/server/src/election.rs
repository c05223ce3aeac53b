//! A host that shares its store: it leads while it has the lease, and relays to the leader otherwise.

use std::{convert::Infallible, sync::Arc, time::Duration};

use heddle_proto::{Whereabouts, route::Route, token::Ticket};
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout_at},
};

use crate::{
    Error, HostError, OpenError,
    net::{Relay, Role},
    off_thread,
    store::lease::{LEASE, Leader, Lease},
    term::{Setup, Term},
};

const BEAT: Duration = Duration::from_millis(300);
const RETRY: Duration = Duration::from_millis(250);

/// Who leads, or why that is not known. It is `None` at first.
type Standing = Option<Result<Leader, String>>;

pub(crate) async fn take_part(
    lease: Lease,
    setup: &Arc<Setup>,
    role: &watch::Sender<Role>,
) -> HostError {
    let (news, mut standing) = watch::channel(None);
    let follow = async {
        loop {
            let now = standing.borrow_and_update().clone();
            tokio::select! {
                Err(error) = act(now, setup, role) => return error,
                _ = standing.changed() => {}
            }
        }
    };
    tokio::select! {
        error = follow => error,
        Err(error) = contend(lease, setup, &news) => error.into(),
    }
}

fn publish<T: PartialEq>(to: &watch::Sender<T>, new: T) {
    if *to.borrow() != new {
        to.send_replace(new);
    }
}

async fn contend(
    mut lease: Lease,
    setup: &Setup,
    news: &watch::Sender<Standing>,
) -> Result<Infallible, Error> {
    let (mut trusted_until, mut cause) = (Instant::now() + LEASE, None);
    loop {
        let began = Instant::now();
        let mut round = std::pin::pin!(off_thread(move || (lease.contend(), lease)));
        let is_late = |cause: &Option<String>| {
            publish(news, Some(Err(cause.clone().unwrap_or("it does not answer".into()))))
        };
        let answer;
        (answer, lease) = match timeout_at(trusted_until, &mut round).await {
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
        sleep(BEAT).await;
    }
}

/// Plays the part until it is dropped.
async fn act(
    standing: Standing,
    setup: &Arc<Setup>,
    role: &watch::Sender<Role>,
) -> Result<Infallible, HostError> {
    match standing {
        None => {}
        Some(Err(cause)) => refuse_work(cause, role),
        Some(Ok(Leader::Other(address))) => stand_by(address, setup, role).await,
        Some(Ok(Leader::This)) => loop {
            refuse_work(lead(setup, role).await?, role);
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
async fn lead(setup: &Arc<Setup>, role: &watch::Sender<Role>) -> Result<String, HostError> {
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
    match (&mut term.ended).await.unwrap_or(Error::Stopped) {
        Error::Store(cause) => {
            // The change of role ends every connection, so the last answers must go out first.
            sleep(RETRY).await;
            Ok(cause.to_string())
        }
        other => Err(other.into()),
    }
}

async fn stand_by(leader: Option<String>, setup: &Setup, role: &watch::Sender<Role>) {
    let place =
        leader.as_ref().map_or("does not listen on the network".into(), |at| format!("is at {at}"));
    let cause = format!("this host is a standby, and the leader {place}");
    tracing::info!("{cause}");
    let (upstream, link) = watch::channel(Err(cause));
    role.send_replace(Role::Relaying(Relay(link)));
    if let Some((address, authority)) = leader.zip(setup.authority.as_ref()) {
        let cluster =
            Whereabouts { hosts: vec![address], authority: authority.certificate.clone().into() };
        let route = Route::Remote(Ticket { secret: authority.host_secret(), cluster });
        while upstream.borrow().is_err() {
            let link = route.dial().await.map_err(|status| status.message().into());
            upstream.send_modify(|old| *old = link);
            sleep(RETRY).await;
        }
    }
}
