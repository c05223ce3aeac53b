//! Tasks with an image. To its supervisor, such a task is one ordinary process, the **keeper**, which
//! has the engine run the container, passes on its output and TERM, and removes it.

mod engine;
mod mounts;
mod spec;
mod visit;

use std::{
    fs::File,
    io::{self, Write},
    os::fd::{FromRawFd, RawFd},
    path::Path,
    pin::{Pin, pin},
    process::ExitCode,
    time::Duration,
};

use bollard::{
    container::LogOutput,
    errors::Error,
    models::{ContainerState, ContainerStateStatusEnum},
    query_parameters::{
        AttachContainerOptions, CreateContainerOptions, CreateImageOptions, KillContainerOptions,
        ResizeContainerTTYOptions, StatsOptions,
    },
};
pub(crate) use engine::{Engine, cause, remove_orphan, sockets};
use heddle_proto::{Console, Launch, Report, Start, report::Exit};
use tokio::{
    io::AsyncWriteExt,
    signal::unix::{Signal, SignalKind, signal},
    time::{sleep, timeout},
};
use tokio_stream::{Stream, StreamExt};

use crate::record;

/// A keeper ends its container itself, and waits for the engine to confirm that, however long it is
/// away. Until then the task's resources are not free.
pub(crate) const EXTRA_GRACE: Duration = Duration::from_secs(365 * 86_400);
const PAUSE: Duration = Duration::from_secs(1);
const SAMPLE_EVERY: Duration = Duration::from_secs(1);
const LAST_OUTPUT_PATIENCE: Duration = Duration::from_secs(10);

/// Runs a keeper. `channel` is a socket that it has inherited, which gives the order and takes the
/// report. It fails unless the container is surely gone.
pub async fn contain(channel: RawFd) -> io::Result<ExitCode> {
    let (mut terms, warnings) =
        (signal(SignalKind::terminate())?, signal(SignalKind::user_defined1())?);
    #[expect(unsafe_code, reason = "the standard streams are the task's")]
    // SAFETY: The supervisor has passed this descriptor for this process to own.
    let mut channel = unsafe { File::from_raw_fd(channel) };
    let start: Start = record::read_frame(&mut channel)?;
    if start.is_visit {
        return visit::run(start).await.map_err(|error| io::Error::other(cause(error)));
    }
    let (launch, place) =
        (start.launch.clone().unwrap_or_default(), start.place.clone().unwrap_or_default());
    let engine = match Engine::connect(Path::new(&place.engine)).await {
        Ok(engine) => engine,
        Err(error) => {
            let exit =
                Exit::NotStarted(format!("the container engine does not answer: {}", cause(error)));
            channel.write_all(&record::frame(&Report { exit: Some(exit), ..Report::default() }))?;
            return Ok(ExitCode::SUCCESS);
        }
    };
    let keeper = Keeper { engine, name: place.name, launch };
    let pulled = tokio::select! {
        _ = terms.recv() => Err("it was stopped first".into()),
        pulled = keeper.pull() => pulled,
    };
    let started = match pulled {
        Ok(()) => keeper.start(&start).await,
        Err(cause) => Err(cause),
    };
    let report = match started {
        Ok(output) => keeper.attend(output, &mut terms, warnings).await,
        Err(cause) => Report { exit: Some(Exit::NotStarted(cause)), ..Report::default() },
    };
    channel.write_all(&record::frame(&report))?;
    mounts::unpin(&keeper.name);
    keeper.engine.remove(&keeper.name).await.map(|()| ExitCode::SUCCESS).map_err(io::Error::other)
}

type Output = Pin<Box<dyn Stream<Item = Result<LogOutput, Error>> + Send>>;

struct Keeper {
    engine: Engine,
    name: String,
    launch: Launch,
}

impl Keeper {
    async fn pull(&self) -> Result<(), String> {
        let image = self.launch.container.as_ref().map_or("", |container| &container.image);
        let failure = |error| format!("cannot get the image {image}: {}", cause(error));
        match self
            .engine
            .api
            .inspect_image(image, None::<bollard::query_parameters::InspectImageOptions>)
            .await
        {
            Err(error) if engine::is_missing(&error) => {}
            found => return found.map(drop).map_err(failure),
        }
        // With no tag, Docker would pull them all.
        let has_tag = image.rsplit('/').next().is_some_and(|last| last.contains([':', '@']));
        let from_image = Some(if has_tag { image.into() } else { format!("{image}:latest") });
        let options = CreateImageOptions { from_image, ..Default::default() };
        let steps = self.engine.api.create_image(Some(options), None, None);
        steps.map(|step| step.map(drop)).collect::<Result<(), _>>().await.map_err(failure)
    }

    /// Gives the container's output.
    async fn start(&self, start: &Start) -> Result<Output, String> {
        let (api, name) = (&self.engine.api, &*self.name);
        let body =
            spec::body(start, &self.launch, &self.engine, &api.info().await.map_err(cause)?)?;
        let wants_gpus = body.host_config.iter().any(|config| config.device_requests.is_some());
        let options = CreateContainerOptions { name: Some(name.into()), ..Default::default() };
        api.create_container(Some(options), body).await.map_err(cause)?;
        // Podman doesn't list such requests, so its version has to vouch for them.
        if wants_gpus && !self.engine.is_podman() {
            let made = api.inspect_container(name, None).await.map_err(cause)?.host_config;
            if made.and_then(|config| config.device_requests).unwrap_or_default().is_empty() {
                return Err("the container engine dropped the request for GPUs".into());
            }
        }
        let output = self.attach(self.launch.console).await.map_err(cause)?;
        match api.start_container(name, None).await {
            Err(refusal @ Error::DockerResponseServerError { .. }) => Err(cause(refusal)),
            // With no answer it may be running, so it is attended until the engine says.
            _ => Ok(output),
        }
    }

    async fn attend(&self, output: Output, terms: &mut Signal, warnings: Signal) -> Report {
        let mut report = Report::default();
        let mut problem = None;
        let resize = async |h: u16, w: u16| {
            let size = ResizeContainerTTYOptions { h: h.into(), w: w.into() };
            self.engine.api.resize_container_tty(&self.name, size).await
        };
        let ended = {
            let (mut copying, mut is_copied) =
                (pin!(self.copy_all(Some(output), &mut problem)), false);
            let ended = tokio::select! {
                ended = self.end() => ended,
                never = async { (&mut copying).await; is_copied = true; std::future::pending().await } => never,
                never = self.stop_when_told(terms) => never,
                never = self.pass_warnings(warnings) => never,
                never = visit::follow_size(&self.launch, resize) => never,
                never = self.sample(&mut report) => never,
            };
            if !is_copied && timeout(LAST_OUTPUT_PATIENCE, copying).await.is_err() {
                report.output_error = Some("the container engine did not end it".into());
            }
            ended
        };
        report.output_error = problem.or(report.output_error);
        let limit = self.launch.resources.as_ref().map_or(0, |each| each.memory_mib);
        report.exit = Some(match ended {
            Ok(ContainerState { oom_killed: Some(true), .. }) => Exit::OutOfMemory(limit),
            Ok(ContainerState { status: Some(ContainerStateStatusEnum::CREATED), .. }) => {
                Exit::NotStarted("the container engine went away while starting it".into())
            }
            Ok(ContainerState { exit_code: Some(code), .. }) => Exit::Code(code as i32),
            Ok(_) => Exit::Lost("the container engine gave no exit status".into()),
            Err(error) => {
                Exit::Lost(format!("the container engine lost track of it: {}", cause(error)))
            }
        });
        report
    }

    async fn state(&self) -> Result<ContainerState, Error> {
        Ok(self.engine.api.inspect_container(&self.name, None).await?.state.unwrap_or_default())
    }

    async fn end(&self) -> Result<ContainerState, Error> {
        loop {
            // Its answer may be an error just for a status other than 0, or for taking long.
            let _ = self.engine.api.wait_container(&self.name, None).next().await;
            match self.state().await {
                Ok(state) if state.running != Some(true) => return Ok(state),
                Err(error) if engine::is_missing(&error) => return Err(error),
                _ => sleep(PAUSE).await,
            }
        }
    }

    async fn attach(&self, console: Option<Console>) -> Result<Output, Error> {
        let options = AttachContainerOptions {
            stream: true,
            stdin: console.is_some(),
            stdout: true,
            stderr: true,
            ..Default::default()
        };
        let attached = self.engine.api.attach_container(&self.name, Some(options)).await?;
        if console.is_some() {
            visit::feed(attached.input);
        }
        Ok(attached.output)
    }

    /// An engine can be restarted under a running container, which cuts its output off.
    async fn copy_all(&self, mut output: Option<Output>, problem: &mut Option<String>) {
        loop {
            if let Some(output) = output {
                *problem = copy(output).await.err().or(problem.take());
            }
            // The output can end a moment before the container is seen to.
            let mut looks = 0;
            while looks < 20 && self.state().await.is_ok_and(|state| state.running == Some(true)) {
                looks += 1;
                sleep(PAUSE / 20).await;
            }
            if self.state().await.is_ok_and(|state| state.running != Some(true)) {
                return;
            }
            problem.get_or_insert("some came while the container engine was away".into());
            sleep(PAUSE / 10).await;
            output = self.attach(None).await.ok();
        }
    }

    async fn send(&self, signal: &str) {
        let options = KillContainerOptions { signal: signal.into() };
        // It may have ended already.
        let _ = self.engine.api.kill_container(&self.name, Some(options)).await;
    }

    async fn pass_warnings(&self, mut warnings: Signal) -> ! {
        loop {
            warnings.recv().await;
            self.send(&self.launch.warning_signal.to_string()).await;
        }
    }

    async fn stop_when_told(&self, terms: &mut Signal) -> ! {
        terms.recv().await;
        self.send("SIGTERM").await;
        // A shell on a terminal ignores TERM.
        if visit::has_terminal(&self.launch) {
            self.send("SIGHUP").await;
        }
        sleep(Duration::from_millis(self.launch.grace_ms)).await;
        loop {
            self.send("SIGKILL").await;
            sleep(PAUSE).await;
        }
    }

    async fn sample(&self, report: &mut Report) -> ! {
        loop {
            let options = StatsOptions { stream: false, one_shot: true };
            if let Some(Ok(stats)) = self.engine.api.stats(&self.name, Some(options)).next().await {
                let nanos = stats.cpu_stats.and_then(|cpu| cpu.cpu_usage?.total_usage);
                let bytes = stats.memory_stats.and_then(|memory| {
                    let parts = memory.stats.unwrap_or_default();
                    parts.get("anon").or(parts.get("rss")).copied().or(memory.usage)
                });
                report.cpu_ms = report.cpu_ms.max(nanos.map(|nanos| nanos / 1_000_000));
                report.peak_memory_mib =
                    report.peak_memory_mib.max(bytes.map(|bytes| bytes.div_ceil(1 << 20)));
            }
            sleep(SAMPLE_EVERY).await;
        }
    }
}

async fn copy(mut output: Output) -> Result<(), String> {
    let (mut stdout, mut stderr, mut outcome) = (tokio::io::stdout(), tokio::io::stderr(), Ok(()));
    while let Some(part) = output.next().await {
        let written = match part.map_err(cause)? {
            LogOutput::StdErr { message } => {
                stderr.write_all(&message).await.and(stderr.flush().await)
            }
            other => stdout.write_all(&other.into_bytes()).await.and(stdout.flush().await),
        };
        // It reads on regardless, so that a full disk doesn't stop the task.
        outcome = outcome.and(written.map_err(|error| error.to_string()));
    }
    outcome
}
