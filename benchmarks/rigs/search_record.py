"""A recorded space, as the searches that are compared see it."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tilefarm.codegen.domain import Config
from tilefarm.codegen.grid import Table
from tilefarm.results import recorded
from tilefarm.tuner.search.history import of_recorded


class Record:
    """One recorded space. A run on it is the list of the rows that were tried, in order."""

    def __init__(self, path: Path) -> None:
        self.name, self.space = recorded.stem(path), recorded.read(path)
        self.source = of_recorded(self.space)
        self.table = Table(self.source.configs)
        self.times = np.array([time_us or math.inf for time_us in self.source.times])
        self.rows = {tuple(config.values()): n for n, config in enumerate(self.source.configs)}

    def row(self, config: Config) -> int:
        return self.rows[tuple(config.values())]

    def curve(self, run: Sequence[int], length: int) -> np.ndarray:
        """The fraction of the optimum after each trial. A run that ended early keeps its best."""
        found = self.times.min() / np.minimum.accumulate(self.times[list(run[:length])])
        return np.pad(found, (0, length - len(found)), "edge")
