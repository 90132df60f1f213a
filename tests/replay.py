"""Drives the engine with a clock that the test owns."""

import functools

from sidecar.engine import Engine
from sidecar.model import Identity
from sidecar.observations import JobExit, LogChunk
from sidecar.parsing.errors.signatures import Signatures
from sidecar.rules.packs import load_rules

START = 1_800_000_000.0


@functools.cache
def signatures(*rule_paths):
    return Signatures(load_rules(rule_paths))


class Replay:
    def __init__(self, *, live=True, stall_after=None, rules=()):
        self.now = START
        self.engine = Engine(Identity("test"), signatures(*rules), started_at=START, live=live, stall_after=stall_after)

    def observe(self, *observations):
        for observation in observations:
            self.engine.observe(observation, self.now)

    def print(self, text, source="stdout", end="\n"):
        self.observe(LogChunk(source=source, data=(text + end).encode()))

    def wait(self, seconds, tick=1.0):
        end = self.now + seconds
        while self.now < end:
            self.now = min(end, self.now + tick)
            self.engine.tick(self.now)

    @property
    def report(self):
        return self.engine.snapshot().report

    def exit(self, code, signal=None):
        self.observe(JobExit(code=code, signal=signal))
        return self.finish()

    def finish(self):
        self.engine.finish()
        return self.report


def scan(*chunks, rules=()):
    """The report for a finished log that arrives in these pieces."""
    replay = Replay(live=False, rules=rules)
    for chunk in chunks:
        replay.observe(LogChunk(source="train.log", data=chunk.encode() if isinstance(chunk, str) else chunk))
    return replay.finish()
