//! Passes local users' calls to the leader, and says whose each is. Login nodes and standbys do this.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use heddle_proto::{
    MASTER_HEADER, Vouch, account,
    route::{Link, Route, VOUCH_HEADER, root_cause},
};
use prost::Message;
use tokio::{
    sync::{OnceCell, watch},
    time::timeout,
};
use tonic::{
    Status,
    body::Body,
    metadata::{MetadataMap, MetadataValue},
};
use tower::ServiceExt;

use super::{Request, Response, untouched};
use crate::Error;

/// Longer than a fail-over.
const PATIENCE: Duration = Duration::from_secs(6);

/// The way to the leader. Each user has a connection of their own, so that streams which one of them
/// leaves unread cannot fill the others' window.
pub(crate) struct Upstream {
    route: Route,
    links: Mutex<HashMap<u32, Arc<OnceCell<Link>>>>,
}

impl Upstream {
    pub(crate) fn new(route: Route) -> Arc<Self> {
        Self { route, links: Mutex::default() }.into()
    }

    async fn link(&self, uid: u32) -> Result<Link, Status> {
        let link = self
            .links
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .entry(uid)
            .or_default()
            .clone();
        link.get_or_try_init(|| self.route.dial()).await.cloned()
    }
}

/// The error says why there is no way for now.
#[derive(Clone)]
pub(crate) struct Relay(pub(crate) watch::Receiver<Result<Arc<Upstream>, String>>);

pub(super) async fn vouch_for(uid: u32) -> Result<Vouch, Error> {
    let account = account::of(uid).await.map_err(Error::Accounts)?;
    let is_operator = uid == 0 || uid == account::own_uid();
    Ok(Vouch { user: account.name.clone(), groups: account.groups.clone(), is_operator })
}

impl Relay {
    pub(super) async fn forward(
        mut self,
        uid: u32,
        mut request: Request,
    ) -> Result<Response, Status> {
        // Of the caller's own headers, only a master's goes on, so it cannot add its word to the relay's.
        let mut metadata = MetadataMap::new();
        metadata.insert_bin(
            VOUCH_HEADER,
            MetadataValue::from_bytes(&vouch_for(uid).await?.encode_to_vec()),
        );
        metadata.insert("content-type", MetadataValue::from_static("application/grpc"));
        metadata.insert("te", MetadataValue::from_static("trailers"));
        let master = request.headers_mut().remove(MASTER_HEADER);
        *request.headers_mut() = metadata.into_headers();
        master.map(|credential| request.headers_mut().insert(MASTER_HEADER, credential));
        let _ = timeout(PATIENCE, async { self.0.wait_for(Result::is_ok).await.map(drop) }).await;
        let upstream = self.0.borrow().clone().map_err(untouched)?;
        let link = upstream.link(uid).await?;
        let response =
            link.oneshot(request).await.map_err(|error| Status::unavailable(root_cause(&error)))?;
        Ok(response.map(Body::new))
    }
}
