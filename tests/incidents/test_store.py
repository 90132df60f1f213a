from datetime import UTC, datetime
from itertools import count

import pytest

from sidecar.incidents.store import IncidentStore, IncidentTable
from sidecar.model import Incident, Kind, Severity


@pytest.fixture
def table():
    seconds = count()
    return IncidentTable(lambda: datetime.fromtimestamp(next(seconds), UTC), lambda: 1)


@pytest.fixture
def store(table):
    return IncidentStore(table)


def hang(summary, step, severity=Severity.WARNING):
    return Incident(kind=Kind.HANG, severity=severity, summary=summary, advice="", step=step)


def test_a_second_write_changes_the_words_but_not_the_identity(table, store):
    store.put("stall", hang("quiet", 5))
    first = store.get("stall")
    store.put("stall", hang("stuck", 9, Severity.CRITICAL))
    (second,) = table.incidents()
    assert (second.id, second.step, second.first_seen) == (first.id, 5, first.first_seen)
    assert (second.summary, second.failing, second.retryable, table.opened[Kind.HANG]) == ("stuck", True, True, 1)


@pytest.mark.parametrize(("write", "summary"), [(IncidentStore.repeat, "first"), (IncidentStore.reword, "second")])
def test_a_resolved_incident_opens_again_and_is_counted(table, store, write, summary):
    write(store, "stall", hang("first", 5))
    store.resolve("stall")
    assert store.get("stall").resolved_at
    write(store, "stall", hang("second", 9))
    (incident,) = table.incidents()
    assert (incident.summary, incident.count, incident.resolved_at, table.opened[Kind.HANG]) == (summary, 2, None, 2)


def test_a_retired_key_makes_a_new_incident(table, store):
    store.put("stall", hang("first", 5))
    store.retire("stall")
    store.put("stall", hang("second", 9))
    assert [(i.id, i.step, i.resolved) for i in table.incidents()] == [(1, 5, True), (2, 9, False)]
