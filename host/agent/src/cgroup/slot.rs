//! A supervisor's own cgroup, which its tasks inherit.

use std::{
    fs::File,
    io,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use heddle_proto::{CgroupTree, KillCount};

use super::{
    CPU, DEVICES, MEMORY, NVIDIA_MAJOR, PIDS, bpf, cpu_shares, create, engine_path, limit_memory,
    remove, slot_prefix, top, write,
};

/// Earlier tasks' cached files stay charged to the cgroup, and are added to the next task's limit.
/// With more than this, it gets a new cgroup instead.
const MOST_LEFT_OVER: u64 = 8 << 20;

#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Limits {
    pub(crate) cpu_millis: u64,
    /// 0 for none.
    pub(crate) memory_mib: u64,
    pub(crate) processes: u64,
    pub(crate) denied_gpus: Vec<u32>,
}

pub(crate) struct Cgroup {
    tree: CgroupTree,
    slot: u32,
    name: String,
    limits: Limits,
    /// The file that counts kills for memory, and its count when the task started.
    kills: Option<(File, u64)>,
}

fn field(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.parse().ok())
}

fn kill_count(file: &File) -> u64 {
    let mut bytes = [0; 256];
    let length = file.read_at(&mut bytes, 0).unwrap_or(0);
    field(&String::from_utf8_lossy(&bytes[..length]), "oom_kill").unwrap_or(0)
}

pub(crate) fn has_risen(count: &KillCount) -> bool {
    File::open(&count.file).is_ok_and(|file| kill_count(&file) > count.at_start)
}

impl Cgroup {
    /// This process is in none of the node's cgroups until the first [`Self::prepare`].
    pub(crate) fn new(slot: u32) -> Self {
        let (tree, name, limits) = Default::default();
        Self { tree, slot, name, limits, kills: None }
    }

    fn folder(&self, controller: &str) -> Option<PathBuf> {
        top(&self.tree, controller).map(|hierarchy| Path::new(&hierarchy.top).join(&self.name))
    }

    fn kills_file(&self) -> &'static str {
        if self.tree.is_v2 { "memory.events" } else { "memory.oom_control" }
    }

    fn read_memory(&self, v1: &str, v2: &str) -> Option<String> {
        std::fs::read_to_string(self.folder(MEMORY)?.join(if self.tree.is_v2 { v2 } else { v1 }))
            .ok()
    }

    fn charged(&self) -> u64 {
        self.read_memory("memory.usage_in_bytes", "memory.current")
            .and_then(|text| text.trim().parse().ok())
            .unwrap_or(0)
    }

    /// Moving one thread, which is all that a supervisor has between tasks, spares v1 a slow global lock.
    fn join(&self, folder: &Path) -> io::Result<()> {
        write(folder, if self.tree.is_v2 { "cgroup.procs" } else { "tasks" }, 0)
    }

    fn renew(&mut self, tree: &CgroupTree, attempt: u64) -> io::Result<()> {
        if *tree != self.tree {
            self.leave();
        }
        let old =
            std::mem::replace(&mut self.name, format!("{}{attempt:x}", slot_prefix(self.slot)));
        (self.tree, self.limits) = (tree.clone(), Limits::default());
        for hierarchy in &tree.hierarchies {
            self.join(&create(tree, hierarchy, &self.name)?)?;
        }
        if !old.is_empty() {
            remove(tree, &slot_prefix(self.slot));
        }
        let name = self.kills_file();
        self.kills = self
            .folder(MEMORY)
            .map(|folder| File::open(folder.join(name)))
            .transpose()?
            .map(|file| (file, 0));
        Ok(())
    }

    /// Sets the limits for the next task. After an error, the supervisor must not go on.
    pub(crate) fn prepare(
        &mut self,
        tree: &CgroupTree,
        attempt: u64,
        limits: Limits,
    ) -> io::Result<()> {
        if *tree != self.tree || (limits.memory_mib > 0 && self.charged() > MOST_LEFT_OVER) {
            self.renew(tree, attempt)?;
        }
        let (old, is_v2) = (&self.limits, tree.is_v2);
        let if_changed =
            |controller, has_changed: bool| has_changed.then(|| self.folder(controller)).flatten();
        if let Some(folder) = if_changed(CPU, limits.cpu_millis != old.cpu_millis) {
            match is_v2 {
                true => write(&folder, "cpu.weight", (limits.cpu_millis / 10).clamp(1, 10_000)),
                false => write(&folder, "cpu.shares", cpu_shares(limits.cpu_millis)),
            }?;
        }
        if let Some(folder) = if_changed(MEMORY, limits.memory_mib + old.memory_mib > 0) {
            let bytes = (limits.memory_mib > 0).then(|| (limits.memory_mib << 20) + self.charged());
            limit_memory(is_v2, &folder, bytes)?;
        }
        if let Some(folder) = if_changed(PIDS, limits.processes != old.processes) {
            write(&folder, "pids.max", limits.processes.min(tree.max_processes) + 1)?;
        }
        match if_changed(DEVICES, limits.denied_gpus != old.denied_gpus) {
            Some(folder) if is_v2 => bpf::deny(&folder, NVIDIA_MAJOR, &limits.denied_gpus)?,
            Some(folder) => {
                let rule =
                    |file, minor| write(&folder, file, format!("c {NVIDIA_MAJOR}:{minor} rwm"));
                old.denied_gpus.iter().try_for_each(|minor| rule("devices.allow", minor))?;
                limits.denied_gpus.iter().try_for_each(|minor| rule("devices.deny", minor))?;
            }
            None => {}
        }
        self.limits = limits;
        Ok(())
    }

    /// Whether the kernel has killed anything here for memory since the last call.
    pub(crate) fn take_kill(&mut self) -> bool {
        let Some((file, seen)) = &mut self.kills else { return false };
        std::mem::replace(seen, kill_count(file)) < *seen
    }

    pub(crate) fn kill_count(&self) -> Option<KillCount> {
        let file = self.folder(MEMORY)?.join(self.kills_file()).to_str()?.into();
        Some(KillCount {
            file,
            at_start: self.kills.as_ref()?.1,
            limit_mib: self.limits.memory_mib,
        })
    }

    /// Whether the kernel has killed any of a container that is still running.
    pub(crate) fn has_container_kill(&self, parent: &str) -> bool {
        let place = top(&self.tree, MEMORY)
            .and_then(|top| std::fs::read_dir(top.mount.clone() + parent).ok());
        let mut files = place
            .into_iter()
            .flatten()
            .flatten()
            .flat_map(|cgroup| File::open(cgroup.path().join(self.kills_file())));
        files.any(|file| kill_count(&file) > 0)
    }

    /// What its processes hold now, without cached files.
    pub(crate) fn resident_mib(&self) -> Option<u64> {
        let stat = self.read_memory("memory.stat", "memory.stat")?;
        let own = field(&stat, if self.tree.is_v2 { "anon" } else { "rss" })?;
        Some((own + field(&stat, "shmem")?).div_ceil(1 << 20))
    }

    /// The most that has ever been charged to it, up to the task's limit.
    pub(crate) fn high_mark_mib(&self) -> Option<u64> {
        let bytes: u64 =
            self.read_memory("memory.max_usage_in_bytes", "memory.peak")?.trim().parse().ok()?;
        Some((bytes >> 20).min(self.limits.memory_mib))
    }

    /// A new place beside this cgroup, for a container.
    pub(crate) fn parent_for_container(&self, attempt: u64) -> Option<String> {
        let name = format!("{}{attempt:x}.container", slot_prefix(self.slot));
        Some(Path::new("/").join(engine_path(&self.tree)?).join(name).to_str()?.into())
    }

    /// Clears away a container's place. Says whether it was killed for memory, which some releases
    /// of Podman do not. In v1 the count of kills goes with the container, so it is judged by
    /// whether it reached its limit and then `was_killed`.
    pub(crate) fn review_container(&self, parent: &str, limit_mib: u64, was_killed: bool) -> bool {
        let read = |file| {
            let mount = &top(&self.tree, MEMORY)?.mount;
            std::fs::read_to_string(format!("{mount}{parent}/{file}")).ok()
        };
        let kills = read("memory.events").and_then(|text| field(&text, "oom_kill"));
        let peak =
            read("memory.max_usage_in_bytes").and_then(|text| text.trim().parse::<u64>().ok());
        remove(&self.tree, &slot_prefix(self.slot));
        kills > Some(0) || (was_killed && limit_mib > 0 && peak >= Some(limit_mib << 20))
    }

    fn leave(&mut self) {
        self.tree
            .hierarchies
            .iter()
            .for_each(|hierarchy| _ = self.join(Path::new(&hierarchy.origin)));
        remove(&self.tree, &slot_prefix(self.slot));
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        self.leave();
    }
}
