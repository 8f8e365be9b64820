"""The state of a device: whether it works, and the conditions under which a job ran on it."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tilefarm.workers import jobs
from tilefarm.workers.device import DeviceInfo, backend_of


def examine(info: DeviceInfo) -> None:
    jobs.connect(info).check_health()


def observed(call: Callable[..., Any], info: DeviceInfo) -> Any:
    """Run a job that gives an outcome, or a list of them, and note the clocks just after it."""
    start = time.monotonic()
    result = call(info=info)
    busy_s = time.monotonic() - start
    conditions = backend_of(info).conditions(info)
    if isinstance(result, list):
        return [replace(each, conditions=conditions, busy_s=busy_s) for each in result]
    return replace(result, conditions=conditions, busy_s=busy_s)
