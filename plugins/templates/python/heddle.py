"""Heddle's interface under short names, and defaults for the calls that a policy may leave out."""

import sys
from collections.abc import Callable
from functools import cache, wraps
from operator import index
from types import ModuleType
from typing import Any

import wit_world
from componentize_py_types import Err
from wit_world.imports import cluster, lines, types, units

__all__ = ["Err", "Policy", "cluster", "lines", "manifest", "start", "types", "units"]

# `datetime` imports this late, and only what is loaded now is built in.
__import__("_strptime")

# This Python has no bz2, which networkx imports without needing it.
sys.modules["bz2"] = ModuleType("bz2")
vars(sys.modules["bz2"])["BZ2File"] = None

# The runtime stops with no traceback at a value of the wrong type, so the likely ones are checked.
_join = lines.join


def _checked_join(ask: int, line: int, tier: float, key: float) -> None:
    if not 0 <= index(line) < 256:
        raise ValueError("lines are numbered from 0 to 255")
    _join(index(ask), line, float(tier), float(key))


lines.join = _checked_join


def _checked(schedule: Callable[[Any, int], float | None]) -> Callable[[Any, int], int | None]:
    @wraps(schedule)
    def checked(self: Any, now: int) -> int | None:
        wake_at = schedule(self, now)
        return None if wake_at is None else max(round(wake_at), 0)

    return checked


NO_TOPICS = types.Topics(0)
NO_ABILITIES = types.Abilities(0)


def manifest(
    name: str,
    summary: str,
    *settings: types.Setting,
    topics: types.Topics = NO_TOPICS,
    abilities: types.Abilities = NO_ABILITIES,
) -> types.Manifest:
    return types.Manifest(name, summary, list(settings), topics, abilities)


def start(ask: types.Ask) -> int | cluster.Refusal:
    """Starts one of the ask's tasks, or its gang. Gives how many started, or why none did."""
    try:
        count = ask.pending if ask.gang else 1
        return len(cluster.place(ask.id, cluster.Target_Pack(), count, None))
    except Err as error:
        refusal: cluster.Refusal = error.value
        return refusal


class _OneInstance(type(wit_world.WitWorld)):  # type: ignore[misc]
    """componentize-py calls the class anew for each call, which would lose what is kept on `self`."""

    @cache  # noqa: B019
    def __call__(cls) -> object:
        return super().__call__()


class Policy(wit_world.WitWorld, metaclass=_OneInstance):
    """Name your subclass WitWorld, and give it `describe`, `observe` and `schedule`."""

    settings: dict[str, str]

    def __init_subclass__(cls) -> None:
        cls.schedule = _checked(cls.schedule)  # type: ignore[method-assign, assignment]

    def configure(self, settings: list[tuple[str, str]], add_on: bool) -> None:
        """To refuse a value, override this and raise `Err("the reason")`."""
        self.settings = dict(settings)

    def admit(self, now: int, job: int) -> None:
        pass

    def explain(self, job: int) -> str | None:
        return None

    def shares(self) -> list[tuple[str, types.Resources]]:
        return []
