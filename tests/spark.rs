//! The Spark example, with real PySpark.

use std::process::Command;

use crate::{
    authoring::{ROOT, tools},
    site::*,
};

#[test]
fn spark_runs_across_a_gang_and_each_executor_has_its_members_gpu() {
    let Some(tools) =
        tools().filter(|_| !lacks("Java", Command::new("java").arg("-version").output().is_ok()))
    else {
        return;
    };
    let mut site = Site::host("");
    for name in ["a", "b"] {
        site.start_agent(
            name,
            &format!("--cpus 1 --memory 4G --device gpu={name}0 --address 127.0.0.1"),
        );
    }
    let example = format!("{ROOT}/examples/spark");
    let mut run = site.command(&format!("run --gang --tasks 2 --memory 3G --gpus 1 --time-limit 10m -- {example}/cluster.sh {example}/count.py"));
    run.env("PATH", tools).env("SPARK_SECRET", "for-this-test");
    let counts =
        Vec::from_iter((2..10).map(|digit| format!("({digit}, {})", 100_000 / digit))).join(", ");
    assert_eq!(ok(run), format!("[{counts}]\na has GPU a0\nb has GPU b0\n"));

    let mut check = Command::new("sh");
    let linters = "ruff check --no-cache . && ruff format --no-cache --check --line-length 100 . && mypy --strict --cache-dir /dev/null .";
    check.args(["-c", &format!("({linters}) >&2")]).current_dir(example).env("PATH", tools);
    ok(check);
}
