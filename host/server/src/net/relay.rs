//! Passes local users' calls to the leader, and says whose each is. Login nodes and standbys do this.

use std::time::Duration;

use heddle_proto::{
    Vouch, account,
    route::{Link, VOUCH_HEADER, root_cause},
};
use prost::Message;
use tokio::{sync::watch, time::timeout};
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

/// The link to the leader, or why there is none for now.
#[derive(Clone)]
pub(crate) struct Relay(pub(crate) watch::Receiver<Result<Link, String>>);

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
        // None of the caller's own headers go on, so it cannot add its word to the relay's.
        let mut metadata = MetadataMap::new();
        metadata.insert_bin(
            VOUCH_HEADER,
            MetadataValue::from_bytes(&vouch_for(uid).await?.encode_to_vec()),
        );
        metadata.insert("content-type", MetadataValue::from_static("application/grpc"));
        metadata.insert("te", MetadataValue::from_static("trailers"));
        *request.headers_mut() = metadata.into_headers();
        let _ = timeout(PATIENCE, async { self.0.wait_for(Result::is_ok).await.map(drop) }).await;
        let link = self.0.borrow().clone().map_err(untouched)?;
        let response =
            link.oneshot(request).await.map_err(|error| Status::unavailable(root_cause(&error)))?;
        Ok(response.map(Body::new))
    }
}
