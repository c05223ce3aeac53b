//! Shares a job's CPUs and GPUs between the steps that run at once.
//!
//! Each `srun` keeps a locked file that says what it has, so that is free again however it ends.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::Path,
    time::Duration,
};

use serde::{Deserialize, Serialize};

use crate::spread;

const LOOK_AGAIN: Duration = Duration::from_millis(20);

/// What a step needs.
pub(crate) struct Wish {
    /// The positions of the nodes that will do, and how many of them it takes.
    pub(crate) among: Vec<usize>,
    pub(crate) nodes: u32,
    pub(crate) tasks: u32,
    pub(crate) cpus_per_task: u32,
    pub(crate) gpus_per_task: u32,
    /// If its tasks have none of their own.
    pub(crate) gpus_per_node: u32,
}

/// What the job has on each node.
#[derive(Clone, Copy)]
pub(crate) struct Size {
    pub(crate) cpus: u32,
    pub(crate) gpus: u32,
}

/// What a step has on one node.
#[derive(Serialize, Deserialize)]
pub(crate) struct Place {
    pub(crate) node: usize,
    pub(crate) tasks: u32,
    cpus: u32,
    pub(crate) gpus: Vec<u32>,
}

impl Wish {
    /// The first nodes that have room beside what is `taken`.
    pub(crate) fn fit(&self, size: Size, taken: &[Place]) -> Option<Vec<Place>> {
        let mut nodes = self.among.iter();
        let place = |tasks: u32| {
            let cpus = tasks.checked_mul(self.cpus_per_task)?;
            let count = tasks.checked_mul(self.gpus_per_task)?.max(self.gpus_per_node) as usize;
            nodes.find_map(|&node| {
                let others = || taken.iter().filter(|other| other.node == node);
                let free =
                    (0..size.gpus).filter(|gpu| !others().any(|other| other.gpus.contains(gpu)));
                let gpus = Vec::from_iter(free.take(count));
                let free_cpus = size.cpus.saturating_sub(others().map(|other| other.cpus).sum());
                (cpus <= free_cpus && gpus.len() == count).then_some(Place {
                    node,
                    tasks,
                    cpus,
                    gpus,
                })
            })
        };
        spread(self.tasks, self.nodes).map(place).collect()
    }

    /// Waits for room, in turn with other steps. The room is its own until the file is dropped.
    pub(crate) fn book(&self, size: Size, folder: &Path) -> io::Result<(Vec<Place>, File)> {
        fs::create_dir_all(folder)?;
        let turn = File::open(folder)?;
        turn.lock()?;
        loop {
            if let Some(places) = self.fit(size, &taken(folder)?) {
                let mut own = File::create(folder.join(std::process::id().to_string()))?;
                own.lock()?;
                own.write_all(&serde_json::to_vec(&places)?)?;
                return Ok((places, own));
            }
            std::thread::sleep(LOOK_AGAIN);
        }
    }
}

fn taken(folder: &Path) -> io::Result<Vec<Place>> {
    let mut places = Vec::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        match File::open(&path)?.try_lock() {
            Ok(()) => fs::remove_file(path)?,
            Err(_) => places.extend(serde_json::from_slice::<Vec<Place>>(&fs::read(path)?)?),
        }
    }
    Ok(places)
}
