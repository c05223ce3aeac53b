"""Searches for a learning rate: `heddle run --master --keep-containers -- python3 search.py`.

Each round tries a few rates at once, and the next looks more closely around the best. Scores are
noted in a file, and trials are labelled, so a master that is restarted repeats none of them.
"""

import argparse
import json
import os
import sys
import time
from pathlib import Path

from heddle import Master, Need, Task

POINTS = 5


def loss_after_training(rate: float) -> float:
    """Gradient descent on a narrow bowl. A low rate is slow, and a high one diverges."""
    x, y = 1.0, 1.0
    for _ in range(20):
        x, y = x - rate * x, y - rate * 9 * y
    return (x * x + 9 * y * y) / 2


def search(rounds: int) -> None:
    master = Master()
    notes = Path(f"search-{master.registration.job}.json")
    losses: dict[str, float] = json.loads(notes.read_text()) if notes.exists() else {}
    best, step = 0.25, 0.1
    for number in range(rounds):
        rates = [f"{best + step * (point - POINTS // 2):.9f}" for point in range(POINTS)]
        for rate in rates:
            if rate not in losses:
                argv = [sys.executable, *sys.argv, f"--trial={rate}"]
                master.submit(Task(argv, Need(cpus=0.5), retries=2, label=rate))
        for ended in master:
            if not ended.has_succeeded:
                return master.finish(f"the trial of {ended.task.label} {ended.completion.reason}")
            losses[ended.task.label] = float(ended.completion.last_output.split()[-1])
            notes.with_suffix(".new").write_text(json.dumps(losses))
            os.replace(notes.with_suffix(".new"), notes)
        best, step = float(min(rates, key=losses.__getitem__)), step / 2
        master.set_progress((number + 1) / rounds)
    print(f"best rate {best:.4f}, loss {losses[f'{best:.9f}']:.6f}", flush=True)
    master.finish()
    notes.unlink()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--pause", type=float, default=0, help="seconds to add to each trial")
    parser.add_argument("--trial", type=float, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.trial is None:
        search(options.rounds)
    else:
        time.sleep(options.pause)
        print(loss_after_training(options.trial))
