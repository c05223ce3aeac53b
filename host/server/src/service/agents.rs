use heddle_proto::{
    AgentMessage, Empty, FetchRequest, FilePart, Frame, HostMessage, OutputPart,
    agents_server::Agents,
};
use tokio::sync::{mpsc, oneshot};
use tokio_stream::{StreamExt, wrappers::UnboundedReceiverStream};
use tonic::{Request, Response, Status, Streaming, codegen::BoxStream};

use super::{Answer, Services, machine};
use crate::Error;

const UNHEARD: u32 = 256;

#[tonic::async_trait]
impl Agents for Services {
    type AttachStream = BoxStream<HostMessage>;
    type TunnelStream = super::tunnels::Frames;

    async fn tunnel(&self, request: Request<Streaming<Frame>>) -> Answer<Self::TunnelStream> {
        let node = machine(&request);
        Ok(Response::new(
            self.tunnels
                .answer(node.as_ref().map(|node| &*node.name), request.into_inner())
                .await?,
        ))
    }

    async fn attach(
        &self,
        request: Request<Streaming<AgentMessage>>,
    ) -> Answer<Self::AttachStream> {
        let (identity, mut messages) = (machine(&request), request.into_inner());
        let Some(AgentMessage { hello: Some(hello), ended, .. }) = messages.message().await? else {
            return Err(Status::invalid_argument("the first message must have a hello"));
        };
        let name = hello.node.as_ref().map_or("", |node| &node.name);
        if let Some(own) = identity.as_ref().filter(|grant| grant.name != name) {
            return Err(
                Error::Denied(format!("node {} cannot speak for {name:?}", own.name)).into()
            );
        }
        let (sender, orders) = mpsc::unbounded_channel();
        let (engine, (reading, mut hung_up)) = (self.engine.clone(), oneshot::channel::<()>());
        // In a task of its own, so that an agent that vanishes now is still detached.
        let attached = tokio::spawn(async move {
            let session = engine.call(move |engine| engine.attach(hello, ended, sender)).await?;
            tokio::spawn(async move {
                let mut unheard = 0;
                loop {
                    let message = tokio::select! {
                        message = messages.message() => message,
                        // Its orders have been cut off, as when its identity is revoked.
                        _ = &mut hung_up => break,
                    };
                    let Ok(Some(message)) = message else { break };
                    engine.send(move |engine| engine.reports(session, message));
                    // An agent cannot pile up more than this ahead of the others.
                    unheard = (unheard + 1) % UNHEARD;
                    if unheard == 0 && engine.call(|_| Ok(())).await.is_err() {
                        break;
                    }
                }
                engine.send(move |engine| engine.detach(session));
            });
            Ok::<_, Error>(())
        });
        match attached.await.map_err(|_| Error::Stopped)? {
            // It has rebooted, most likely, and its old connection has yet to fall silent.
            Err(Error::NameTaken(name)) if identity.is_some() => {
                return Err(Status::unavailable(format!(
                    "another connection still speaks for {name}"
                )));
            }
            other => other?,
        }
        let orders = UnboundedReceiverStream::new(orders).map(move |order| {
            let _dropped_with_the_stream = &reading;
            order
        });
        Ok(Response::new(Box::pin(orders)))
    }

    async fn fetch(&self, request: Request<FetchRequest>) -> Answer<FilePart> {
        let node = machine(&request).map(|node| node.name.clone());
        Ok(self.fetch_part(node, request.into_inner()).await?.into())
    }

    async fn send_output(&self, request: Request<Streaming<OutputPart>>) -> Answer<Empty> {
        self.outputs
            .relay(machine(&request).as_ref().map(|node| &*node.name), request.into_inner())
            .await?;
        Ok(Empty {}.into())
    }
}
