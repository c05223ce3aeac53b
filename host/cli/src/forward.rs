//! `heddle forward`.

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::{Context, Result, ensure};
use clap::Args;
use heddle_client::{Client, Error};
use heddle_proto::{Opening, account, opening::Purpose, tunnel::carry};
use tokio::net::{TcpListener, TcpStream};

use crate::{
    connect,
    interactive::Target,
    terminal::{self, plain, print, tell},
};

#[derive(Args)]
pub(crate) struct ForwardCommand {
    #[command(flatten)]
    target: Target,
    /// On the task's node
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    port: u16,
    /// The port to listen on here, or 0 for any [default: the same, or any if that is taken]
    #[arg(long, value_name = "PORT")]
    local: Option<u16>,
}

/// Every user of this machine can connect to loopback, and the kernel lists whose each socket is.
fn is_own(stream: &TcpStream) -> Result<bool> {
    let (here, there) = (stream.local_addr()?, stream.peer_addr()?);
    let is = |listed: SocketAddr, own: SocketAddr| {
        (listed.ip().to_canonical(), listed.port()) == (own.ip(), own.port())
    };
    let mut sockets =
        procfs::net::tcp()?.into_iter().chain(procfs::net::tcp6().unwrap_or_default());
    // One that has been closed is listed with no inode, as root's.
    Ok(sockets.any(|s| {
        is(s.local_address, there)
            && is(s.remote_address, here)
            && s.inode != 0
            && s.uid == account::own_uid()
    }))
}

async fn pass(client: Client, opening: Opening, stream: TcpStream) -> Result<()> {
    ensure!(is_own(&stream)?, "refused a connection that another user of this machine made");
    let tunnel = client.tunnel(opening).await?.context("the job has ended")?;
    // A browser that drops a connection is nothing to report.
    let _ = carry(stream, tunnel.to, tunnel.from).await;
    Ok(())
}

impl ForwardCommand {
    pub(crate) async fn run(self, json: bool) -> Result<()> {
        let (client, opening) =
            (connect().await?, self.target.opening(Purpose::Port(self.port.into())));
        // A refusal must come now. A server that is still starting is no error.
        match client.tunnel(opening.clone()).await {
            Err(Error::Node(cause)) => tell(format_args!("warning: {}", plain(&cause))),
            other => drop(other?),
        }
        let listener =
            match TcpListener::bind((Ipv4Addr::LOCALHOST, self.local.unwrap_or(self.port))).await {
                Err(_) if self.local.is_none() => TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await,
                other => other,
            };
        let listener = listener.context("cannot listen on that port")?;
        let address = listener.local_addr()?;
        tell(format_args!(
            "this leads to port {} beside job {}, until that ends or you press Ctrl-C",
            self.port, opening.job
        ));
        terminal::report(json, &serde_json::json!({ "address": address }), |_| print(address))?;
        let serve = async {
            loop {
                let passing = pass(client.clone(), opening.clone(), listener.accept().await?.0);
                tokio::spawn(async {
                    passing.await.map_err(|error| tell(plain(&format!("warning: {error:#}"))))
                });
            }
        };
        let job = [opening.job];
        tokio::select! {
            failure = serve => failure,
            ended = client.wait(&job) => Ok(ended.map(|_| tell("the job has ended"))?),
        }
    }
}
