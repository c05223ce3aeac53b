"""Round robin between users: each in turn starts one task of their oldest job."""

from collections import OrderedDict

from heddle import Policy, cluster, lines, manifest, start, types

owners: dict[int, str] = {}  # by job
turns: OrderedDict[str, OrderedDict[int, None]] = OrderedDict()  # each user's waiting asks


class WitWorld(Policy):
    def describe(self) -> types.Manifest:
        return manifest("my-policy", "Round robin between users.", topics=types.Topics.JOBS)

    def observe(self, now: int, events: list[types.Event]) -> None:
        for event in events:
            if isinstance(event, types.Event_JobChanged):
                owners[event.value.id] = event.value.user
            elif isinstance(event, types.Event_JobRemoved):
                owners.pop(event.value, None)
            elif isinstance(event, types.Event_AskChanged) and (ask := event.value).pending:
                turns.setdefault(owners[ask.job], OrderedDict())[ask.id] = None
                lines.join(ask.id, 0, -ask.priority, 0)

    def schedule(self, now: int) -> int | None:
        while turns:
            user, asks = next(iter(turns.items()))
            if not asks:
                del turns[user]
            elif cluster.allowance(ask := next(iter(asks))) == 0:
                del asks[ask]  # It has nothing pending, or is over a limit. The line still has it.
            elif start(ask):
                cluster.reserve(ask, True)  # It keeps its turn, and others use what it cannot.
                break
            else:
                turns.move_to_end(user)
        lines.serve(0)
        return None
