"""An application master that only has to say which tasks to run."""

import hmac
import math
import os
import re
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from google.protobuf.message import Message

from .link import HeddleError, Link, M
from .v1 import master_pb2 as calls
from .v1.client_pb2 import Empty
from .v1.job_pb2 import Resources

LONGEST_WAIT = 60.0
# While it hands out ends that it already has, the host still hears from it this often.
LONGEST_SILENCE = 1.0


def _check_place(place: str) -> None:
    if not re.fullmatch(r"/[^|]{1,1024}|(?!\.+$)[\w.-]{1,200}", place):
        raise ValueError(f"{place!r} is neither a node's name, nor a slash and a rack's")


@dataclass(frozen=True)
class Need:
    """What a task needs of its container. With 0 CPUs or memory, the queue's default applies."""

    cpus: float = 0
    memory_mib: int = 0
    gpus: float = 0
    priority: int = 0
    """Lower is more urgent."""
    places: tuple[str, ...] = ()
    """Names of nodes, and of racks after a slash, to try first."""
    only_there: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.places, str) or (self.only_there and not self.places):
            raise ValueError('places is a tuple such as ("a", "/rack"), and only_there needs one')
        for place in self.places:
            _check_place(place)

    def asks(self, request_id: int, count: int) -> Iterator[calls.Ask]:
        each = Resources(cpu_millis=round(self.cpus * 1000), gpu_millis=round(self.gpus * 1000))
        each.memory_mib = self.memory_mib
        for place in (*self.places, "*"):
            yield calls.Ask(
                priority=self.priority,
                request_id=request_id,
                place=place,
                count=count,
                relax_locality=place != "*" or not self.only_there,
                resources=each,
            )


@dataclass(eq=False)
class Task:
    argv: Sequence[str]
    need: Need = Need()
    env: Mapping[str, str] = field(default_factory=dict)
    retries: int = 0
    """How often to run it again after it fails. A lost or preempted task always runs again."""
    label: str = ""
    """If an earlier attempt of the master left a container with this label, it takes that over."""
    failures: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        """The host would refuse a whole call for one such task."""
        words = [*map(os.fsencode, self.argv), *(f"{k}={v}".encode() for k, v in self.env.items())]
        if isinstance(self.argv, str) or not self.argv or not self.argv[0]:
            raise ValueError(f'{self.argv!r} is not a list of words, such as ["sh", "-c", "..."]')
        if any(b"\0" in word for word in words) or any(not k or "=" in k for k in self.env):
            raise ValueError(f"{self.argv!r} has a zero byte, or a variable with no proper name")
        if len(self.label.encode()) > 1024:
            raise ValueError("a label may have 1,024 bytes")


@dataclass(frozen=True)
class Ended:
    """A task that will not run again."""

    task: Task
    completion: calls.Completion

    @property
    def has_succeeded(self) -> bool:
        return self.completion.cause == calls.CAUSE_SUCCEEDED


class Master:
    """Registers when it is made. `address` is where clients reach it, such as ":8080"."""

    def __init__(self, address: str = "", tracking_url: str = "") -> None:
        if not (token := os.environ.get("HEDDLE_MASTER")):
            raise HeddleError("this is an application master; start it with `heddle run --master`")
        is_remote = token.count(".") > 1
        self.link = Link.remote(token) if is_remote else Link.local(Path(os.environ["HEDDLE_HOME"]))
        self.link.headers.append(("heddle-master", ".".join(token.split(".")[:2])))
        self._hello = calls.RegisterRequest(address=address, tracking_url=tracking_url)
        self.registration = self._call("Register", self._hello, calls.Registration)
        self.headroom = Resources()
        self._orphans = {kept.id: kept.label for kept in self.registration.kept}
        # Tasks with equal needs share a request, whose id is its position.
        self._ids: dict[Need, int] = {}
        self._waiting: list[deque[Task]] = []
        self._changed: set[Need] = set()
        self._running: dict[int, Task] = {}
        self._ended: deque[Ended] = deque()
        self._blacklist: list[str] = []
        self._draft = calls.AllocateRequest()
        self._last_answer = time.monotonic()

    def _call(self, method: str, request: Message, answer: type[M]) -> M:
        return self.link.call(f"Masters/{method}", request, answer, math.inf)

    def check_token(self, token: str) -> str | None:
        """The user whom the host gave this token, if it is genuine."""
        user, _, proof = token.rpartition(":")
        due = hmac.digest(self.registration.client_key, user.encode(errors="replace"), "sha256")
        return user if proof.isascii() and hmac.compare_digest(proof, due.hex()) else None

    def submit(self, task: Task) -> Task:
        """This and the next three take effect in `next`."""
        for container, label in self._orphans.items():
            if label and label == task.label:
                del self._orphans[container]
                self._running[container] = task
                return task
        if self._ids.setdefault(task.need, len(self._ids)) == len(self._waiting):
            self._waiting.append(deque())
        self._waiting[self._ids[task.need]].append(task)
        self._changed.add(task.need)
        return task

    def cancel(self, task: Task) -> None:
        """Drops the task or stops it. Its end is not reported."""
        self._ended = deque(ended for ended in self._ended if ended.task is not task)
        for container in [container for container, own in self._running.items() if own is task]:
            del self._running[container]
            self._draft.release.append(container)
        if task.need in self._ids and task in (waiting := self._waiting[self._ids[task.need]]):
            waiting.remove(task)
            self._changed.add(task.need)

    def avoid(self, place: str) -> None:
        """No more containers go to this node, or to this rack after a slash."""
        _check_place(place)
        self._blacklist.append(place)
        self._draft.blacklist_add.append(place)

    def set_progress(self, done: float) -> None:
        """From 0 to 1."""
        self._draft.progress = min(1, max(0, done))

    def next(self, timeout: float = math.inf) -> Ended | None:
        """Runs the tasks until one ends. Gives None if there are none, or once the time is up.

        The host hears from the master only in here, and stops one that is silent for 15 minutes.
        """
        deadline, has_called = time.monotonic() + timeout, False
        self._draft.release.extend(self._orphans)
        self._orphans.clear()
        if self._ended and time.monotonic() > self._last_answer + LONGEST_SILENCE:
            self._exchange(0)
        while not self._ended:
            has_tasks = self._running or any(self._waiting)
            left = max(deadline - time.monotonic(), 0) if has_tasks else 0
            if has_called and not left:
                return None
            self._exchange(min(left, LONGEST_WAIT))
            has_called = True
        return self._ended.popleft()

    def __iter__(self) -> Iterator[Ended]:
        """Gives each task as it ends, including those that are submitted meanwhile."""
        return iter(self.next, None)

    def _exchange(self, wait: float) -> None:
        request = self._draft
        request.wait_ms = math.ceil(wait * 1000)
        del request.asks[:]
        for need in self._changed:
            request.asks.extend(need.asks(self._ids[need], len(self._waiting[self._ids[need]])))
        answer = self._call("Allocate", request, calls.AllocateResponse)
        self._last_answer = time.monotonic()
        if answer.order == calls.ORDER_SHUT_DOWN:
            raise HeddleError("the host has told this master to exit")
        self._draft, self._changed = calls.AllocateRequest(response_id=answer.response_id), set()
        if answer.order == calls.ORDER_RESYNC:
            self.registration = self._call("Register", self._hello, calls.Registration)
            self._changed.update(self._ids)
            self._draft.release.extend(request.release)
            self._draft.blacklist_add.extend(self._blacklist)
            return
        self.headroom = answer.headroom
        commands = [command for grant in answer.granted if (command := self._use(grant))]
        for completion in answer.completed:
            if task := self._running.pop(completion.container, None):
                task.failures += completion.cause in (calls.CAUSE_FAILED, calls.CAUSE_TIMED_OUT)
                if completion.cause == calls.CAUSE_SUCCEEDED or task.failures > task.retries:
                    self._ended.append(Ended(task, completion))
                else:
                    self.submit(task)
        if commands:
            self._call("Start", calls.StartRequest(commands=commands), calls.Allocations)

    def _use(self, grant: calls.Allocation) -> calls.ContainerCommand | None:
        if not (waiting := self._waiting[grant.request_id]):
            # An ask crossed a grant, so this one is spare.
            self._draft.release.append(grant.id)
            return None
        task = self._running[grant.id] = waiting.popleft()
        env = {**task.env, "HEDDLE_TRY": str(task.failures)}
        return calls.ContainerCommand(
            container=grant.id,
            argv=map(os.fsencode, task.argv),
            env=(os.fsencode(f"{key}={value}") for key, value in env.items()),
            label=task.label,
        )

    def finish(self, failure: str | None = None) -> None:
        """Settles the job's result, so write all output first: the master will not run again."""
        self._call("Finish", calls.FinishRequest(failure=failure), Empty)
