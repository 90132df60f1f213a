"""Samples of each metrics format, and ways to read them."""

import itertools
import os
import time

from sidecar.observations import Reading, SourceStatus
from sidecar.parsing.metrics_files.reader import FileHead
from sidecar.parsing.metrics_files.registry import reader_for
from tests.live import FIXTURES

METRICS = FIXTURES / "metrics"
SAMPLES = sorted(path for path in METRICS.glob("*/**/*") if path.is_file())


def sample(pattern):
    return next(METRICS.glob(pattern))


def pieces(data, cuts):
    edges = [0, *sorted(cut % (len(data) + 1) for cut in cuts), len(data)]
    return [data[start:end] for start, end in itertools.pairwise(edges)]


def read(name, data, cuts=()):
    """The file's rows, and the reader that read them."""
    data = data.encode() if isinstance(data, str) else data
    reader = reader_for(FileHead(name, data))
    return [*(row for piece in pieces(data, cuts) for row in reader.feed(piece)), *reader.finish()], reader


def values(name, data):
    return [row.values for row in read(name, data)[0]]


def readings(observations):
    return [observation for observation in observations if isinstance(observation, Reading)]


def append(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        file.write(data.encode() if isinstance(data, str) else data)


def backdate(*paths):
    for path in paths:
        os.utime(path, (time.time() - 3600,) * 2)


class Polled:
    """Polls a source by hand, and keeps all that it said."""

    def __init__(self, source):
        self.source, self.seen = source, []

    def poll(self):
        self.seen += self.source.poll()
        return self

    def end(self):
        self.seen += self.source.last_poll()
        return self

    @property
    def status(self):
        return [observation for observation in self.seen if isinstance(observation, SourceStatus)][-1]

    @property
    def spots(self):
        return {spot.code: spot.message for spot in self.status.blind_spots}

    @property
    def steps(self):
        return [reading.step for reading in readings(self.seen)]
