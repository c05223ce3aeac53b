use std::sync::Arc;

use heddle_core::JobId;
use heddle_proto::{
    AllocateRequest, AllocateResponse, Allocations, ContainerIds, Empty, FinishRequest,
    RegisterRequest, Registration, StartRequest, masters_server::Masters,
};
use tonic::Request;

use super::{Answer, Services, machine};
use crate::{Error, access::OpenCall, engine::Engine};

impl Services {
    /// Runs `change` for the application whose master is calling, in its owner's lane.
    async fn for_master<M: Send + 'static, T: Send + 'static>(
        &self,
        request: Request<M>,
        change: impl FnOnce(&mut Engine, JobId, M) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let caller = machine(&request).zip(request.extensions().get::<Arc<OpenCall>>());
        let (grant, open) = caller.ok_or(Error::NotAMaster)?;
        let (engine, message) = (self.engine.within(open.usage.lane), request.into_inner());
        let call = move |engine: &mut Engine| {
            let job = engine.hear_master(&grant.sha256)?;
            change(engine, job, message)
        };
        engine.call(call).await
    }
}

#[tonic::async_trait]
impl Masters for Services {
    async fn register(&self, request: Request<RegisterRequest>) -> Answer<Registration> {
        Ok(self.for_master(request, Engine::register).await?.into())
    }

    async fn allocate(&self, request: Request<AllocateRequest>) -> Answer<AllocateResponse> {
        let answer = self.for_master(request, Engine::allocate).await?;
        Ok(answer.await.map_err(|_| Error::Stopped)?.into())
    }

    async fn start(&self, request: Request<StartRequest>) -> Answer<Allocations> {
        Ok(self.for_master(request, Engine::start_containers).await?.into())
    }

    async fn query(&self, request: Request<ContainerIds>) -> Answer<Allocations> {
        Ok(self
            .for_master(request, |engine, job, ids| engine.containers(job, &ids.ids))
            .await?
            .into())
    }

    async fn stop(&self, request: Request<ContainerIds>) -> Answer<Allocations> {
        Ok(self.for_master(request, Engine::stop_containers).await?.into())
    }

    async fn finish(&self, request: Request<FinishRequest>) -> Answer<Empty> {
        self.for_master(request, Engine::finish).await?;
        Ok(Empty {}.into())
    }
}
