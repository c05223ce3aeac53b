//! The dashboard's port. Its pages know the cluster only through [`Api`], so the gate sees their every call.

use std::{
    fs, io,
    path::{Path, PathBuf},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use http::{HeaderValue, header::AUTHORIZATION};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream},
};
use tokio_rustls::TlsAcceptor;
use tower::ServiceExt;

use super::{
    Request, Response, Role,
    door::{Peer, answer},
    gate::FromBrowser,
};
use crate::{
    HostError,
    access::{Authority, server_config},
};

pub const WEB_PORT: u16 = 7434;
/// In the home folder, for Prometheus to check the host by.
const AUTHORITY_FILE: &str = "authority.pem";

#[derive(Debug, Clone, Default, serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct WebConfig {
    /// What sign-in links begin with.
    url: Option<String>,
    certificate: Option<PathBuf>,
    key: Option<PathBuf>,
}

pub struct Dashboard {
    /// `NAME:PORT`. Without it, loopback: the usual port, or any if that is taken.
    pub address: Option<String>,
    /// Each request has an [`Api`] among its extensions.
    pub pages: axum::Router,
}

/// The host's gRPC services, as the sender of one request may call them.
#[derive(Clone)]
pub struct Api {
    role: Role,
    peer: Arc<Peer>,
    authorization: Option<HeaderValue>,
}

impl tower::Service<Request> for Api {
    type Response = Response;
    type Error = !;
    type Future = Pin<Box<dyn Future<Output = Result<Response, !>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), !>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut request: Request) -> Self::Future {
        let Self { role, peer, authorization } = self.clone();
        request.extensions_mut().insert(FromBrowser);
        request.headers_mut().extend(authorization.map(|value| (AUTHORIZATION, value)));
        Box::pin(async move {
            Ok(answer(role, &peer, request).await.unwrap_or_else(tonic::Status::into_http))
        })
    }
}

#[derive(Clone)]
pub(crate) struct Site {
    tls: Option<TlsAcceptor>,
    pages: axum::Router,
}

/// A dashboard that is listening, and may still need a certificate.
pub(crate) struct WebPort {
    pub(crate) listener: TcpListener,
    pub(crate) site: Site,
    /// `NAME:PORT`, as others reach it.
    address: String,
    is_loopback: bool,
}

fn own_certificate(config: &WebConfig) -> Result<Option<TlsAcceptor>, String> {
    let (certificate, key) = match (&config.certificate, &config.key) {
        (None, None) => return Ok(None),
        (Some(certificate), Some(key)) => (certificate, key),
        _ => return Err("give both `certificate` and `key`".into()),
    };
    let unreadable =
        |path: &Path, cause| format!("{} is not a PEM file of its kind: {cause}", path.display());
    let chain = CertificateDer::pem_file_iter(certificate).and_then(Iterator::collect);
    let chain = chain.map_err(|cause| unreadable(certificate, cause))?;
    let key = PrivateKeyDer::from_pem_file(key).map_err(|cause| unreadable(key, cause))?;
    Ok(Some(Arc::new(server_config(chain, key).map_err(|cause| cause.to_string())?).into()))
}

impl WebPort {
    /// `None` if no address was asked for and loopback is down: jobs run without a dashboard.
    pub(crate) async fn open(
        Dashboard { address, pages }: Dashboard,
        config: &WebConfig,
    ) -> Result<Option<Self>, HostError> {
        let tls = own_certificate(config).map_err(HostError::Web)?;
        if config
            .url
            .as_ref()
            .is_some_and(|url| !url.starts_with("https://") && !url.starts_with("http://"))
        {
            return Err(HostError::Web("`url` must begin with https:// or http://".into()));
        }
        let (listener, address) = match address {
            Some(address) => crate::listen(address, None).await?,
            None => match crate::listen(format!("127.0.0.1:{WEB_PORT}"), None).await {
                Ok(usual) => usual,
                Err(_) => match crate::listen("127.0.0.1:0".into(), None).await {
                    Ok(any) => any,
                    Err(error) => {
                        tracing::warn!(%error, "going without a dashboard");
                        return Ok(None);
                    }
                },
            },
        };
        let is_loopback = listener.local_addr().is_ok_and(|own| own.ip().is_loopback());
        Ok(Some(Self { listener, site: Site { tls, pages }, address, is_loopback }))
    }

    pub(crate) fn needs_certificate(&self) -> bool {
        self.site.tls.is_none() && !self.is_loopback
    }

    pub(crate) fn certify(&mut self, authority: &Authority, home: &Path) -> Result<(), HostError> {
        let config =
            authority.issue(&self.address).map_err(|cause| HostError::Web(cause.to_string()))?;
        self.site.tls = Some(Arc::new(config).into());
        let text = pem::encode(&pem::Pem::new("CERTIFICATE", &*authority.certificate));
        fs::write(home.join(AUTHORITY_FILE), text).map_err(|cause| HostError::folder(home, cause))
    }

    pub(crate) fn url(&self, config: &WebConfig) -> String {
        let scheme = if self.site.tls.is_some() { "https" } else { "http" };
        let given = config.url.as_ref().map(|url| url.trim_end_matches('/').into());
        given.unwrap_or(format!("{scheme}://{}", self.address)) + "/"
    }
}

impl Site {
    pub(super) async fn serve(
        self,
        stream: TcpStream,
        role: Role,
        peer: Arc<Peer>,
    ) -> io::Result<()> {
        stream.set_nodelay(true)?;
        match &self.tls {
            Some(tls) => self.converse(tls.accept(stream).await?, role, peer).await,
            None => self.converse(stream, role, peer).await,
        }
        Ok(())
    }

    async fn converse(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send,
        role: Role,
        peer: Arc<Peer>,
    ) {
        let pages = self.pages.clone();
        let service = service_fn(move |mut request: http::Request<_>| {
            let authorization = request.headers().get(AUTHORIZATION).cloned();
            request.extensions_mut().insert(Api {
                role: role.clone(),
                peer: peer.clone(),
                authorization,
            });
            pages.clone().oneshot(request)
        });
        let mut builder = http1::Builder::new();
        let _ =
            builder.timer(TokioTimer::new()).serve_connection(TokioIo::new(stream), service).await;
    }
}
