#!/usr/bin/env python3
"""Spark's discovery script. It gives the task's own GPUs, by the numbers that CUDA has for them."""

import json
import os

own = json.loads(os.environ["HEDDLE_RESOURCES"])["gpu"]["addresses"]
# A member of a gang sees its neighbours' GPUs too.
visible = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
print(json.dumps({"name": "gpu", "addresses": [str(visible.index(gpu)) for gpu in own]}))
