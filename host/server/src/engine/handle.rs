//! How other threads give the engine work.

use std::sync::mpsc::Sender;

use tokio::sync::oneshot;

use super::{Engine, Lane};
use crate::Error;

pub(super) type Work = Box<dyn FnOnce(&mut Engine) + Send>;

pub(super) enum Input {
    Change(Lane, Work),
    Query(Lane, Work),
}

#[derive(Clone)]
pub(crate) struct Handle {
    pub(super) inputs: Sender<Input>,
    pub(super) lane: Lane,
}

impl Handle {
    pub(crate) fn within(&self, lane: Lane) -> Self {
        Self { inputs: self.inputs.clone(), lane }
    }

    pub(crate) fn send(&self, work: impl FnOnce(&mut Engine) + Send + 'static) {
        // If the engine has stopped, its term is ending.
        let _ = self.inputs.send(Input::Change(self.lane, Box::new(work)));
    }

    /// Runs `change` in a batch, and answers once that batch is on disk. If the caller has gone by
    /// its turn, it is not run. It gets in line at once, so several can be in one batch.
    pub(crate) fn call<T, F>(&self, change: F) -> impl Future<Output = Result<T, Error>> + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce(&mut Engine) -> Result<T, Error> + Send + 'static,
    {
        let (reply, answer) = oneshot::channel();
        self.send(move |engine| {
            if reply.is_closed() {
                return;
            }
            let result = change(engine);
            if let Err(Error::Store(cause)) = &result {
                engine.written(Err(cause.clone()));
            }
            engine.replies.push(Box::new(move |failure| {
                let _ = reply.send(failure.map_or(result, |cause| Err(cause.clone().into())));
            }));
        });
        async { answer.await.map_err(|_| Error::Stopped)? }
    }

    /// Runs `query` between batches, when the core holds just what is committed.
    pub(crate) async fn read<T: Send + 'static>(
        &self,
        query: impl FnOnce(&mut Engine) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let (reply, answer) = oneshot::channel();
        let work = move |engine: &mut Engine| {
            if reply.is_closed() {
                return;
            }
            let result = query(engine);
            if let Err(Error::Store(cause)) = &result
                && engine.store.is_shared()
            {
                // The connection cannot be used again.
                engine.written(Err(cause.clone()));
            }
            let _ = reply.send(result);
        };
        let _ = self.inputs.send(Input::Query(self.lane, Box::new(work)));
        answer.await.map_err(|_| Error::Stopped)?
    }
}
