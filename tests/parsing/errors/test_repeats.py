import random

import pytest

from sidecar.parsing.errors import reader
from sidecar.parsing.errors.messages import MessageReader
from tests.replay import scan

STACK = 'Traceback (most recent call last):\n  File "train.py", line 9, in load\n    decode(path)\n'
PLAIN = STACK + "ValueError: cannot decode '{name}' of sample {n}\n"
FORMS = {
    "plain": PLAIN,
    "between steps": PLAIN + "step {n} loss 0.5\n",
    "without a stack": "Traceback (most recent call last):\nKeyError: {n}\nstep {n} loss 0.5\n",
    "chained": PLAIN
    + "\nDuring handling of the above exception, another exception occurred:\n\n"
    + STACK
    + "KeyError: 1\n",
    "in threads": "Exception in thread Thread-{n}:\n" + PLAIN,
    "ignored": "Exception ignored in: <function close at 0x7f{n}>\n" + PLAIN,
    "by a rule": STACK + "RuntimeError: CUDA out of memory. Tried to allocate {n} MiB\n",
    "ranks in step": "".join(f"[rank{rank}]: {line}" for line in PLAIN.splitlines(keepends=True) for rank in range(2)),
}


def flood(forms, count, chance=None):
    chance = chance or random.Random(0)
    return [chance.choice(forms).format(n=n, name="".join(chance.choices("abcxyz", k=8))) for n in range(count)]


def outcome(log, size=20_000):
    data = "".join(log).encode()
    report = scan(*(data[at : at + size] for at in range(0, len(data), size)))
    return report.status, [(i.key, i.count, i.severity, i.resolved, i.summary) for i in report.incidents]


@pytest.mark.parametrize("forms", [*([form] for form in FORMS.values()), list(FORMS.values())], ids=[*FORMS, "mixed"])
def test_counting_gives_what_reading_every_traceback_gives(forms, monkeypatch):
    log = flood(forms, 250)
    monkeypatch.setattr(reader, "FLOOD_OF_TRACEBACKS", 0)
    counted = outcome(log)
    monkeypatch.setattr(reader, "FLOOD_OF_TRACEBACKS", 10**9)
    assert counted == outcome(log)


def test_a_flood_is_counted_exactly_and_few_of_its_lines_are_read(monkeypatch):
    lines, read = [], MessageReader.read
    monkeypatch.setattr(MessageReader, "read", lambda self, line, rules: lines.append(line) or read(self, line, rules))
    _, [(_, count, *_)] = outcome(flood([PLAIN], 10_000), size=500_000)
    assert count == 10_000 and len(lines) < 4000


@pytest.mark.parametrize(
    ("odd", "key"),
    [
        (STACK + "ValueError: cannot encode 'abc' of sample 1\n", "encode"),
        (STACK + "ValueError: cannot decode 'No space left on device' of sample 1\n", "disk_full"),
        ("step 7 loss nan\n", "nan"),
    ],
)
def test_the_one_different_thing_in_a_flood_is_found(odd, key):
    log = flood([PLAIN], 2000)
    log.insert(1500, odd)
    assert any(key in found for found, *_ in outcome(log, size=30_000)[1])
