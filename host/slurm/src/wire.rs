//! Frames between the processes of one job, over TLS. Both ends show the job's own certificate.

use std::{io, sync::Arc};

use heddle_proto::{FRAME_DATA_BYTES, Frame, MAX_REQUEST_BYTES, frame::Content, tls::provider};
use prost::Message;
use rustls::{
    ClientConfig, RootCertStore, ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, PrivatePkcs8KeyDer, ServerName},
    server::WebPkiClientVerifier,
};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::TcpStream,
    sync::mpsc,
};
use tokio_rustls::{TlsAcceptor, TlsConnector};

/// How many frames of input a task may have yet to take. With a bound, no signal waits behind them.
pub(crate) const INPUT_WINDOW: usize = 8;
const NAME: &str = "heddle-job";

/// Both are DER, in hexadecimal.
#[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
pub(crate) struct Identity {
    certificate: String,
    key: String,
}

/// The other end sees it closed once all senders are dropped, and all that they sent has gone.
pub(crate) struct Wire {
    pub(crate) to: mpsc::Sender<Content>,
    pub(crate) from: mpsc::Receiver<Content>,
}

type Failure = Box<dyn std::error::Error + Send + Sync>;

impl Identity {
    pub(crate) fn new() -> io::Result<Self> {
        let own = rcgen::generate_simple_self_signed([NAME.into()]).map_err(io::Error::other)?;
        Ok(Self {
            certificate: hex::encode(own.cert.der()),
            key: hex::encode(own.signing_key.serialize_der()),
        })
    }

    fn parts(
        &self,
    ) -> Result<(RootCertStore, Vec<CertificateDer<'static>>, PrivateKeyDer<'static>), Failure>
    {
        let (mut roots, certificate) =
            (RootCertStore::empty(), CertificateDer::from(hex::decode(&self.certificate)?));
        roots.add(certificate.clone())?;
        Ok((roots, vec![certificate], PrivatePkcs8KeyDer::from(hex::decode(&self.key)?).into()))
    }

    pub(crate) fn acceptor(&self) -> io::Result<TlsAcceptor> {
        let config = || -> Result<_, Failure> {
            let (roots, chain, key) = self.parts()?;
            let clients =
                WebPkiClientVerifier::builder_with_provider(roots.into(), provider()).build()?;
            let builder = ServerConfig::builder_with_provider(provider())
                .with_safe_default_protocol_versions()?;
            Ok(builder.with_client_cert_verifier(clients).with_single_cert(chain, key)?)
        };
        Ok(Arc::new(config().map_err(io::Error::other)?).into())
    }

    pub(crate) async fn dial(&self, address: &str) -> io::Result<Wire> {
        let config = || -> Result<_, Failure> {
            let (roots, chain, key) = self.parts()?;
            let builder = ClientConfig::builder_with_provider(provider())
                .with_safe_default_protocol_versions()?;
            Ok((
                builder.with_root_certificates(roots).with_client_auth_cert(chain, key)?,
                ServerName::try_from(NAME)?,
            ))
        };
        let ((config, name), stream) =
            (config().map_err(io::Error::other)?, TcpStream::connect(address).await?);
        stream.set_nodelay(true)?;
        Ok(Wire::over(TlsConnector::from(Arc::new(config)).connect(name, stream).await?))
    }
}

impl Wire {
    pub(crate) fn over(stream: impl AsyncRead + AsyncWrite + Send + 'static) -> Self {
        let (mut reader, mut writer) = tokio::io::split(stream);
        let ((to, mut outward), (inward, from)) = (mpsc::channel::<Content>(2), mpsc::channel(2));
        tokio::spawn(async move {
            while let Some(content) = outward.recv().await {
                let bytes = Frame::from(content).encode_to_vec();
                writer
                    .write_all(&[&(bytes.len() as u32).to_be_bytes(), &bytes[..]].concat())
                    .await?;
                writer.flush().await?;
            }
            writer.shutdown().await
        });
        tokio::spawn(async move {
            // It reads to the end, since to close with anything unread could lose what was sent.
            while let Some(length) =
                reader.read_u32().await.ok().filter(|&n| n as usize <= MAX_REQUEST_BYTES)
            {
                let mut bytes = vec![0; length as usize];
                reader.read_exact(&mut bytes).await.ok()?;
                let _ = inward.send(Frame::decode(&bytes[..]).ok()?.content?).await;
            }
            Some(())
        });
        Self { to, from }
    }
}

/// Until it ends. `None` for that.
pub(crate) async fn next_chunk(from: &mut (impl AsyncRead + Unpin)) -> Option<bytes::Bytes> {
    let mut buffer = bytes::BytesMut::with_capacity(FRAME_DATA_BYTES);
    from.read_buf(&mut buffer).await.ok().filter(|&count| count > 0).map(|_| buffer.freeze())
}
