"""Heddle's interface under short names, and defaults for the calls that a policy may leave out."""

from functools import cache

import wit_world
from componentize_py_types import Err
from wit_world.imports import cluster, lines, types, units

__all__ = ["Err", "Policy", "cluster", "lines", "manifest", "start", "types", "units"]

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

    def configure(self, settings: list[tuple[str, str]], add_on: bool) -> None:
        """To refuse a value, override this and raise `Err("the reason")`."""
        self.settings = dict(settings)

    def admit(self, now: int, job: int) -> None:
        pass

    def explain(self, job: int) -> str | None:
        return None

    def shares(self) -> list[tuple[str, types.Resources]]:
        return []
