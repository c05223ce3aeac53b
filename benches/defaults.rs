//! Checks that the defaults that are measured keep Heddle's promises.

use std::{fs, time::Duration};

use anyhow::{Result, ensure};
use heddle_proto::{SetPolicyRequest, policy_source::Policy};

use crate::site::{AGENT, Site, in_runtime};

pub(crate) fn check() -> Result<()> {
    in_runtime(async {
        let site = Site::on_slow_disk(Duration::from_millis(20)).await?;
        // No sync for the agent's joining may still be to come.
        tokio::time::sleep(Duration::from_millis(200)).await;
        let before = site.syncs()?;
        let id = site
            .client
            .submit(site.job(&["/bin/cp", "/proc/self/cgroup", "cgroups"], 1, "none"))
            .await?
            .id;
        ensure!(site.syncs()? > before, "a job was acknowledged before a sync had ended");

        site.wait(&[id]).await?;
        let cgroups = fs::read_to_string(site.home.path().join("cgroups"))?;
        ensure!(
            cgroups != fs::read_to_string(format!("/proc/{}/cgroup", site.process(AGENT)?.pid))?,
            "tasks have no cgroups of their own; run as root, or with a delegated cgroup"
        );

        let faulty = Policy::Component(heddle_builtin::FAULTY.into());
        let settings = [("fault".into(), "loop".into())].into();
        site.client.policies().set(SetPolicyRequest { settings, ..faulty.into() }).await?;
        site.run(site.job(&["/bin/true"], 1, "none")).await?;
        let policy = site.client.policies().show(heddle_proto::Empty {}).await?.into_inner();
        ensure!(
            policy.faults.iter().any(|fault| fault.kind == "cpu-time"),
            "the sandbox did not stop a policy that loops for ever"
        );
        println!("commits are synced, tasks are in cgroups, and policies are in a sandbox");
        Ok(())
    })
}
