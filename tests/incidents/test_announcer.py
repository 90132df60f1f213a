import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from sidecar.incidents.announcer import Announcer, AnnouncerState
from sidecar.model import LOG_KEY_PREFIX, Kind, Role, Severity
from tests.outputs.story import Story, failure, resolved, snapshot, warning

NAN = failure()
STALL = failure(Kind.DATALOADER_STALL)


@pytest.fixture
def story():
    return Story(Announcer())


def said(story):
    return [f"{event} {incident.kind}" for event, incident in story.returned]


def test_a_failure_and_its_recovery_are_one_message_each(story):
    for count in range(1, 100):
        story.show(replace(NAN, count=count), seconds=1)
    story.show(resolved(NAN), seconds=60)
    assert said(story) == ["opened nan_loss", "resolved nan_loss"]


def test_the_same_error_on_many_ranks_is_one_message_that_ends_with_the_last_of_them(story):
    first, second = (failure(Kind.GPU_OOM, id=rank + 1, rank=rank) for rank in range(2))
    story.show(first, second, seconds=10)
    story.show(resolved(first), second, seconds=10)
    assert said(story) == ["opened gpu_oom"]
    story.show(resolved(first), resolved(second))
    assert said(story) == ["opened gpu_oom", "resolved gpu_oom"]


def test_a_consequence_seen_just_before_its_cause_is_not_announced(story):
    lost = failure(Kind.COLLECTIVE_FAILURE, role=Role.CONSEQUENCE)
    story.show(lost, seconds=4)
    story.show(replace(lost, caused_by=2), failure(Kind.SEGFAULT, id=2), seconds=60)
    assert said(story) == ["opened segfault"]


def test_a_cause_that_shows_much_later_corrects_the_verdict(story):
    hang = failure(Kind.HANG)
    story.show(hang, seconds=60)
    story.show(replace(hang, caused_by=2), failure(Kind.GPU_HARDWARE, id=2), seconds=60)
    assert said(story) == ["opened hang", "opened gpu_hardware"]


def test_a_failure_that_is_given_another_kind_is_not_announced_again(story):
    story.show(failure(Kind.HANG), seconds=10)
    story.show(STALL, seconds=10)
    story.show(resolved(STALL))
    assert said(story) == ["opened hang", "resolved dataloader_stall"]


def test_a_failure_that_is_merged_into_another_has_not_recovered(story):
    story.show(failure(Kind.HANG), seconds=10)
    story.show(failure(Kind.SEGFAULT, id=2), state="exited")
    assert said(story) == ["opened hang", "opened segfault"]


def test_nothing_is_held_back_once_the_job_has_ended(story):
    story.show(failure(Kind.EXIT_ERROR), state="exited")
    assert said(story) == ["opened exit_error"]


def test_being_stopped_from_outside_is_no_news(story):
    story.show(failure(Kind.DATALOADER_FAILURE, id=1), seconds=1)
    story.show(failure(Kind.DATALOADER_FAILURE, id=1, caused_by=2), failure(Kind.TERMINATED, id=2), state="exited")
    assert said(story) == []


@pytest.mark.parametrize("kind", [Kind.EXCEPTION, Kind.GPU_OOM])
def test_a_logged_error_is_announced_only_once_it_proves_fatal(story, kind):
    error = warning(kind, key=f"{LOG_KEY_PREFIX}{kind}")
    story.show(error, seconds=600)
    assert said(story) == []
    story.show(replace(error, severity=Severity.CRITICAL), state="exited")
    assert said(story) == [f"opened {kind}"]


def test_a_warning_that_comes_true_is_announced_again_and_recovers_once(story):
    story.show(warning(), seconds=10)
    story.show(failure(Kind.DISK_FULL), seconds=10)
    story.show(resolved(failure(Kind.DISK_FULL)), seconds=10)
    assert [(event, incident.severity) for event, incident in story.returned] == [
        ("opened", "warning"),
        ("opened", "critical"),
        ("resolved", "critical"),
    ]


def test_a_passing_warning_is_not_announced(story):
    story.show(warning(Kind.LOSS_SPIKE), seconds=2)
    story.show(resolved(warning(Kind.LOSS_SPIKE)), seconds=60)
    assert said(story) == []


def test_a_warning_that_a_failure_overtakes_is_not_called_resolved(story):
    story.show(warning(Kind.SLOWDOWN), seconds=10)
    story.show(resolved(warning(Kind.SLOWDOWN)), failure(Kind.HANG, id=2), seconds=10)
    assert said(story) == ["opened slowdown", "opened hang"]


def test_a_failure_that_came_and_went_between_two_snapshots_is_told_in_order(story):
    story.show(resolved(NAN), seconds=10)
    assert said(story) == ["opened nan_loss", "resolved nan_loss"]
    assert [incident.resolved for _, incident in story.returned] == [False, True]


def test_an_hour_of_flapping_is_three_messages_and_the_last_says_failed(story):
    for number in range(1, 61):
        story.show(replace(STALL, id=number), seconds=30)
        story.show(resolved(replace(STALL, id=number)), seconds=30)
    assert [event for event, _ in story.returned] == ["opened", "resolved", "opened"]
    story.show(resolved(replace(STALL, id=60)), seconds=600)
    assert said(story)[3:] == ["resolved dataloader_stall"]


def test_flapping_is_forgotten_after_a_long_quiet(story):
    for _ in range(2):
        story.show(STALL, seconds=5)
        story.show(resolved(STALL))
        story.now += 7 * 3600
    assert [event for event, _ in story.returned] == ["opened", "resolved"] * 2


def successor_of(story, *recorded):
    """As after a restart: the state has been through JSON, and `recorded` are the incidents in the record."""
    state = msgspec.json.decode(msgspec.json.encode(story.output.state()), type=AnnouncerState)
    successor = Story(Announcer(), inherited=recorded, now=story.now)
    successor.output.restore(state, snapshot(*recorded).report)
    return successor


def test_a_restarted_monitor_repeats_nothing_but_announces_the_recovery(story):
    story.show(STALL, seconds=10)
    successor = successor_of(story, STALL)
    successor.show(STALL, seconds=60)
    successor.show(resolved(STALL))
    assert said(successor) == ["resolved dataloader_stall"]


def test_a_restarted_monitor_announces_what_its_predecessor_had_no_time_to(story):
    story.show(NAN, seconds=1)
    successor = successor_of(story, NAN)
    successor.now += 600
    successor.show(NAN, seconds=60)
    assert (said(story), said(successor)) == ([], ["opened nan_loss"])


def test_a_failure_that_the_record_lost_is_not_called_resolved(story):
    story.show(NAN, seconds=10)
    successor = successor_of(story)
    successor.show(seconds=60)
    assert said(successor) == []


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 8)), min_size=1))
def test_however_it_flaps_the_events_alternate_and_the_last_word_is_true(phases):
    story = Story(Announcer())
    for failing, seconds in phases:
        story.show(NAN if failing else resolved(NAN), seconds=seconds)
    story.show(NAN if failing else resolved(NAN), state="exited")
    events = [event for event, _ in story.returned]
    assert events == ["opened", "resolved", "opened", "resolved"][: len(events)]
    assert events[-1] == ("opened" if failing else "resolved")
