//! What the engine is asked to make for a task.

use std::collections::BTreeMap;

use bollard::models::{
    ContainerCreateBody, HostConfig, HostConfigLogConfig, SystemInfo, SystemInfoCgroupDriverEnum,
};
use heddle_proto::{Guest, Launch, Start, variables};
use rustix::process;

use super::{engine::Engine, mounts};
use crate::{
    cgroup, machine,
    processes::{TAG, memory_kill_rank},
    progress,
};

pub(super) fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

pub(super) fn body(
    start: &Start,
    launch: &Launch,
    engine: &Engine,
    about: &SystemInfo,
) -> Result<ContainerCreateBody, String> {
    let gpus = start.place.as_ref().map_or(&[][..], |place| &place.gpus);
    let mut environment: BTreeMap<_, _> =
        variables(&launch.environment).map(|(k, v)| (text(k), text(v))).collect();
    environment.remove(TAG);
    // CUDA's images ask for every GPU.
    let visible =
        if gpus.is_empty() || engine.is_podman() { "void".into() } else { gpus.join(",") };
    environment.insert("NVIDIA_VISIBLE_DEVICES".into(), visible);

    let is_rootless =
        about.security_options.iter().flatten().any(|option| option.contains("rootless"));
    let is_cgroupfs = about.cgroup_driver == Some(SystemInfoCgroupDriverEnum::CGROUPFS);
    let Guest { uid, gid, groups } = match start.guest.clone() {
        Some(_) if is_rootless => {
            return Err("a rootless engine cannot run another user's container".into());
        }
        Some(guest) => guest,
        // A rootless engine maps its own user to root.
        None if is_rootless => Guest::default(),
        None => {
            let groups = process::getgroups()
                .unwrap_or_default()
                .iter()
                .map(|group| group.as_raw())
                .collect();
            Guest { uid: process::getuid().as_raw(), gid: process::getgid().as_raw(), groups }
        }
    };
    let name = start.place.as_ref().map_or("", |place| &place.name);
    let each = launch.resources.clone().unwrap_or_default();
    let memory = (each.memory_mib > 0).then_some((each.memory_mib << 20) as i64);
    let shares_memory = launch.shared_gpus.len() > launch.gpus.len();
    let host_config = HostConfig {
        mounts: Some(mounts::all(
            launch,
            environment.get(progress::VARIABLE),
            start.guest.as_ref(),
            name,
        )?),
        device_requests: (!gpus.is_empty())
            .then(|| engine.gpu_request(gpus).map(|r| vec![r]))
            .transpose()?,
        cpu_shares: Some(cgroup::cpu_shares(each.cpu_millis) as i64),
        memory,
        memory_swap: memory,
        pids_limit: Some(start.max_processes as i64),
        oom_score_adj: Some(memory_kill_rank(each.memory_mib).into()),
        cgroup_parent: start
            .place
            .as_ref()
            .and_then(|place| place.cgroup_parent.clone())
            .filter(|_| is_cgroupfs),
        // What is written there counts against its memory anyway.
        shm_size: (!shares_memory).then(|| memory.unwrap_or((machine::memory_mib() << 19) as i64)),
        // NCCL passes data between the members on a node through shared memory.
        ipc_mode: shares_memory.then(|| "host".into()),
        network_mode: Some("host".into()),
        // A first process ignores TERM unless it has a handler.
        init: Some(true),
        cap_drop: Some(vec!["ALL".into()]),
        security_opt: Some(vec!["no-new-privileges".into()]),
        group_add: Some(groups.iter().map(u32::to_string).collect()),
        log_config: Some(HostConfigLogConfig { typ: Some("none".into()), config: None }),
        ..HostConfig::default()
    };
    Ok(ContainerCreateBody {
        image: launch.container.as_ref().map(|container| container.image.clone()),
        entrypoint: Some(launch.argv.iter().map(|word| text(word)).collect()),
        env: Some(environment.iter().map(|(key, value)| format!("{key}={value}")).collect()),
        working_dir: Some(text(&launch.cwd)),
        user: Some(format!("{uid}:{gid}")),
        attach_stdin: launch.console.map(|_| true),
        open_stdin: launch.console.map(|_| true),
        stdin_once: launch.console.map(|_| true),
        tty: launch.console.map(|console| console.terminal.is_some()),
        attach_stdout: Some(true),
        attach_stderr: Some(true),
        host_config: Some(host_config),
        ..ContainerCreateBody::default()
    })
}
