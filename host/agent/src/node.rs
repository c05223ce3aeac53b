//! What this node offers, and what it gives each task of that.

use std::{collections::BTreeMap, os::unix::ffi::OsStrExt, path::Path, time::Duration};

use heddle_proto::{
    Address, CgroupTree, ContainerPlace, ENGINE_LABEL, Guest, Launch, NodeSpec, Resources, Start,
    push_variable,
};
use serde_json::json;
use tokio::sync::watch;

use crate::{
    AgentError, Options, cgroup,
    container::{self, Engine},
    devices::{Devices, Found, GPU},
    folder::Folder,
    health, machine,
    processes::TAG,
    progress,
    users::Users,
};

const PROCESSES_PER_CPU: u64 = 512;
const ENGINE_PATIENCE: Duration = Duration::from_secs(10);
const ENGINE_RETRY: Duration = Duration::from_secs(10);

/// A container engine's socket and name.
type Reached = Option<(String, &'static str)>;

pub(crate) struct Node {
    pub(crate) options: Options,
    pub(crate) users: Users,
    pub(crate) cgroups: CgroupTree,
    folder: Folder,
    memory_mib: u64,
    not_enforced: BTreeMap<String, String>,
    devices: Devices,
    engine: watch::Receiver<Reached>,
    reached: watch::Sender<Reached>,
    ailment: watch::Receiver<Option<String>>,
}

async fn find_engine(sockets: &[String]) -> Result<(String, &'static str), String> {
    let mut cause = format!("there is no socket at {}", sockets.join(" or "));
    for socket in sockets.iter().filter(|socket| Path::new(socket).exists()) {
        cause =
            match tokio::time::timeout(ENGINE_PATIENCE, Engine::connect(Path::new(socket))).await {
                Ok(Ok(engine)) => return Ok((socket.clone(), engine.name())),
                Ok(Err(error)) => format!("{socket}: {}", container::cause(error)),
                Err(_) => format!("{socket} does not answer"),
            };
    }
    Err(cause)
}

async fn watch_engine(sockets: Vec<String>, reached: watch::Sender<Reached>) {
    let mut last = None;
    loop {
        let found = find_engine(&sockets).await;
        if last.replace(found.clone()).as_ref() != Some(&found) {
            match &found {
                Ok((socket, name)) => tracing::info!("containers run through {name}, at {socket}"),
                Err(cause) => tracing::info!("no containers can run here, since {cause}"),
            }
        }
        let found = found.ok();
        reached.send_if_modified(|old| std::mem::replace(old, found.clone()) != found);
        tokio::time::sleep(ENGINE_RETRY).await;
    }
}

/// A member of a gang also sees its neighbours' GPUs, if all are whole cards. With one each they are
/// in order of rank. With more, its own come first, since it will number its workers from 0.
fn visible_gpus<'g>(
    own: &[&'g Found],
    mut shared: Vec<&'g Found>,
    each: &Resources,
) -> Vec<&'g Found> {
    if shared.is_empty() || each.gpu_millis < 1_000 || shared.iter().any(|found| found.gpu.is_slice)
    {
        return own.into();
    }
    shared.sort_by_key(|found| own.len() > 1 && !own.contains(found));
    shared
}

impl Node {
    pub(crate) async fn survey(
        options: Options,
        users: Users,
        folder: Folder,
        has_tasks: bool,
    ) -> Result<Self, AgentError> {
        let (memory_mib, cap) = machine::memory_for_tasks(options.memory_mib);
        let (mut cgroups, not_enforced) =
            cgroup::probe(&folder.unique_name(), cap, options.use_cgroups);
        let devices = Devices::find(&options, &folder, has_tasks).await?;
        if options.devices.iter().any(|(name, _)| name == GPU) {
            // One hierarchy fewer for each supervisor to join.
            cgroups.hierarchies.retain(|hierarchy| hierarchy.controllers != [cgroup::DEVICES]);
        }
        let sockets = container::sockets(options.engine.as_deref());
        let (reached, engine) = watch::channel(find_engine(&sockets).await.ok());
        if !sockets.is_empty() {
            tokio::spawn(watch_engine(sockets, reached.clone()));
        }
        let ailment = health::watch(options.health.clone(), options.health_every).await;
        Ok(Self {
            ailment: ailment.map_err(AgentError::Health)?,
            options,
            users,
            cgroups,
            folder,
            memory_mib,
            not_enforced,
            devices,
            engine,
            reached,
        })
    }

    /// Waits for what it offers to change. Safe to cancel.
    pub(crate) async fn changed(&mut self) {
        tokio::select! {
            () = self.devices.changed() => {}
            Ok(()) = self.engine.changed() => {}
            Ok(()) = self.ailment.changed() => {}
        }
    }

    pub(crate) fn spec(&self) -> NodeSpec {
        let Options { name, address, rack, mut labels, cpu_millis, resources: mut other, .. } =
            self.options.clone();
        labels.extend(
            self.engine.borrow().as_ref().map(|(_, name)| (ENGINE_LABEL.into(), name.to_string())),
        );
        other
            .extend(self.devices.others.iter().map(|(name, all)| (name.clone(), all.len() as u64)));
        let cpu_millis = cpu_millis.unwrap_or_else(machine::cpu_millis);
        let (gpus, mut not_enforced) = (&self.devices.gpus, self.not_enforced.clone());
        if gpus.is_empty() {
            not_enforced.remove("gpus");
        } else if gpus.iter().any(|found| found.minor.is_none() && found.gpu.fault.is_none()) {
            not_enforced.entry("gpus".into()).or_insert("their device files are not known".into());
        }
        let capacity = Some(Resources {
            cpu_millis,
            memory_mib: self.memory_mib,
            other,
            ..Resources::default()
        });
        NodeSpec {
            name,
            rack,
            labels,
            capacity,
            gpus: gpus.iter().map(|found| found.gpu.clone()).collect(),
            not_enforced,
            address,
            users: self.users.offer(),
            version: heddle_proto::VERSION.into(),
            ailment: self.ailment.borrow().clone(),
        }
    }

    /// An engine that has died is withdrawn at once, or it would fail every task that waits.
    fn engine_socket(&self) -> Option<String> {
        let (socket, _) = self.engine.borrow().clone()?;
        let is_there = std::os::unix::net::UnixStream::connect(&socket).is_ok();
        if !is_there {
            self.reached.send_replace(None);
        }
        is_there.then_some(socket)
    }

    fn gpus(&self, positions: &[u32]) -> Result<Vec<&Found>, String> {
        let find = |&at: &u32| {
            self.devices
                .gpus
                .get(at as usize)
                .ok_or_else(|| format!("its node no longer has GPU {at}"))
        };
        positions.iter().map(find).collect()
    }

    /// CUDA numbers just the cards that it can open.
    fn cuda_name(&self, gpu: &Found, visible: &[&Found], sees_only_those: bool) -> String {
        match gpu.index.filter(|_| self.options.gpu_indices && !gpu.gpu.is_slice) {
            Some(_) if sees_only_those => {
                visible.iter().filter(|other| other.index < gpu.index).count().to_string()
            }
            Some(index) => index.to_string(),
            None => gpu.gpu.id.clone(),
        }
    }

    fn pick_addresses(
        &self,
        each: &Resources,
        taken: impl Fn(&Address) -> bool,
    ) -> Result<Vec<Address>, String> {
        let mut picked = Vec::new();
        for (resource, &count) in &each.other {
            let Some(all) = self.devices.others.get(resource) else { continue };
            let all = all
                .iter()
                .map(|address| Address { resource: resource.clone(), address: address.clone() });
            let before = picked.len();
            picked.extend(all.filter(|address| !taken(address)).take(count as usize));
            if picked.len() - before < count as usize {
                return Err(format!("its node no longer has {count} {resource} free"));
            }
        }
        Ok(picked)
    }

    /// `taken` says whether another task has the device.
    pub(crate) fn equip(
        &self,
        mut launch: Launch,
        guest: Option<Guest>,
        taken: impl Fn(&Address) -> bool,
    ) -> Result<Start, String> {
        let each = launch.resources.clone().unwrap_or_default();
        let (own, addresses) = (self.gpus(&launch.gpus)?, self.pick_addresses(&each, taken)?);
        let visible = visible_gpus(&own, self.gpus(&launch.shared_gpus)?, &each);
        let ids = |gpus: &[&Found]| Vec::from_iter(gpus.iter().map(|found| found.gpu.id.clone()));
        let place = launch.container.as_ref().map(|_| {
            let engine = self.engine_socket().ok_or("its node's container engine has gone")?;
            let name = format!("{}-{:x}", self.folder.unique_name(), launch.attempt);
            Ok::<_, String>(ContainerPlace {
                engine,
                name,
                gpus: ids(&visible),
                cgroup_parent: None,
            })
        });
        let sees_only_those = place.is_some() || !self.not_enforced.contains_key("gpus");
        let names: Vec<_> =
            visible.iter().map(|gpu| self.cuda_name(gpu, &visible, sees_only_those)).collect();

        let mut assigned =
            json!({ "cpus": each.cpu_millis as f64 / 1e3, "memory_mib": each.memory_mib });
        assigned[GPU] = json!({ "amount": each.gpu_millis as f64 / 1e3, "addresses": ids(&own) });
        for (name, amount) in &each.other {
            let own =
                addresses.iter().filter(|held| held.resource == *name).map(|held| &held.address);
            assigned[name] = json!({ "amount": amount, "addresses": Vec::from_iter(own) });
        }
        let mut environment = Vec::from(launch.environment);
        push_variable(&mut environment, "HEDDLE_RESOURCES", assigned.to_string());
        push_variable(&mut environment, "CUDA_VISIBLE_DEVICES", names.join(","));
        push_variable(&mut environment, "CUDA_DEVICE_ORDER", "PCI_BUS_ID");
        push_variable(&mut environment, TAG, self.folder.tag(launch.attempt));
        let progress = self.folder.progress.provide(launch.attempt, guest.as_ref());
        let progress =
            progress.map_err(|cause| format!("cannot make a file for its progress: {cause}"))?;
        push_variable(&mut environment, progress::VARIABLE, progress.as_os_str().as_bytes());
        launch.environment = environment.into();

        let is_denied = |minor: &u32| visible.iter().all(|gpu| gpu.minor != Some(*minor));
        Ok(Start {
            launch: Some(launch),
            cgroups: Some(self.cgroups.clone()),
            max_processes: self.options.max_processes + each.cpu_millis * PROCESSES_PER_CPU / 1_000,
            denied_gpus: self.devices.minors.iter().copied().filter(is_denied).collect(),
            addresses,
            max_log_bytes: self.options.max_log_bytes,
            place: place.transpose()?,
            guest,
            is_visit: false,
        })
    }
}
