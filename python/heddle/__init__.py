"""Submit jobs to Heddle, follow them, and write application masters."""

from .client import Client
from .link import HeddleError
from .master import Ended, Master, Need, Task

__all__ = ["Client", "Ended", "HeddleError", "Master", "Need", "Task"]
