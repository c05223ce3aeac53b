use heddle_core::QueueTree;
use heddle_proto::{Empty, QueueChanges, QueueFile, QueueList, queues_server::Queues};
use tonic::Request;

use super::{Answer, Services};
use crate::{Error, off_thread, queue_toml};

fn read_tree(toml: &str) -> Result<QueueTree, Error> {
    let file: heddle_core::QueueFile =
        toml::from_str(toml).map_err(|cause| Error::Invalid(cause.to_string()))?;
    // An empty file is likelier to be a slip than a wish to drop every restriction.
    if file.queue.is_empty() {
        return Err(Error::Invalid("the file has no [[queue]], so nothing changed".into()));
    }
    Ok(QueueTree::new(file)?)
}

#[tonic::async_trait]
impl Queues for Services {
    async fn list(&self, request: Request<Empty>) -> Answer<QueueList> {
        Ok(QueueList {
            queues: self.open(request)?.0.engine.read(|engine| Ok(engine.queues())).await?,
        }
        .into())
    }

    async fn apply(&self, request: Request<QueueFile>) -> Answer<QueueChanges> {
        let (call, file) = self.open(request)?;
        let tree = off_thread(move || read_tree(&file.toml)).await??;
        Ok(call.engine.call(move |engine| engine.apply_queues(tree, call.by.name())).await?.into())
    }

    async fn export(&self, request: Request<Empty>) -> Answer<QueueFile> {
        let file = self.open(request)?.0.engine.read(|engine| Ok(engine.queue_file())).await?;
        let mut toml = queue_toml(&file).map_err(|cause| Error::Invalid(cause.to_string()))?;
        // `apply` takes an empty file for a mistake.
        if toml.is_empty() {
            toml = "[[queue]]\nname = \"default\"\n".into();
        }
        Ok(QueueFile { toml }.into())
    }
}
