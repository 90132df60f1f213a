import pytest

from sidecar.model import UserError
from sidecar.rules.frames import FrameMeaning, FrameRule, built_in_frames
from sidecar.rules.packs import load_rules
from tests.simulation import frame

KNOWLEDGE = built_in_frames()
RULES = KNOWLEDGE.rules


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.id)
def test_each_rule_fits_its_samples_and_not_its_near_misses(rule):
    assert rule.matches and rule.ignores
    assert [sample for sample in rule.matches if not rule.fits_sample(sample)] == []
    assert [sample for sample in rule.ignores if rule.fits_sample(sample)] == []


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.id)
def test_no_earlier_rule_gives_a_sample_another_meaning(rule):
    for sample in rule.matches:
        meaning = KNOWLEDGE.of_frame(frame(sample)) if isinstance(rule, FrameRule) else KNOWLEDGE.of_task(sample)
        assert meaning is rule.means


def test_ids_are_unique():
    assert len({rule.id for rule in RULES}) == len(RULES)


OWN = """
[[frame]]
id = "acme.feed"
means = "input"
function = 'take'
file = 'acme/feed\\.py'
matches = ["Feed.take (acme/feed.py:40)"]
"""


def frames_with(tmp_path, pack):
    (tmp_path / "mine.toml").write_text(pack)
    return load_rules([tmp_path]).frames


def test_a_users_pack_adds_frames_and_tasks(tmp_path):
    task = '[[task]]\nid = "acme.beat"\nmeans = "background"\npattern = "^acme-beat"\nmatches = ["acme-beat"]'
    frames = frames_with(tmp_path, OWN + task)
    assert frames.of_frame(frame("Feed.take (/opt/acme/feed.py:7)")) is FrameMeaning.INPUT
    assert frames.of_task("acme-beat 3") is FrameMeaning.BACKGROUND
    assert list(frames.sample_failures()) == []


def test_a_users_frame_beats_a_built_in_one_and_can_silence_it(tmp_path):
    built_in = next(rule for rule in RULES if isinstance(rule, FrameRule))
    sample = frame(built_in.matches[0])
    own = '[[frame]]\nid = "all"\nmeans = "prompt"\nfile = "."'
    assert frames_with(tmp_path, own).of_frame(sample) is FrameMeaning.PROMPT is not built_in.means
    assert built_in not in frames_with(tmp_path, f'silence = ["{built_in.id}"]').rules


@pytest.mark.parametrize(
    ("sample", "words"), [("Feed.put (acme/feed.py:4)", "does not match"), ("take", "does not read")]
)
def test_a_wrong_sample_of_a_users_frame_is_named(tmp_path, sample, words):
    [failure] = frames_with(tmp_path, OWN.replace("Feed.take (acme/feed.py:40)", sample)).sample_failures()
    assert "acme.feed" in failure and words in failure


@pytest.mark.parametrize(
    ("pack", "words"),
    [
        (OWN.replace('"input"', '"waiting"'), "choose from input"),
        (OWN.replace("'take'", "'take('"), "not a valid pattern"),
        ('[[frame]]\nid = "x"\nmeans = "input"', "needs `function`"),
        (OWN + OWN, "already used"),
    ],
)
def test_a_frame_that_cannot_work_is_refused(tmp_path, pack, words):
    with pytest.raises(UserError, match=words):
        frames_with(tmp_path, pack)
