//! Connections: taking them, telling who is on them, and passing their calls on.

mod bodies;
mod door;
mod gate;
mod relay;
mod web;

use std::sync::Arc;

pub(crate) use door::{Door, listen_locally};
pub(crate) use gate::{Gate, InSession};
use heddle_proto::{
    PROTOCOL,
    route::{UNTOUCHED_HEADER, VERSION_HEADER},
};
pub(crate) use relay::{Relay, Upstream};
use tonic::{Status, body::Body, metadata::MetadataValue};
pub(crate) use web::WebPort;
pub use web::{Api, Dashboard, WEB_PORT, WebConfig};

use crate::Error;

type Request = http::Request<Body>;
type Response = http::Response<Body>;

/// What a process does with calls for now. A change ends every connection.
#[derive(Clone)]
pub(crate) enum Role {
    /// Connections wait.
    Starting,
    Leading(Arc<Gate>),
    Relaying(Relay),
    /// With the cause.
    WithoutStore(String),
}

/// A refusal for now, of a call that changed nothing.
fn untouched(cause: String) -> Status {
    let mut status = Status::unavailable(cause);
    status.metadata_mut().insert(UNTOUCHED_HEADER, MetadataValue::from_static("1"));
    status
}

fn check_version(request: &Request) -> Result<(), Error> {
    let Some(stated) = request.headers().get(VERSION_HEADER) else { return Ok(()) };
    let (protocol, release) =
        stated.to_str().ok().and_then(|text| text.split_once(' ')).unwrap_or_default();
    match protocol.parse().unwrap_or(0) {
        PROTOCOL => Ok(()),
        other => Err(Error::Protocol(other, release.into())),
    }
}
