//! The gRPC services. A call gets here only once the gate has checked its caller's right to make it.

mod access;
mod agents;
mod asked;
mod compare;
mod files;
mod jobs;
mod logs;
mod masters;
mod policies;
mod queues;
mod reports;
mod tunnels;

use std::sync::Arc;

use heddle_proto::{
    MAX_FRAME_BYTES, MAX_MESSAGE_BYTES, MAX_REQUEST_BYTES, access_server::AccessServer,
    agents_server::AgentsServer, jobs_server::JobsServer, masters_server::MastersServer,
    members_server::MembersServer, policies_server::PoliciesServer, queues_server::QueuesServer,
    reports_server::ReportsServer, tunnels_server::TunnelsServer,
};
use tonic::{Request, Response, Status, service::Routes};

use crate::{
    Error,
    access::{Caller, Grant, OpenCall, Person},
    engine::Handle,
    store::{Readers, Sieve},
    swap::Swapper,
    term::Setup,
};

type Answer<T> = Result<Response<T>, Status>;

#[derive(Clone)]
pub(crate) struct Services {
    engine: Handle,
    readers: Readers,
    swapper: Swapper,
    outputs: logs::Requests,
    tunnels: tunnels::Requests,
    sieve: Sieve,
    comparing: Arc<tokio::sync::Mutex<()>>,
    setup: Arc<Setup>,
}

/// A person's call, with their own share of the engine and of the store.
#[derive(Clone)]
struct Call {
    by: Person,
    engine: Handle,
    readers: Readers,
}

/// The token of a caller that is not a person.
fn machine<T>(request: &Request<T>) -> Option<Arc<Grant>> {
    match request.extensions().get()? {
        Caller::Machine(grant) => Some(grant.clone()),
        Caller::Person(_) => None,
    }
}

impl Services {
    pub(crate) fn new(
        engine: Handle,
        readers: Readers,
        swapper: Swapper,
        sieve: Sieve,
        setup: Arc<Setup>,
    ) -> Self {
        Self {
            engine,
            readers,
            swapper,
            outputs: Default::default(),
            tunnels: Default::default(),
            sieve,
            comparing: Arc::default(),
            setup,
        }
    }

    fn open<T>(&self, request: Request<T>) -> Result<(Call, T), Error> {
        let (_, mut notes, message) = request.into_parts();
        let (Some(Caller::Person(by)), Some(call)) =
            (notes.remove(), notes.remove::<Arc<OpenCall>>())
        else {
            return Err(Error::Denied("this call is for users".into()));
        };
        let (engine, readers) =
            (self.engine.within(call.usage.lane), self.readers.within(call.usage.reads.clone()));
        Ok((Call { by, engine, readers }, message))
    }

    pub(crate) fn routes(self) -> Routes {
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(heddle_proto::DESCRIPTORS)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
        };
        let routes =
            Routes::new(JobsServer::new(self.clone()).max_decoding_message_size(MAX_REQUEST_BYTES))
                .add_service(
                    PoliciesServer::new(self.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES),
                )
                .add_service(
                    QueuesServer::new(self.clone()).max_decoding_message_size(MAX_REQUEST_BYTES),
                )
                .add_service(ReportsServer::new(self.clone()))
                .add_service(
                    TunnelsServer::new(self.clone()).max_decoding_message_size(MAX_FRAME_BYTES),
                )
                .add_service(AccessServer::new(self.clone()))
                .add_service(MembersServer::new(self.clone()))
                .add_service(
                    MastersServer::new(self.clone()).max_decoding_message_size(MAX_REQUEST_BYTES),
                )
                .add_service(AgentsServer::new(self).max_decoding_message_size(MAX_REQUEST_BYTES))
                .add_service(tonic_health::server::health_reporter().1);
        // The descriptors are fixed at build time, and a test reads them back.
        let routes = reflection().build_v1().into_iter().fold(routes, Routes::add_service);
        reflection().build_v1alpha().into_iter().fold(routes, Routes::add_service)
    }
}
