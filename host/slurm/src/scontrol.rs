//! The two uses of `scontrol` that scripts commonly make.

use std::{
    ffi::OsString,
    io::{self, Write},
    time::Duration,
};

use crate::variables::{list, text};

/// The agent looks each second, and the host may be restarting.
const PATIENCE: Duration = Duration::from_secs(600);

pub(crate) async fn run(arguments: Vec<OsString>) -> io::Result<i32> {
    let words = Vec::from_iter(arguments.iter().map(|word| word.to_str().unwrap_or_default()));
    let own = [
        text("SLURM_JOB_ID"),
        format!("{}_{}", text("SLURM_ARRAY_JOB_ID"), text("SLURM_ARRAY_TASK_ID")),
    ];
    match words[..] {
        ["show", "hostname" | "hostnames"] => {
            writeln!(io::stdout(), "{}", list("SLURM_JOB_NODELIST").join("\n"))?
        }
        ["show", "hostname" | "hostnames", names] if !names.contains('[') => {
            writeln!(io::stdout(), "{}", names.replace(',', "\n"))?
        }
        ["requeue", id] if own.iter().any(|own| own == id) => {
            std::fs::write(text("HEDDLE_PROGRESS"), "requeue")?;
            // Were the script to end now, that would be the job's end. This is stopped along with it.
            tokio::time::sleep(PATIENCE).await;
            return Err(io::Error::other("scontrol: the job was not requeued"));
        }
        _ => {
            return Err(io::Error::other(
                "scontrol: only `show hostnames`, and `requeue` of this very job, are supported",
            ));
        }
    }
    Ok(0)
}
