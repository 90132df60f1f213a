import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from sidecar.incidents.announcer import Announcement
from sidecar.model import Evidence
from sidecar.render.message import body, inert, title
from tests.outputs.story import failure, snapshot


def test_a_message_gives_the_verdict_the_place_and_the_evidence():
    incident = failure(rank=0)
    report = snapshot(incident, labels={"team": "vision"}, state="exited", exit_code=1).report
    assert title(Announcement("opened", incident), report) == "Failed: nan_loss in resnet-7"
    assert body(Announcement("opened", incident), report, 2000).splitlines() == [
        "What: The loss became NaN at step 11.",
        "Run: resnet-7, host node-3, rank 0, step 11, id 20270115-080000-3fa2, team vision",
        "Job: exit code 1",
        "Why: It was finite until step 10.",
        "Next: Lower the learning rate.",
        "│ stdout:11: step 11 loss nan",
    ]


def test_a_service_with_little_room_loses_the_reasoning_before_the_evidence():
    incident = failure(reason="because " * 100)
    text = body(Announcement("opened", incident), snapshot(incident).report, 250)
    assert "Why:" not in text and text.endswith("step 11 loss nan")


def test_a_flood_of_evidence_still_fits_a_phone():
    incident = failure(summary="x" * 9000, evidence=(Evidence("/a/b/train.log", 1, "y" * 600),) * 12)
    assert len(body(Announcement("opened", incident), snapshot(incident).report, 30000)) < 1500


@pytest.mark.parametrize(
    "text", ["expected >= 0 and < 7, got a <= b", "set CUDA_LAUNCH_BLOCKING=1", "x = a @ b", "段错误"]
)
def test_ordinary_text_is_left_alone(text):
    assert inert(text) == text


@given(st.lists(st.sampled_from([*"<>@[]()`*~|=?!_ a\r\n\x1b\x00\u202e\u2028\udc80", "everyone"])).map("".join))
def test_no_text_can_open_a_tag_mention_link_or_line(text):
    made = inert(text)
    assert made.replace("\N{ZERO WIDTH SPACE}", "").isprintable()
    assert not re.search(r"<[^\s=]|@\S|\]\(|[`*]|~~|\|\||=\?", made)


def test_an_incident_without_advice_gets_no_empty_line_for_it():
    incident = replace(failure(), advice="")
    assert "Next:" not in body(Announcement("opened", incident), snapshot(incident).report, 2000)
