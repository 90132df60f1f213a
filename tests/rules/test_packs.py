import pytest

from sidecar.model import Kind, Role, UserError
from sidecar.rules.literals import required_literals
from sidecar.rules.packs import load_rules
from sidecar.rules.parse import validate_pack
from sidecar.rules.samples import sample_failures
from tests.replay import Replay, scan

BUILT_IN = load_rules()
LICENCE = """
schema = 1
[[rule]]
id = "acme.licence"
kind = "exception"
pattern = 'licence (?P<name>\\w+) expired(?: on (?P<day>\\S+))?'
summary = "The licence {name} expired[[ on {day}]]."
advice = "Renew it."
retryable = true
matches = ["licence sim expired on Monday"]
"""


@pytest.fixture
def pack(tmp_path):
    def write(text):
        (tmp_path / "mine.toml").write_text(text)
        return [tmp_path / "mine.toml"]

    return write


@pytest.mark.parametrize("built_in", BUILT_IN.packs, ids=lambda pack: pack.path.rpartition("/")[2])
def test_built_in_rules_are_valid_and_agree_with_their_samples(built_in):
    validate_pack(built_in)
    assert list(sample_failures(built_in)) == []
    assert [rule.id for rule in built_in.rules if not rule.ignores] == []


def test_built_in_ids_are_unique():
    assert len({rule.id for rule in BUILT_IN.rules}) == len(BUILT_IN.rules)


def test_no_built_in_rule_makes_a_progress_line_a_candidate():
    line = "2026-01-05 10:00:00 INFO [train] epoch 1 step 5/9 loss: 0.5 error: 0.1 cost 3 lr 1e-3 grad_norm inf memory"
    line += " gradient overflow detected, which will be an error in the next release"
    for pattern in [
        pattern for rule in BUILT_IN.rules if not (rule.within or rule.raised) for pattern in rule.patterns
    ]:
        literals = required_literals(pattern)
        assert literals, pattern
        assert not any(literal in line.lower() for literal in literals), pattern


def test_every_sample_of_a_failure_gives_an_incident_in_a_whole_scan():
    missed = [
        sample
        for rule in BUILT_IN.rules
        if rule.role is not Role.BENIGN and not (rule.within or rule.raised or rule.quiet)
        for sample in rule.matches
        if not scan(sample).incidents and "exit code 0" not in sample
    ]
    assert missed == []


def test_a_users_rule_adds_to_the_built_in_ones(pack):
    rules = pack(LICENCE)
    cause = scan("licence sim expired\n", rules=rules).root_cause
    assert (cause.summary, cause.retryable, cause.details["name"]) == ("The licence sim expired.", True, "sim")
    assert scan("CUDA out of memory.\n", rules=rules).root_cause.kind is Kind.GPU_OOM


def test_a_users_rule_beats_a_built_in_one_on_the_same_line(pack):
    cause = scan("CUDA error: licence sim expired on Monday\n", rules=pack(LICENCE)).root_cause
    assert cause.summary == "The licence sim expired on Monday."


def test_a_critical_rule_does_not_wait_for_the_job_to_end(pack):
    replay = Replay(rules=pack(LICENCE + 'severity = "critical"'))
    replay.print("licence sim expired")
    assert replay.report.status == "failed"


def test_a_rule_is_silenced_by_id(pack):
    assert scan("Killed\n", rules=pack('silence = ["shell.killed"]')).incidents == ()


def test_a_benign_rule_excuses_a_traceback(pack):
    rules = pack("[[rule]]\nid = 'ok'\nrole = 'benign'\npattern = 'TelemetryError'")
    assert scan("Traceback (most recent call last):\nTelemetryError: offline\n", rules=rules).incidents == ()


@pytest.mark.parametrize("pattern", ["(a+)+$", "(?:.|..)+[a-c]$", r"^\w{20}"])
def test_a_pattern_that_would_backtrack_or_has_no_literal_still_works(pack, pattern):
    rules = pack(f"[[rule]]\nid = 'x'\nkind = 'hang'\npattern = '{pattern}'\nsummary = 's'\nadvice = 'a'")
    assert scan(("!" + "a" * 5000 + "!\n") * 20, rules=rules).incidents == ()
    assert scan("step 1\n" + "a" * 50 + "\n", rules=rules).root_cause.kind is Kind.HANG


@pytest.mark.parametrize(
    ("before", "after", "reason"),
    [
        ('"exception"', '"oops"', "choose from nan_loss"),
        ("expired(?:", "expired(?!x)(?:", "lookarounds"),
        ("expired(?:", "expired((?:", "not a valid pattern"),
        ("{name}", "{nome}", "{nome} is not a named group"),
        ("advice =", "advise =", "unknown field `advise`"),
        ('kind = "exception"', "", "`kind` is missing"),
        ("'licence", "'|licence", "matches the empty line"),
    ],
)
def test_a_broken_rule_is_refused_with_its_file_and_reason(pack, before, after, reason):
    with pytest.raises(UserError, match=r"mine\.toml: rule 'acme\.licence'") as refusal:
        load_rules(pack(LICENCE.replace(before, after)))
    assert reason in str(refusal.value)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("schema = 2", "schema 2"),
        ("[[rule]", "line 1"),
        ("[[rules]]", "unknown field `rules`"),
        ('silence = ["nothing.such"]', "cannot silence 'nothing.such'"),
        (LICENCE.replace("acme.licence", "shell.killed"), "already used"),
        ("[[progress]]\nid = 'p'\npattern = 'it (?P<speed>\\d+)'", "the group 'speed'"),
    ],
)
def test_a_broken_pack_is_refused(pack, text, reason):
    with pytest.raises(UserError, match=r"mine\.toml") as refusal:
        load_rules(pack(text))
    assert reason in str(refusal.value)


def test_a_missing_pack_and_an_empty_folder_are_refused(tmp_path):
    for path in (tmp_path / "absent.toml", tmp_path):
        with pytest.raises(UserError, match=path.name):
            load_rules([path])


def test_a_folder_gives_its_packs_and_their_progress_formats(pack, tmp_path):
    pack("[[progress]]\nid = 'p'\npattern = 'it (?P<step>\\d+)'")
    assert [entry.pattern for entry in load_rules([tmp_path]).own_progress_formats] == [r"it (?P<step>\d+)"]


BIG_GPUS = """
[[advice]]
id = "acme.big-gpus"
applies_to = ["gpu_oom"]
pattern = 'GPU (?P<card>\\d+)'
advice = "Card {card} is too small: use the partition `big`."
matches = ["out of memory on GPU 3"]
"""


def test_a_users_advice_replaces_the_built_in_advice(pack):
    cause = scan("MPS backend out of memory. GPU 3\n", rules=pack(BIG_GPUS)).root_cause
    assert cause.advice == "Card 3 is too small: use the partition `big`."


def test_built_in_advice_leaves_a_users_rule_alone(pack):
    rules = pack(
        '[[rule]]\nid = "a"\nkind = "gpu_oom"\npattern = "MPS backend"\nsummary = "Full."\nadvice = "Ask Ops."'
    )
    assert scan("MPS backend out of memory\n", rules=rules).root_cause.advice == "Ask Ops."


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [("gpu_oom", "gpu-oom", "neither a rule's id nor a kind"), ("{card}", "{gpu}", "not a named group")],
)
def test_advice_that_cannot_work_is_refused(pack, old, new, problem):
    with pytest.raises(UserError, match=problem):
        load_rules(pack(BIG_GPUS.replace(old, new)))


def test_built_in_advice_applies_to_rules_and_kinds_that_exist():
    named = {name for entry in BUILT_IN.advice for name in entry.applies_to}
    assert named <= {rule.id for rule in BUILT_IN.rules} | set(Kind)
