//! Accepts connections, within limits, and serves each according to the role of the moment.

use std::{
    collections::HashMap,
    fs, io,
    net::IpAddr,
    os::unix::fs::PermissionsExt,
    path::Path,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use heddle_core::Name;
use heddle_proto::socket;
use hyper::{server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt},
    net::{TcpListener, TcpStream, UnixListener},
    sync::watch,
    time::sleep,
};
use tonic::body::Body;

use super::{Request, Response, Role, WebPort, check_version, untouched};
use crate::access::Tls;

const CONNECTIONS_PER_USER: usize = 4_096;
/// From one address, until each has shown a valid token.
const STRANGERS_PER_ADDRESS: usize = 128;
const STRANGER_PATIENCE: Duration = Duration::from_secs(10);
/// For when the process is out of files.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Whom a connection counts against.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(super) enum Origin {
    Local { uid: u32 },
    Stranger(IpAddr),
    Bearer(Name),
}

type Counts = Arc<Mutex<HashMap<Origin, usize>>>;

/// One connection's place in the counts.
pub(super) struct Peer {
    counts: Counts,
    origin: Mutex<Origin>,
}

/// Returns false if there are too many already.
fn enter(counts: &Counts, origin: &Origin) -> bool {
    let most = if matches!(origin, Origin::Stranger(_)) {
        STRANGERS_PER_ADDRESS
    } else {
        CONNECTIONS_PER_USER
    };
    let mut counts = counts.lock().unwrap_or_else(PoisonError::into_inner);
    let count = counts.entry(origin.clone()).or_default();
    let has_room = *count < most;
    *count += usize::from(has_room);
    has_room
}

fn leave(counts: &Counts, origin: Origin) {
    let mut counts = counts.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(rest) = counts.remove(&origin).map(|count| count - 1).filter(|&rest| rest > 0) {
        counts.insert(origin, rest);
    }
}

impl Peer {
    pub(super) fn origin(&self) -> Origin {
        self.origin.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Call when it has shown a valid token. If its bearer has too many connections, it stays a stranger.
    pub(super) fn recognise(&self, bearer: impl FnOnce() -> Name) {
        let mut origin = self.origin.lock().unwrap_or_else(PoisonError::into_inner);
        if let Origin::Stranger(_) = *origin
            && let known = Origin::Bearer(bearer())
            && enter(&self.counts, &known)
        {
            leave(&self.counts, std::mem::replace(&mut origin, known));
        }
    }

    async fn overstays(&self) {
        sleep(STRANGER_PATIENCE).await;
        if !matches!(self.origin(), Origin::Stranger(_)) {
            std::future::pending().await
        }
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        leave(&self.counts, self.origin());
    }
}

/// With `is_shared`, every user of the machine can reach the socket, though no other file beside it.
pub(crate) fn listen_locally(home: &Path, is_shared: bool) -> io::Result<UnixListener> {
    let listener = socket::listen(home, socket::HOST_SOCKET)?;
    if is_shared {
        fs::set_permissions(home.join(socket::HOST_SOCKET), PermissionsExt::from_mode(0o666))?;
        let mode = fs::metadata(home)?.permissions().mode();
        if mode & 0o011 != 0o011 {
            fs::set_permissions(home, PermissionsExt::from_mode(mode | 0o011))?;
        }
    }
    listener.set_nonblocking(true)?;
    UnixListener::from_std(listener)
}

#[derive(Clone)]
pub(crate) struct Door {
    role: watch::Receiver<Role>,
    /// A peer that is silent for this long is cut off.
    silence: Duration,
    counts: Counts,
}

impl Door {
    pub(crate) fn new(role: watch::Receiver<Role>, silence: Duration) -> Self {
        Self { role, silence, counts: Counts::default() }
    }

    /// Runs a connection until it ends, or the role that it began under does.
    fn admit<F>(&self, origin: Origin, serve: impl FnOnce(Role, Arc<Peer>) -> F + Send + 'static)
    where
        F: Future<Output = ()> + Send,
    {
        if !enter(&self.counts, &origin) {
            return tracing::debug!("{origin:?} has too many connections");
        }
        let (peer, mut roles) = (
            Arc::new(Peer { counts: self.counts.clone(), origin: origin.into() }),
            self.role.clone(),
        );
        tokio::spawn(async move {
            let settled = roles
                .wait_for(|role| !matches!(role, Role::Starting))
                .await
                .map(|role| role.clone());
            let Ok(role) = settled else { return };
            tokio::select! {
                () = serve(role, peer.clone()) => {}
                _ = roles.changed() => {}
                () = peer.overstays() => {}
            }
        });
    }

    pub(crate) async fn serve_local(&self, listener: UnixListener) -> ! {
        loop {
            let silence = self.silence;
            match listener
                .accept()
                .await
                .and_then(|(stream, _)| Ok((stream.peer_cred()?.uid(), stream)))
            {
                Ok((uid, stream)) => self.admit(Origin::Local { uid }, move |role, peer| {
                    converse(stream, role, peer, silence)
                }),
                Err(_) => sleep(ACCEPT_PAUSE).await,
            }
        }
    }

    async fn serve_tcp<F>(
        &self,
        listener: TcpListener,
        serve: impl FnOnce(TcpStream, Role, Arc<Peer>) -> F + Clone + Send + 'static,
    ) -> !
    where
        F: Future<Output = io::Result<()>> + Send,
    {
        loop {
            let serve = serve.clone();
            match listener.accept().await {
                Ok((stream, from)) => {
                    self.admit(Origin::Stranger(from.ip()), move |role, peer| async move {
                        let _ = serve(stream, role, peer).await;
                    })
                }
                Err(_) => sleep(ACCEPT_PAUSE).await,
            }
        }
    }

    pub(crate) async fn serve_network(&self, (listener, tls): (TcpListener, Tls)) -> ! {
        let (tls, silence) = (Arc::new(tls), self.silence);
        self.serve_tcp(listener, move |stream, role, peer| {
            shake_hands(stream, tls, role, peer, silence)
        })
        .await
    }

    pub(crate) async fn serve_web(&self, WebPort { listener, site, .. }: WebPort) -> ! {
        self.serve_tcp(listener, move |stream, role, peer| site.serve(stream, role, peer)).await
    }
}

async fn shake_hands(
    stream: TcpStream,
    tls: Arc<Tls>,
    role: Role,
    peer: Arc<Peer>,
    silence: Duration,
) -> io::Result<()> {
    stream.set_nodelay(true)?;
    match role {
        Role::Leading(_) => converse(tls.leading.accept(stream).await?, role, peer, silence).await,
        Role::WithoutStore(_) => tls.without_store.accept(stream).await?.shutdown().await?,
        Role::Starting | Role::Relaying(_) => {
            tls.standing_by.accept(stream).await?.shutdown().await?
        }
    }
    Ok(())
}

async fn converse(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    role: Role,
    peer: Arc<Peer>,
    silence: Duration,
) {
    let service = service_fn(move |request: http::Request<_>| {
        let (role, peer) = (role.clone(), peer.clone());
        async move {
            Ok::<_, !>(
                answer(role, &peer, request.map(Body::new))
                    .await
                    .unwrap_or_else(tonic::Status::into_http),
            )
        }
    });
    let mut builder = http2::Builder::new(TokioExecutor::new());
    builder
        .timer(TokioTimer::new())
        .initial_stream_window_size(socket::STREAM_WINDOW)
        .initial_connection_window_size(socket::CONNECTION_WINDOW)
        .max_frame_size(socket::FRAME)
        // A relay carries many users' calls, and each user has a limit of their own.
        .max_concurrent_streams(None)
        .max_pending_accept_reset_streams(4_096)
        .keep_alive_interval(silence / 2)
        .keep_alive_timeout(silence / 2);
    let _ = builder.serve_connection(TokioIo::new(stream), service).await;
}

pub(super) async fn answer(
    role: Role,
    peer: &Peer,
    request: Request,
) -> Result<Response, tonic::Status> {
    check_version(&request)?;
    match (role, peer.origin()) {
        (Role::Leading(gate), _) => Ok(gate.admit(peer, request).await?),
        (Role::Relaying(relay), Origin::Local { uid }) => relay.forward(uid, request).await,
        (Role::WithoutStore(cause), _) => Err(untouched(format!(
            "the host cannot use its database, and does nothing until it can: {cause}"
        ))),
        _ => Err(untouched("this host is not leading".into())),
    }
}
