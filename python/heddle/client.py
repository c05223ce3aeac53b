"""Submitting jobs, and following them."""

import hashlib
import math
import os
import time
import tomllib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from .link import HeddleError, Link
from .v1 import client_pb2 as calls
from .v1 import job_pb2 as jobs

SITE_FILE = Path("/etc/heddle/client.toml")
PART_BYTES = 1 << 20


def _is_passed_on(name: str) -> bool:
    """A task must not inherit credentials, or a view of this machine's GPUs."""
    own = {f"HEDDLE_{end}" for end in ("TOKEN", "HOST", "JOIN", "STORE", "MASTER", "FILES")}
    return not (name in own or name.endswith(("_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")))


def _keyed(job: jobs.JobSpec) -> calls.SubmitRequest:
    return calls.SubmitRequest(job=job, key=f"{time.time_ns() // 10**6:012x}{os.urandom(8).hex()}")


def _home() -> Path:
    if home := os.environ.get("HEDDLE_HOME"):
        return Path(home)
    if SITE_FILE.exists() and (home := tomllib.loads(SITE_FILE.read_text()).get("home")):
        return Path(home)
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "heddle"


class Client:
    """Finds its host as the `heddle` command does, unless it is given a token."""

    def __init__(self, token: str | None = None) -> None:
        token, hosts = token or os.environ.get("HEDDLE_TOKEN"), os.environ.get("HEDDLE_HOST")
        if hosts and not token:
            raise HeddleError("HEDDLE_HOST needs HEDDLE_TOKEN too")
        self.link = Link.remote(token, hosts) if token else Link.local(_home())

    def submit(
        self,
        argv: Sequence[str],
        *,
        name: str = "",
        queue: str = "",
        priority: int = 0,
        tasks: int = 1,
        cpus: float = 0,
        memory_mib: int = 0,
        gpus: float = 0,
        retries: int | None = None,
        env: Mapping[str, str] | None = None,
        files: Sequence[str | os.PathLike[str]] = (),
        master: bool = False,
    ) -> int:
        """Like `heddle submit`, with this process's folder and variables. Gives the job's id."""
        if isinstance(argv, str):
            raise TypeError('argv is a list of words, such as ["sh", "-c", "..."]')
        command = jobs.Command(
            argv=map(os.fsencode, argv),
            cwd=os.getcwdb(),
            env=(os.fsencode(f"{key}={value}") for key, value in (env or {}).items()),
            files=[self.upload(Path(path)) for path in files],
            among_files=bool(files),
        )
        each = jobs.Resources(
            cpu_millis=round(cpus * 1000), memory_mib=memory_mib, gpu_millis=round(gpus * 1000)
        )
        stage = jobs.Stage(
            command=command,
            tasks=tasks,
            resources=each,
            retries=int(master) if retries is None else retries,
            master=jobs.MasterOptions() if master else None,
        )
        inherited = "".join(f"{k}={v}\0" for k, v in os.environ.items() if _is_passed_on(k))
        job = jobs.JobSpec(name=name, queue=queue, priority=priority, stages=[stage])
        job.environment = os.fsencode(inherited)
        return self.submit_spec(job)

    def submit_spec(self, job: jobs.JobSpec) -> int:
        """Makes exactly one job, even if the host restarts in the middle."""
        return self.link.call("Jobs/Submit", _keyed(job), calls.SubmitResponse).id

    def submit_all(self, specs: Iterable[jobs.JobSpec]) -> list[int | HeddleError]:
        """Like `submit_spec` for up to 1,000 jobs. Gives each one's id, or why it was refused."""
        request = calls.SubmitAllRequest(requests=map(_keyed, specs))
        answer = self.link.call("Jobs/SubmitAll", request, calls.SubmitAllResponse)
        return [
            each.accepted.id if each.HasField("accepted") else HeddleError(each.message)
            for each in answer.outcomes
        ]

    def upload(self, path: Path) -> jobs.StagedFile:
        with path.open("rb") as file:
            sha256, size = hashlib.file_digest(file, "sha256").digest(), file.tell()
            part = calls.FilePart(sha256=sha256, size=size)
            while (stored := self.link.call("Jobs/PutFile", part, calls.FileState).stored) < size:
                part.offset, part.data = stored, os.pread(file.fileno(), PART_BYTES, stored)
                if not part.data:
                    raise HeddleError(f"{path} shrank while it was read")
        executable = bool(path.stat().st_mode & 0o100)
        return jobs.StagedFile(name=path.name, sha256=sha256, size=size, executable=executable)

    def wait(self, job: int) -> calls.JobEnd:
        """Its `exit_code` is 0 only if the job succeeded."""
        while True:
            ends = self.link.retrying(
                lambda: self.link.stream("Jobs/Wait", calls.JobIds(ids=[job]), calls.JobEnd),
                math.inf,
            )
            for end in ends:
                return end

    def logs(self, job: int, *, stage: str | None = None, follow: bool = False) -> Iterator[bytes]:
        """Gives the tasks' two streams, task by task. Raises an error if any part is missing."""
        request = calls.LogsRequest(id=job, stage=stage, follow=follow)
        chunks = self.link.retrying(
            lambda: self.link.stream("Jobs/Logs", request, calls.LogChunk),
            math.inf if follow else 60,
        )
        gap = None
        for chunk in chunks:
            if chunk.HasField("next"):
                request.resume.CopyFrom(chunk.next)
            gap = gap or (chunk.remark if chunk.is_missing else None)
            if chunk.data:
                yield chunk.data
        if gap:
            raise HeddleError(gap)

    def show(self, job: int) -> jobs.JobDetail:
        return self.link.call("Jobs/Show", calls.ShowRequest(id=job, attempts=100), jobs.JobDetail)

    def cancel(self, job: int) -> None:
        self.link.call("Jobs/Cancel", calls.JobIds(ids=[job]), calls.CancelResponse)

    def set_priority(self, job: int, priority: int) -> None:
        self.link.call("Jobs/Update", calls.UpdateRequest(id=job, priority=priority), calls.Empty)

    def contact(self, job: int) -> calls.MasterContact:
        """The address of an application's master, and a token that it can check."""
        return self.link.call("Jobs/Contact", calls.ContactRequest(id=job), calls.MasterContact)
