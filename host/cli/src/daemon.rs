//! The commands that run until they are stopped: `host`, `agent`, `up` and `relay`.

use std::{
    ffi::OsString,
    io::{self, IsTerminal},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::Stdio,
};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use heddle_client::SITE_FILE;
use heddle_core::QueueTree;
use heddle_proto::{account, route::Route, tls, token::Ticket};
use heddle_server::{Config, Dashboard, Host, Options, WEB_PORT};
use tokio::{
    process::{Child, Command},
    signal::unix::{Signal, SignalKind, signal},
};

use crate::{
    access::{self, NewTokenOptions},
    input,
    node_options::NodeOptions,
    policy, terminal,
};

/// Flags that can hold a secret, and the variables that do as well.
const SECRETS: [(&str, &str); 2] = [("--join", "HEDDLE_JOIN"), ("--store", "HEDDLE_STORE")];

/// Anybody can read a process's arguments, so it starts again with any secret in its environment.
pub(crate) fn hide_secrets() {
    let Ok(program) = std::env::current_exe() else { return };
    let (mut again, mut args) = (std::process::Command::new(program), std::env::args_os().skip(1));
    while let Some(arg) = args.next() {
        let text = arg.to_string_lossy();
        let (flag, value) = text
            .split_once('=')
            .map_or((&*text, None), |(flag, value)| (flag, Some(OsString::from(value))));
        match SECRETS.iter().find(|(secret, _)| *secret == flag) {
            Some((_, variable)) => {
                again.env(variable, value.or_else(|| args.next()).unwrap_or_default())
            }
            None => again.arg(&arg),
        };
    }
    if again.get_envs().len() > 0 {
        tracing::warn!("other users can read this command line: {}", again.exec());
    }
}

/// Ctrl-C, or a request to terminate.
pub(crate) struct Interruptions([Signal; 2]);

impl Interruptions {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self([signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?]))
    }

    pub(crate) async fn next(&mut self) {
        let [interrupt, terminate] = &mut self.0;
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    }
}

async fn until_stopped(work: impl Future<Output = Result<()>>) -> Result<()> {
    // Each connection and each supervisor takes a file, and the usual soft limit is 1,024.
    let mut files = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    files.current = files.maximum;
    let _ = rustix::process::setrlimit(rustix::process::Resource::Nofile, files);
    let mut interruptions = Interruptions::new()?;
    tokio::select! {
        result = work => return result,
        () = interruptions.next() => {}
    }
    tracing::info!("stopped; running tasks go on, and the next start collects their results");
    Ok(())
}

#[derive(Args)]
struct Tether {
    /// Exit when standard input closes, as it does when the parent dies in any way
    #[arg(long, hide = true)]
    tethered: bool,
}

impl Tether {
    fn watch(&self) {
        if self.tethered {
            std::thread::spawn(|| {
                let _ = io::copy(&mut io::stdin(), &mut io::sink());
                std::process::exit(0);
            });
        }
    }
}

/// A host or an agent that lives no longer than this process, or than the handle.
pub(crate) fn spawn_tethered(home: &Path, args: &[&str], log: Stdio) -> io::Result<Child> {
    Command::new("/proc/self/exe")
        .arg0("heddle")
        .args(args)
        .arg("--tethered")
        .env("HEDDLE_HOME", home)
        .env_remove("HEDDLE_JOIN")
        .env_remove("HEDDLE_STORE")
        .stdin(Stdio::piped())
        .stderr(log)
        .process_group(0)
        .kill_on_drop(true)
        .spawn()
}

#[derive(Args)]
struct HostOptions {
    /// A TOML file of settings [default: config.toml in HEDDLE_HOME, if it is there]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// A built-in name or a .wasm file; ignored if the last start had the same [default: the one
    /// chosen last, or fifo]
    #[arg(long)]
    policy: Option<String>,
    #[command(flatten)]
    extras: policy::Extras,
    /// Take agents and users from the network, over TLS, as at 0.0.0.0:7433
    #[arg(long, value_name = "ADDR", value_parser = tls::address)]
    listen: Option<String>,
    /// The address that tokens carry [default: --listen, with this machine's name for 0.0.0.0]
    #[arg(long, value_name = "ADDR", value_parser = tls::address, requires = "listen")]
    advertise: Option<String>,
    /// Where the dashboard and /metrics listen, or off; beyond loopback they use TLS [default:
    /// 127.0.0.1:7434, or any port if that is taken]
    #[arg(long, value_name = "ADDR", value_parser = web_address)]
    web: Option<String>,
    /// Keep the state in PostgreSQL, where standby hosts can share it [default: SQLite in HEDDLE_HOME]
    #[arg(long, value_name = "URL", env = "HEDDLE_STORE", hide_env_values = true)]
    store: Option<String>,
    /// Let this machine's other users reach the host [default: only if it runs as root]
    #[arg(long)]
    shared: bool,
}

fn web_address(text: &str) -> Result<String, String> {
    if text == "off" { Ok(text.into()) } else { tls::address_at(text, WEB_PORT) }
}

pub(crate) fn read_config(home: &Path, given: Option<PathBuf>) -> Result<Config> {
    let path = given.or(Some(home.join("config.toml")).filter(|path| path.exists()));
    let Some(path) = path else { return Ok(Config::default()) };
    let config: Config = input::read_toml(&path)?;
    QueueTree::new(config.queues()).with_context(|| path.display().to_string())?;
    let limits = &config.policy;
    let is_workable = limits.cpu_time >= 10 && limits.memory >= 4 << 20 && limits.stall >= 100;
    ensure!(
        is_workable,
        "under [policy], the least allowed is cpu-time 10ms, memory 4M and stall 100ms"
    );
    ensure!(config.node_silent_after >= 1_000, "node-silent-after must be at least 1s");
    ensure!(
        config.keep_history >= 1_000,
        "keep-history must be at least 1s; for good, write 3650d"
    );
    let [first, last] = config.gang_ports;
    ensure!((1_024..=last).contains(&first), "gang-ports must be [first, last], from 1024 up");
    Ok(config)
}

impl HostOptions {
    async fn start(self, home: &Path, json: bool) -> Result<Host> {
        let options = Options {
            policy: self.policy.map(|name| policy::request(&name, self.extras)).transpose()?,
            config: read_config(home, self.config)?,
            database: self.store.map(|url| url.parse()).transpose().map_err(anyhow::Error::msg)?,
            listen: self.listen,
            advertise: self.advertise,
            is_shared: self.shared || account::own_uid() == 0,
            dashboard: (self.web.as_deref() != Some("off"))
                .then(|| Dashboard { address: self.web, pages: heddle_web::pages() }),
        };
        let host = Host::start(home, options).await?;
        let network = host.address().map(|address| format!(", and at {address}"));
        tracing::info!(
            "the host is listening in {}{}",
            home.display(),
            network.as_deref().unwrap_or_default()
        );
        if let Ok(Route::Local(site)) = heddle_client::route()
            && site != home
        {
            tracing::warn!(
                "commands go to the host in {SITE_FILE}; for this one, set HEDDLE_HOME={}",
                home.display()
            );
        }
        if let Some(url) = host.dashboard() {
            tracing::info!("the dashboard is at {url} and `heddle web` signs you in");
        }
        // A log is no place for a secret.
        if io::stdout().is_terminal() && !json {
            tokio::spawn(welcome(home.into(), host.dashboard().is_some(), network.is_some()));
        } else if network.is_some() {
            tracing::info!("`heddle token create` makes a token for agents to join with")
        }
        Ok(host)
    }
}

async fn welcome(home: PathBuf, has_dashboard: bool, has_network: bool) -> Result<()> {
    let client = heddle_client::Client::connect(&*home).await?;
    if has_dashboard {
        let link = access::sign_in_link(&client).await?.url;
        terminal::print(format_args!(
            "\nTo open the dashboard, follow this within ten minutes:\n\n{link}\n"
        ))?;
    }
    if has_network {
        let token = NewTokenOptions::default().create(&client).await?.token;
        terminal::print(format_args!(
            "\nTo add a machine within a day, run this on it:\n\nheddle agent --join {token}\n"
        ))?;
    }
    Ok(())
}

#[derive(Args)]
struct Invitation {
    /// Join a cluster with a token from `heddle token create`; later starts need none
    #[arg(long, value_name = "TOKEN", env = "HEDDLE_JOIN", hide_env_values = true)]
    join: Option<String>,
}

impl Invitation {
    fn ticket(self) -> Result<Option<Ticket>> {
        let read = |text: String| {
            Ok(heddle_client::with_given_hosts(text.parse().context("--join or HEDDLE_JOIN")?)?)
        };
        self.join.map(read).transpose()
    }
}

#[derive(Args)]
pub(crate) struct RelayCommand {
    /// The relay's name [default: the machine's]
    #[arg(long)]
    name: Option<String>,
    #[command(flatten)]
    invitation: Invitation,
}

impl RelayCommand {
    pub(crate) async fn run(self) -> Result<()> {
        let (home, ticket) = (heddle_client::home()?, self.invitation.ticket()?);
        let name = self.name.unwrap_or_else(heddle_proto::host_name);
        until_stopped(async { match heddle_server::relay(&home, &name, ticket).await? {} }).await
    }
}

#[derive(Args)]
pub(crate) struct HostCommand {
    #[command(flatten)]
    options: HostOptions,
    #[command(flatten)]
    tether: Tether,
}

impl HostCommand {
    pub(crate) async fn run(self, json: bool) -> Result<()> {
        self.tether.watch();
        let home = heddle_client::home()?;
        until_stopped(async { Err(self.options.start(&home, json).await?.serve().await.into()) })
            .await
    }
}

#[derive(Args)]
pub(crate) struct AgentCommand {
    #[command(flatten)]
    node: NodeOptions,
    #[command(flatten)]
    invitation: Invitation,
    /// All of the node's flags at once, as `up` passes them on
    #[arg(long, hide = true, value_parser = |text: &str| serde_json::from_str::<NodeOptions>(text))]
    flags: Option<NodeOptions>,
    #[command(flatten)]
    tether: Tether,
}

impl AgentCommand {
    pub(crate) async fn run(self) -> Result<()> {
        self.tether.watch();
        let (home, node) = (heddle_client::home()?, self.flags.unwrap_or(self.node).resolve()?);
        let ticket = self.invitation.ticket()?;
        // The path is read now, while the file that it names is still this program.
        let (program, mut reloads) =
            (std::env::current_exe()?, signal(SignalKind::user_defined2())?);
        let reload = async {
            while reloads.recv().await.is_some() {
                tracing::info!("starting {} in place of this agent", program.display());
                let failure =
                    std::process::Command::new(&program).args(std::env::args_os().skip(1)).exec();
                tracing::error!("cannot start it, so this agent goes on: {failure}");
            }
        };
        until_stopped(async {
            tokio::select! {
                Err(failure) = heddle_agent::run(&home, node, ticket) => Err(failure.into()),
                () = reload => Ok(()),
            }
        })
        .await
    }
}

#[derive(Args)]
pub(crate) struct UpCommand {
    #[command(flatten)]
    node: NodeOptions,
    #[command(flatten)]
    host: HostOptions,
}

impl UpCommand {
    pub(crate) async fn run(self, json: bool) -> Result<()> {
        let (home, flags) = (heddle_client::home()?, serde_json::to_string(&self.node)?);
        self.node.resolve()?;
        until_stopped(async {
            let host = self.host.start(&home, json).await?;
            tokio::select! {
                failure = host.serve() => Err(failure.into()),
                failure = keep_agent_running(&home, &flags, json) => failure,
            }
        })
        .await
    }
}

async fn keep_agent_running(home: &Path, flags: &str, json: bool) -> Result<()> {
    let args =
        Vec::from_iter(["agent", "--flags", flags].into_iter().chain(json.then_some("--json")));
    loop {
        let mut agent = spawn_tethered(home, &args, Stdio::inherit())?;
        // Waiting would close this.
        let _tether = agent.stdin.take();
        if agent.wait().await?.code().is_some_and(|code| code != 0) {
            bail!("the agent could not run");
        }
        tracing::warn!("the agent was stopped, so it is being started again");
        tokio::time::sleep(std::time::Duration::from_millis(100)).await;
    }
}
