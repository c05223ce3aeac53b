"""Round robin between users: each in turn starts one task of their oldest job."""

from collections import OrderedDict, deque

from heddle import Policy, cluster, lines, manifest, start, types

owners: dict[int, str] = {}  # by job
waiting: dict[int, types.Ask] = {}
turns: OrderedDict[str, deque[int]] = OrderedDict()  # each user's asks


class WitWorld(Policy):
    def describe(self) -> types.Manifest:
        return manifest("my-policy", "Round robin between users.", topics=types.Topics.JOBS)

    def observe(self, now: int, events: list[types.Event]) -> None:
        for event in events:
            if isinstance(event, types.Event_JobChanged):
                owners[event.value.id] = event.value.user
            elif isinstance(event, types.Event_JobRemoved):
                del owners[event.value]
            elif isinstance(event, types.Event_AskRemoved):
                waiting.pop(event.value, None)
            elif isinstance(event, types.Event_AskChanged):
                if (ask := event.value).pending and ask.id not in waiting:
                    turns.setdefault(owners[ask.job], deque()).append(ask.id)
                    lines.join(ask.id, 0, 0, 0)
                if ask.pending or ask.id in waiting:
                    waiting[ask.id] = ask

    def schedule(self, now: int) -> int | None:
        while turns:
            user, asks = next(iter(turns.items()))
            if not asks:
                del turns[user]
                continue
            ask = waiting.get(asks[0])
            if not (ask and ask.pending and cluster.allowance(ask.id)):
                waiting.pop(asks.popleft(), None)  # If it is over a limit, the line still has it.
            elif isinstance(started := start(ask), int):
                ask.pending -= started
                turns.move_to_end(user)
            else:
                cluster.reserve(ask.id, True)  # It keeps its turn.
                break
        lines.serve(0)  # Others use the room that it cannot, in order of arrival.
        return None
