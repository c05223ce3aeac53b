"""Counts the multiples of each digit across the cluster, and says which GPUs its tasks were given."""

import os
from collections.abc import Iterable
from operator import add

from pyspark import BarrierTaskContext, SparkContext


def place(_: Iterable[int]) -> list[str]:
    gpus = BarrierTaskContext.get().resources().get("gpu")
    visible = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    names = [visible[int(number)] for number in gpus.addresses] if gpus else []
    return [f"{os.environ['HEDDLE_NODE']} has GPU {', '.join(names) or 'none'}"]


with SparkContext(appName="count") as spark:
    members = int(os.environ["WORLD_SIZE"])
    numbers = spark.parallelize(range(1, 100_001), 2 * members)
    pairs = numbers.flatMap(lambda n: [(digit, 1) for digit in range(2, 10) if n % digit == 0])
    print(sorted(pairs.reduceByKey(add).collect()))
    # A barrier makes the tasks run at once, so that each needs a GPU of its own.
    places = spark.parallelize(range(members), members).barrier().mapPartitions(place)
    print(*sorted(places.collect()), sep="\n")
