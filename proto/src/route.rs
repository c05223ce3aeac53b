//! The way to a host, for clients, agents and relays alike.

use std::{
    error::Error,
    fmt,
    path::{Path, PathBuf},
    time::Duration,
};

use hyper_util::rt::TokioIo;
use tonic::{
    Code, Request, Status,
    metadata::{AsciiMetadataValue, MetadataValue},
    service::{Interceptor, interceptor::InterceptedService},
    transport::{Channel, Endpoint},
};
use tower::service_fn;

use crate::{PROTOCOL, VERSION, socket, tls::Dialler, token::Ticket};

/// Its value is the caller's protocol and release, as in "1 0.1.0". A caller may leave it out.
pub const VERSION_HEADER: &str = "heddle-version";
/// Its value is a [`crate::Vouch`].
pub const VOUCH_HEADER: &str = "heddle-for-bin";
/// On an `UNAVAILABLE` answer, it means that the call surely changed nothing.
pub const UNTOUCHED_HEADER: &str = "heddle-untouched";

/// How long a host may be quiet before it is pinged, and then before it is given up.
const KEEP_ALIVE: [Duration; 2] = [Duration::from_secs(20); 2];
/// The same where a standby may have taken over.
const KEEP_ALIVE_AMONG_SEVERAL: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(2)];

/// After the connection breaks, the next call makes another, to whichever host leads by then.
pub type Link = InterceptedService<Channel, Badge>;

#[derive(Clone)]
pub enum Route {
    /// The socket of a host or a relay, in this folder.
    Local(PathBuf),
    Remote(Ticket),
}

/// What each call says about its caller.
#[derive(Clone)]
pub struct Badge {
    version: AsciiMetadataValue,
    bearer: Option<AsciiMetadataValue>,
}

impl Interceptor for Badge {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        request.metadata_mut().insert(VERSION_HEADER, self.version.clone());
        if let Some(bearer) = &self.bearer {
            request.metadata_mut().insert("authorization", bearer.clone());
        }
        Ok(request)
    }
}

impl From<&Path> for Route {
    fn from(home: &Path) -> Self {
        Self::Local(home.into())
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Local(home) => write!(f, "in {}", home.display()),
            Self::Remote(ticket) => write!(f, "at {}", ticket.cluster.hosts.join(" or ")),
        }
    }
}

fn endpoint() -> Endpoint {
    Endpoint::from_static("http://heddle")
        .initial_stream_window_size(socket::STREAM_WINDOW)
        .initial_connection_window_size(socket::CONNECTION_WINDOW)
        .max_frame_size(socket::FRAME)
}

impl Route {
    /// Fails with `UNAVAILABLE` unless a host is leading now.
    pub async fn dial(&self) -> Result<Link, Status> {
        let unreachable = |cause: &(dyn Error + 'static)| {
            let cause = root_cause(cause);
            Status::unavailable(match self {
                Self::Local(_) => format!("no host is running {self} ({cause})"),
                Self::Remote(_) => format!("cannot reach a leading host ({cause})"),
            })
        };
        let (channel, bearer) = match self.clone() {
            Self::Local(home) => {
                let connect = service_fn(move |_| {
                    let home = home.clone();
                    async move { socket::connect(&home, socket::HOST_SOCKET).await.map(TokioIo::new) }
                });
                (endpoint().connect_with_connector(connect).await, None)
            }
            Self::Remote(Ticket { secret, cluster }) => {
                let dialler = Dialler::new(&cluster)
                    .map_err(|_| Status::invalid_argument("the token is damaged"))?;
                let connect = service_fn(move |_| {
                    let dialler = dialler.clone();
                    async move { dialler.find_leader().await.map(TokioIo::new) }
                });
                let [quiet, patience] =
                    if cluster.hosts.len() > 1 { KEEP_ALIVE_AMONG_SEVERAL } else { KEEP_ALIVE };
                let endpoint =
                    endpoint().http2_keep_alive_interval(quiet).keep_alive_timeout(patience);
                (
                    endpoint.connect_with_connector(connect).await,
                    format!("Bearer {secret}").parse().ok(),
                )
            }
        };
        let version = MetadataValue::try_from(format!("{PROTOCOL} {VERSION}"))
            .map_err(|e| unreachable(&e))?;
        Ok(Link::new(channel.map_err(|error| unreachable(&error))?, Badge { version, bearer }))
    }
}

pub fn root_cause(error: &(dyn Error + 'static)) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}

/// Whether a call failed because the connection did, rather than being answered with an error.
pub fn is_disconnection(status: &Status) -> bool {
    status.source().is_some() || status.code() == Code::Unavailable
}

/// What to tell a person about a call that failed.
pub fn explain(status: &Status) -> String {
    match (status.source(), status.code()) {
        (Some(_), _) if root_cause(status).contains("close_notify") => {
            "the connection was closed".into()
        }
        (Some(_), _) => root_cause(status),
        (None, Code::Unimplemented) => {
            format!("the host is older than this Heddle, {VERSION}, and lacks that call")
        }
        (None, _) => status.message().into(),
    }
}
