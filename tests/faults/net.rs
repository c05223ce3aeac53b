//! Machines on one switch, each a network namespace that lasts as long as this process does.

use std::{
    collections::BTreeMap,
    fs,
    process::{Child, Command, Stdio},
};

use crate::site::*;

pub(super) struct Net {
    holders: BTreeMap<&'static str, Child>,
    machines: Vec<&'static str>,
}

fn namespace_of(pid: impl std::fmt::Display) -> Option<std::path::PathBuf> {
    fs::read_link(format!("/proc/{pid}/ns/net")).ok()
}

impl Net {
    pub(super) fn new(machines: &[&'static str]) -> Self {
        let hold = |name: &&'static str| {
            let holder =
                Command::new("unshare").args(["-n", "cat"]).stdin(Stdio::piped()).spawn().unwrap();
            until(|| namespace_of(holder.id()) != namespace_of("self"));
            (*name, holder)
        };
        let net = Self {
            holders: machines.iter().chain(&["switch"]).map(hold).collect(),
            machines: machines.into(),
        };
        net.ip("switch", "link add name hub up type bridge");
        for machine in machines {
            net.ip(
                "switch",
                &format!(
                    "link add name to-{machine} type veth peer name eth0 netns {}",
                    net.holders[machine].id()
                ),
            );
            net.ip("switch", &format!("link set to-{machine} master hub up"));
            net.ip(machine, &format!("address add {}/24 dev eth0", net.address(machine)));
            net.ip(machine, "link set eth0 up");
        }
        net
    }

    pub(super) fn address(&self, machine: &str) -> String {
        format!("10.0.0.{}", self.machines.iter().position(|name| *name == machine).unwrap() + 1)
    }

    pub(super) fn entrance(&self, machine: &str) -> Vec<String> {
        words(&format!("nsenter -t {} -n", self.holders[machine].id()))
    }

    fn ip(&self, machine: &str, line: &str) {
        let mut ip = Command::new("ip");
        ip.args(words(line));
        ok(through(&self.entrance(machine), ip));
    }

    /// Packets from one to the others vanish without a word. Those in the other direction still arrive.
    pub(super) fn cut(&self, from: &str, to: &[&str]) {
        for other in to.iter().filter(|other| **other != from) {
            self.ip(
                from,
                &format!(
                    "neighbour replace {} lladdr 02:00:00:00:00:99 dev eth0",
                    self.address(other)
                ),
            );
        }
    }

    pub(super) fn unplug(&self, machine: &str) {
        self.ip("switch", &format!("link set to-{machine} nomaster"));
    }

    pub(super) fn mend(&self, machine: &str) {
        self.ip("switch", &format!("link set to-{machine} master hub"));
        self.ip(machine, "neighbour flush dev eth0 nud all");
    }

    /// All that has been started on the machine, and still runs.
    pub(super) fn processes(&self, machine: &str) -> Vec<u32> {
        let holder = self.holders[machine].id();
        let (own, all) = (namespace_of(holder).unwrap(), fs::read_dir("/proc").unwrap().flatten());
        let pids = all.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        pids.filter(|&pid| pid != holder && namespace_of(pid).as_ref() == Some(&own)).collect()
    }
}

impl Drop for Net {
    fn drop(&mut self) {
        self.holders.values_mut().for_each(|holder| _ = holder.kill().and_then(|()| holder.wait()));
    }
}
