//! Batch scripts, in the styles that clusters' guides teach.

use serde_json::json;

use crate::site::*;

const SERIAL: &str = r#"#!/bin/bash -l
##SBATCH --exclusive
# A comment, and then a blank line.

#SBATCH --job-name="my job"      # with a remark
#SBATCH -p gpu
#SBATCH --time=1-02:03
#SBATCH --nodes=1 --ntasks 1
#SBATCH -c 3
#SBATCH --mem-per-cpu=100
#SBATCH --gres=gpu:a100:2
#SBATCH -A proj7
#SBATCH --mail-type=END,FAIL
#SBATCH --mail-user=someone@example.org
#SBATCH --output=logs/%x-%j.out
#SBATCH --error=logs/%j.err
echo "$SLURM_JOB_ID $SLURM_JOB_NAME $SLURM_JOB_PARTITION $SLURM_CPUS_PER_TASK $SLURM_MEM_PER_NODE $SLURM_GPUS_ON_NODE"
echo "$SLURM_JOB_NODELIST $SLURM_NTASKS $SLURM_JOB_ACCOUNT $*"
[ "$SLURM_SUBMIT_DIR" = "$PWD" ] && echo here >&2
#SBATCH --time=5
"#;

fn two_nodes() -> Site {
    let mut site = Site::host("");
    for (name, address) in [("a", "127.0.0.2"), ("b", "127.0.0.3")] {
        site.start_agent(
            name,
            &format!("--cpus 2 --device gpu={name}0,{name}1 --address {address}"),
        );
    }
    site
}

fn submit(site: &Site, flags: &str, script: &str) -> u64 {
    site.write("job.sh", script);
    site.ok(&format!("submit {flags} job.sh")).trim().parse().unwrap()
}

#[test]
fn a_script_is_stored_as_it_was_and_gets_what_its_directives_ask_for() {
    let mut site = Site::host("queue = [{ name = 'gpu' }]");
    site.write("job.sh", SERIAL);
    let id: u64 = site.ok("submit job.sh first --second").trim().parse().unwrap();
    site.write("job.sh", "#!/bin/sh\nexit 1");
    site.start_agent("a", "--cpus 4 --gpus 2 --gpu-model 'NVIDIA A100'");
    site.ok(&format!("wait {id}"));
    assert_eq!(site.read("logs/my job-1.out"), "1 my job gpu 3 300 2\na 1 proj7 first --second\n");
    assert_eq!(site.read("logs/1.err"), "here\n");
    let job = site.show(id);
    assert_eq!(
        [&job["stages"][0]["time_limit_ms"], &job["labels"]],
        [&json!(93_780_000), &json!({ "account": "proj7" })]
    );

    let utf16 = Vec::from_iter(
        [0xfeff].into_iter().chain(SERIAL.encode_utf16()).flat_map(u16::to_le_bytes),
    );
    let latin1 = [SERIAL.as_bytes(), b"# caf\xe9"].concat();
    for (id, bytes) in (2..).zip([
        format!("\u{feff}\n{}", SERIAL.replace('\n', "\r\n")).into_bytes(),
        utf16,
        latin1,
    ]) {
        site.write("saved.sh", bytes);
        let said = text(&site.output("submit --cpus 2 --name x saved.sh").stderr);
        assert!(said.contains("no mail is sent") && said.contains("follows a command"), "{said}");
        site.ok(&format!("wait {id}"));
        assert!(
            site.read(&format!("logs/x-{id}.out")).starts_with(&format!("{id} x gpu 2 300 2\n"))
        );
    }
}

#[test]
fn what_would_change_the_result_is_refused_by_name() {
    let site = Site::host("");
    let cases = [
        ("--exclusive", "line 2: --exclusive is not supported"),
        ("-C skylake", "-C is not supported"),
        ("--exclude=n1", "--exclude is not supported"),
        ("--mem=0", "all of a node's memory"),
        ("--time=1h", "--time"),
        ("--dependency=singleton", "singleton is not supported"),
        ("--dependency=afterok:$first", "expands no variable"),
        ("-p a,b", "--partition"),
        ("-N 2 --gpus=3", "--gpus must be the same"),
        ("-N 2 --array=1-3", "array"),
        ("--gres=gpu:1 --gpus-per-node=2", "different GPUs"),
        ("--mem=1G\n#SBATCH --mem-per-cpu=1G", "--mem"),
        ("–-time=5", "typographic"),
        ("--time = 5", "--time must have no space"),
        ("--mem= 5G", "--mem= must have no space"),
        ("-n 1\n  #SBATCH -t 5", "line 3: Slurm would ignore"),
        ("-o %q.out", "placeholder"),
    ];
    for (directive, cause) in cases {
        site.write("job.sh", format!("#!/bin/sh\n#SBATCH {directive}\ntrue"));
        site.fails("submit job.sh", cause);
    }
    site.write("job.sh", "#SBATCH -t 5\ntrue");
    site.fails("submit job.sh", "must begin with a line such as #!");
    assert_eq!(site.json("jobs --all"), json!([]));
}

#[test]
fn an_array_has_its_variables_and_files_and_can_wait_for_another_job() {
    let site = Site::new("", 2);
    let first = site.submit("", &format!("{GATE}; false"));
    let body = "echo $SLURM_ARRAY_JOB_ID $SLURM_ARRAY_TASK_{ID,COUNT,MIN,MAX,STEP} $SLURM_JOB_ID ${MINE}-${CARGO_PKG_NAME}";
    let body = body.replace(
        "$SLURM_ARRAY_TASK_{ID,COUNT,MIN,MAX,STEP}",
        &["ID", "COUNT", "MIN", "MAX", "STEP"].map(|n| format!("$SLURM_ARRAY_TASK_{n}")).join(" "),
    );
    let id = submit(
        &site,
        "",
        &format!(
            "#!/bin/bash\n#SBATCH --array=2-8:3%1\n#SBATCH -d afternotok:{first}\n#SBATCH --export=MINE=x\n#SBATCH --begin=now+1\n{body}"
        ),
    );
    site.release();
    site.ok(&format!("wait {id}"));
    assert_eq!(site.read("slurm-2_5.out"), "2 5 3 2 8 3 20000005 x-\n");
    let id = submit(&site, "--array 7,8", "#!/bin/sh\n#SBATCH -o %j.out\necho $SLURM_JOB_ID");
    site.ok(&format!("wait {id}"));
    assert_eq!(site.read("30000008.out"), "30000008\n");
}

#[test]
fn a_script_of_two_nodes_runs_once_and_its_srun_needs_no_host() {
    let mut site = two_nodes();
    let script = format!(
        r#"#!/bin/bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --gpus-per-task=1
echo once $SLURM_NNODES $SLURM_NTASKS $SLURM_TASKS_PER_NODE ${{RANK-none}} $(scontrol show hostnames "$SLURM_JOB_NODELIST" | sort)
export FROM_SCRIPT=yes
srun sh -c 'touch up$SLURM_PROCID; {GATE}; echo $SLURM_LOCALID $CUDA_VISIBLE_DEVICES $FROM_SCRIPT' | sort
echo fed | srun -l -N1 -n2 cat | sort
srun -n 3 sh -c 'exit $SLURM_PROCID' 2>/dev/null; echo worst $?
srun --mpi=pmix true 2>&1 | grep -c mpi"#
    );
    let id = submit(&site, "", &script);
    until(|| site.path("up3").exists());
    site.kill("host");
    site.release();
    until(|| site.read("slurm-1.out").contains("worst"));
    site.start_host();
    site.ok(&format!("wait {id}"));
    let expected = "once 2 4 2(x2) none 127.0.0.2 127.0.0.3\n0 a0 yes\n0 b0 yes\n1 a1 yes\n1 b1 yes\n0: fed\n1: fed\nworst 2\n1\n";
    assert_eq!(site.ok(&format!("logs {id}")), expected);
}

#[test]
fn a_signal_reaches_the_script_or_its_steps_and_the_script_can_requeue_itself() {
    let site = Site::new("", 2);
    let by_script = r#"#!/bin/bash
#SBATCH --time=60
#SBATCH --signal=B:USR1@3597
#SBATCH --requeue
echo start ${SLURM_RESTART_COUNT:-0}
[ -n "$SLURM_RESTART_COUNT" ] && exit
trap 'echo warned; { scontrol requeue $SLURM_JOB_ID; } 2>/dev/null; exit 0' USR1
sleep 1000 & wait"#;
    let by_step = format!(
        "#!/bin/bash\n#SBATCH -t 60 --signal=TERM@3597\nsrun sh -c \"trap 'echo saved; exit' TERM; {GATE}\"\necho went on"
    );
    let ids = [submit(&site, "", by_script), submit(&site, "", &by_step)];
    site.ok(&format!("wait {} {}", ids[0], ids[1]));
    assert_eq!(
        [site.read("slurm-1.out"), site.read("slurm-2.out")],
        ["start 0\nwarned\nstart 1\n", "saved\nwent on\n"]
    );
}

#[test]
fn all_after_the_scripts_name_is_the_scripts() {
    let site = Site::new("", 1);
    site.write(
        "job.sh",
        "#!/bin/sh\necho \"$@\"\nsbatch next.sh 2>/dev/null\nsrun -o x true 2>/dev/null\ntrue",
    );
    let output = site.output("submit --name job.sh job.sh --output model.pt --lr 0.1 -- x");
    let warnings = text(&output.stderr);
    assert!(
        warnings.contains("line 3: Heddle has no sbatch") && warnings.contains("line 4: srun: -o"),
        "{warnings}"
    );
    site.ok("wait 1");
    assert_eq!(site.read("slurm-1.out"), "--output model.pt --lr 0.1 -- x\n");
    site.fails("submit --dependency=afterok:1 job.sh", "sbatch's way to write --after=1");
    site.fails("submit --tasks 2 job.sh", "give --array");
}

#[test]
fn steps_take_turns_at_the_jobs_gpus_even_in_a_login_shell() {
    let site = two_nodes();
    let script = format!(
        r#"#!/bin/bash -l
#SBATCH -N2 --ntasks-per-node=2 --gpus-per-task=1
for i in 1 2 3 4 5 6; do
  srun -N1 -n1 --exact sh -c 'mkdir $CUDA_VISIBLE_DEVICES && echo >> began && {{ {GATE}; rmdir $CUDA_VISIBLE_DEVICES; echo ran; }}' &
done
wait
srun -n6 true 2>&1 | grep -c 'more than the 2 CPUs'
srun -n1 --gpus-per-task=4 true 2>&1 | grep -c 'and 2 GPUs'
srun -K -n2 sh -c '[ $SLURM_PROCID = 0 ] || exit 7; exec sleep 1000' 2>/dev/null; echo first $?
timeout --preserve-status 1 srun -n1 sleep 1000 </dev/zero 2>/dev/null; echo stopped $?
head -c 3000000 /dev/zero | srun -n1 wc -c"#
    );
    let id = submit(&site, "", &script);
    until(|| site.read("began").len() == 4);
    assert!(["a0", "a1", "b0", "b1"].iter().all(|gpu| site.path(gpu).exists()));
    site.release();
    site.ok(&format!("wait {id}"));
    assert_eq!(
        site.read("slurm-1.out"),
        "ran\n".repeat(6) + "1\n1\nfirst 7\nstopped 143\n3000000\n"
    );
}
