//! A master's way to its host.

use heddle_proto::{
    MASTER_HEADER, MASTER_VARIABLE, MAX_MESSAGE_BYTES,
    masters_client::MastersClient,
    route::{Link, Route},
    token::Secret,
};
use tokio::sync::OnceCell;
use tonic::{Request, Response, Status, metadata::AsciiMetadataValue};

use crate::{Error, Retry, home};

/// For a master that wants the protocol's own calls.
pub struct MasterLink {
    route: Route,
    link: OnceCell<Link>,
    credential: AsciiMetadataValue,
}

impl MasterLink {
    /// Takes the variables that an agent gives a master.
    pub fn from_environment() -> Result<Self, Error> {
        let missing = || {
            Error::Setting(
                "this program is an application master; start it with `heddle run --master`".into(),
            )
        };
        let text = std::env::var(MASTER_VARIABLE).map_err(|_| missing())?;
        let route = text.parse().map(Route::Remote).or_else(|_| home().map(Route::Local))?;
        Self::new(route, &text).ok_or_else(missing)
    }

    /// `None` if the text is no credential.
    pub fn new(route: Route, credential: &str) -> Option<Self> {
        let credential = credential.parse::<Secret>().ok()?.to_string().parse().ok()?;
        Some(Self { route, link: OnceCell::new(), credential })
    }

    /// Repeats the call for as long as the host is away.
    pub async fn call<M: Clone, T>(
        &self,
        message: &M,
        call: impl AsyncFn(&mut MastersClient<Link>, Request<M>) -> Result<Response<T>, Status>,
    ) -> Result<T, Error> {
        let mut retry = Retry::new(std::time::Duration::MAX);
        loop {
            let mut request = Request::new(message.clone());
            request.metadata_mut().insert(MASTER_HEADER, self.credential.clone());
            let answer = match self.link.get_or_try_init(|| self.route.dial()).await {
                Ok(link) => {
                    call(
                        &mut MastersClient::new(link.clone())
                            .max_decoding_message_size(MAX_MESSAGE_BYTES),
                        request,
                    )
                    .await
                }
                Err(status) => Err(status),
            };
            match answer {
                Ok(response) => return Ok(response.into_inner()),
                Err(status) => retry.after(status.into()).await?,
            }
        }
    }
}
