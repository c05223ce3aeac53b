//! Checks that the defaults that are measured keep Heddle's promises.

use std::{fs, time::Duration};

use anyhow::{Result, ensure};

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

        let policy = site.client.policies().show(heddle_proto::Empty {}).await?.into_inner();
        let was_called = policy.calls.get("schedule").is_some_and(|calls| calls.calls > 0);
        ensure!(was_called && policy.memory_bytes > 0, "no policy has run in the sandbox");
        println!(
            "commits are synced, tasks are in cgroups, and {} runs in its sandbox",
            policy.name
        );
        Ok(())
    })
}
