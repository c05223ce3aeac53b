//! Docker or Podman, through the API that they share.

use std::{path::Path, time::Duration};

use bollard::{
    API_DEFAULT_VERSION, Docker, errors::Error, models::DeviceRequest,
    query_parameters::RemoveContainerOptions,
};
use heddle_proto::{ContainerPlace, ENGINES};

const PATIENCE: Duration = Duration::from_secs(120);
const REMOVAL_TRIES: u32 = 20;
/// Earlier versions accept a request for devices, and ignore it.
const PODMAN_WITH_GPUS: [u32; 2] = [5, 4];

pub(crate) struct Engine {
    pub(super) api: Docker,
    /// Its version, if it is Podman.
    podman: Option<String>,
}

/// The sockets to try, in order.
pub(crate) fn sockets(given: Option<&str>) -> Vec<String> {
    let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
    let named = given.map(String::from).or(variable("DOCKER_HOST")).or(variable("CONTAINER_HOST"));
    let own = variable("XDG_RUNTIME_DIR").map(|folder| folder + "/podman/podman.sock");
    match named.as_deref().map(|name| name.trim_start_matches("unix://")) {
        Some("none") => Vec::new(),
        Some(socket) => {
            std::path::absolute(socket).iter().map(|path| path.display().to_string()).collect()
        }
        None => own
            .into_iter()
            .chain(["/var/run/docker.sock".into(), "/run/podman/podman.sock".into()])
            .collect(),
    }
}

pub(super) fn is_missing(error: &Error) -> bool {
    matches!(error, Error::DockerResponseServerError { status_code: 404, .. })
}

/// The engine's own words, where it had any.
pub(crate) fn cause(error: Error) -> String {
    match error {
        Error::DockerResponseServerError { message, .. }
        | Error::DockerStreamError { error: message } => message,
        other => other.to_string(),
    }
}

impl Engine {
    pub(crate) async fn connect(socket: &Path) -> Result<Self, Error> {
        let api = Docker::connect_with_unix(
            &socket.to_string_lossy(),
            PATIENCE.as_secs(),
            API_DEFAULT_VERSION,
        )?;
        let api = api.negotiate_version().await?;
        let parts = api.version().await?.components.unwrap_or_default();
        let podman =
            parts.into_iter().find(|part| part.name.starts_with("Podman")).map(|part| part.version);
        Ok(Self { api, podman })
    }

    pub(crate) fn name(&self) -> &'static str {
        ENGINES[usize::from(self.podman.is_some())]
    }

    pub(super) fn is_podman(&self) -> bool {
        self.podman.is_some()
    }

    pub(super) fn gpu_request(&self, ids: &[String]) -> Result<DeviceRequest, String> {
        let Some(version) = &self.podman else {
            let (driver, capabilities) = (Some("nvidia".into()), Some(vec![vec!["gpu".into()]]));
            return Ok(DeviceRequest {
                driver,
                device_ids: Some(ids.into()),
                capabilities,
                ..Default::default()
            });
        };
        if version.split('.').map(|part| part.parse().unwrap_or(0)).lt(PODMAN_WITH_GPUS) {
            return Err(format!(
                "Podman {version} would ignore the request for GPUs; that needs 5.4 or later"
            ));
        }
        let names = ids.iter().map(|id| format!("nvidia.com/gpu={id}")).collect();
        Ok(DeviceRequest {
            driver: Some("cdi".into()),
            device_ids: Some(names),
            ..Default::default()
        })
    }

    /// Kills it first, if need be.
    pub(super) async fn remove(&self, name: &str) -> Result<(), Error> {
        // Podman would wait for it to stop by itself.
        let _ = self.api.kill_container(name, None).await;
        let options = RemoveContainerOptions { force: true, v: true, link: false };
        let removed = self.api.remove_container(name, Some(options)).await;
        removed.or_else(|error| if is_missing(&error) { Ok(()) } else { Err(error) })
    }
}

/// For a container whose keeper has died. It blocks, and gives up if the engine stays away.
pub(crate) fn remove_orphan(place: &ContainerPlace) {
    super::mounts::unpin(&place.name);
    let remove =
        async || Engine::connect(Path::new(&place.engine)).await?.remove(&place.name).await;
    let persist = async || {
        for _ in 0..REMOVAL_TRIES {
            if remove().await.is_ok() {
                break;
            }
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    };
    // The caller may be inside a runtime of its own.
    let run = || {
        tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .map(|r| r.block_on(persist()))
    };
    std::thread::scope(|scope| _ = std::thread::Builder::new().spawn_scoped(scope, run));
}
