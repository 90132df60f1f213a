"""Which checkpoint is named, with the results of reading them given by the test."""

import os

from sidecar.incidents.announcer import Announcement
from sidecar.incidents.store import IncidentStore
from sidecar.model import Incident, Kind, Severity
from sidecar.observations import JobExit
from sidecar.observations.checkpoints import CheckpointChecked, CheckpointCopied, CheckpointGone, CheckpointSeen
from sidecar.render import message
from sidecar.render.metrics import exposition
from sidecar.render.page import page
from sidecar.render.style import Style
from sidecar.render.verdict import verdict
from tests.replay import Replay


class Run(Replay):
    def __init__(self, *, keeping=False):
        super().__init__()
        self.tracker = self.engine.job.checkpoints
        self.tracker.keeping = keeping
        self.contents, self.read = {}, []

    def train(self, first, last, loss=None, extra=""):
        for step in range(first, last + 1):
            self.wait(10, tick=10)
            self.print(f"step {step} loss {loss or 1 + 1 / step} {extra}")

    def save(self, name, state="good", age=-0.1, **fields):
        path, version = f"/out/{name}", int(self.now)
        nan = {"nan_tensor": "fc.weight", "nan_in_parameter": True} if state == "ruined" else {}
        self.contents[path] = CheckpointChecked(path=path, version=version, state=state, reason="Read.", **nan | fields)
        self.observe(CheckpointSeen(path=path, version=version, saved_at=self.now - age))

    def work(self):
        while paths := self.tracker.request().check:
            self.read.append(os.path.basename(paths[0]))
            self.observe(self.contents[paths[0]])

    def end(self, code=0):
        self.observe(JobExit(code=code))
        self.engine.finish()
        self.work()
        return self.report


def saving_every_ten(run, states, nan_from=1000):
    for index, state in enumerate(states):
        for step in range(10 * index + 1, 10 * index + 11):
            run.train(step, step, "nan" if step >= nan_from else None)
        run.save(f"checkpoint-{10 * index + 10}", state)


def test_a_healthy_run_reads_nothing_and_exports_its_last_save():
    saving_every_ten(run := Run(), ["good", "good"])
    report = run.end()
    assert not run.read and report.resume_from is None
    assert [(entry.step, entry.state) for entry in report.checkpoints] == [(10, "unverified"), (20, "unverified")]
    assert b"sidecar_checkpoint_last_saved_timestamp_seconds{" in exposition(run.engine.snapshot())
    assert run.engine.snapshot().checkpoint_saved_at == run.now + 0.1


def test_the_newest_are_read_first_up_to_the_first_good_one():
    saving_every_ten(run := Run(), ["good", "good", "ruined", "incomplete"], nan_from=35)
    assert run.report.resume_from is None and "being checked" in run.report.root_cause.advice
    report = run.end()
    assert run.read == ["checkpoint-40", "checkpoint-30", "checkpoint-20"]
    assert report.resume_advice == (
        "Resume from /out/checkpoint-20 (step 20, checked); this later one is ruined: checkpoint-30; "
        "this later one is incomplete: checkpoint-40. That loses 20 steps and 3 min."
    )
    assert report.root_cause.advice.endswith(report.resume_advice) and "an earlier one" not in report.root_cause.advice


def test_when_none_survives_the_option_is_mentioned_only_if_it_would_have_helped():
    for first, would_have_helped in (("good", True), ("ruined", False)):
        saving_every_ten(run := Run(), [first, "ruined"], nan_from=15 if would_have_helped else 5)
        run.observe(CheckpointGone(path="/out/checkpoint-10"))
        report = run.end()
        assert report.resume_from is None and "resume" not in report.root_cause.advice.lower()
        assert ("--keep-checkpoint" in report.resume_advice) is would_have_helped


def test_another_format_is_judged_against_the_gradients_first_nan():
    run = Run()
    for name, first, loss, norm in (("a", 1, None, 1), ("b", 11, None, "nan"), ("c", 21, "nan", "nan")):
        run.train(first, first + 9, loss, f"grad_norm {norm}")
        run.save(f"{name}.keras", "unverified")
    report = run.end()
    assert "a.keras (about step 10, weights not checked, but saved before the first bad sign)" in report.resume_advice
    assert "probably ruined: it was saved after the first bad sign, at step 11" in report.checkpoints[1].reason


def test_output_that_comes_in_batches_still_places_a_checkpoint():
    run = Run()
    for first in (1, 21):
        run.wait(1)
        run.print(
            "\n".join(f"step {step} loss {'nan' if step >= 33 else 1 / step}" for step in range(first, first + 20))
        )
    for name, age in (("a.keras", 0.5), ("b.keras", 0.25)):
        run.save(name, "unverified", age=age)
    report = run.end()
    assert [entry.step for entry in report.checkpoints] == [30, 35] and report.resume_from == "/out/a.keras"


def test_a_finite_checkpoint_from_after_a_divergence_is_ruined():
    saving_every_ten(run := Run(), ["good"] * 4)
    diverged = Incident(kind=Kind.DIVERGENCE, severity=Severity.CRITICAL, summary="", advice="", step=30)
    IncidentStore(run.engine.table).put("test", diverged)
    report = run.end()
    assert run.read == ["checkpoint-20"] and report.resume_from == "/out/checkpoint-20"
    assert [entry.state for entry in report.checkpoints] == ["unverified", "good", "ruined", "ruined"]


def test_steps_that_start_again_with_each_epoch():
    run = Run()
    for epoch in (1, 2, 3):
        for step in range(1, 51):
            run.wait(1)
            run.print(f"epoch {epoch} step {step}/50 loss {'nan' if (epoch, step) >= (3, 5) else 1 / (epoch + step)}")
        run.save(f"model-{epoch}.keras", "unverified")
    report = run.end()
    assert [(entry.epoch, entry.step) for entry in report.checkpoints] == [(1, 50), (2, 100), (3, 150)]
    assert report.resume_from == "/out/model-2.keras" and "loses 50 steps" in report.resume_advice


def test_a_check_that_ran_out_of_time_says_so():
    (run := Run()).train(1, 12)
    run.save("last.pt", "unverified", partial=True, step=10)
    run.observe(run.contents["/out/last.pt"])
    assert "(step 10, only a sample checked)" in run.exit(139, "SIGSEGV").resume_advice


def test_one_bad_gradient_has_the_last_good_checkpoint_kept_even_after_its_removal():
    saving_every_ten(run := Run(keeping=True), ["good", "good"])
    run.train(21, 21, extra="grad_norm nan")
    run.observe(CheckpointGone(path="/out/checkpoint-20", held=True))
    run.work()
    assert run.tracker.request().keep == "/out/checkpoint-20" and not run.report.incidents
    original = run.contents["/out/checkpoint-20"]
    run.observe(CheckpointCopied(path=original.path, version=original.version, copy="/safe/checkpoint-20", done=True))
    assert run.tracker.request().keep is None
    report = run.end(1)
    assert report.resume_from == "/safe/checkpoint-20"

    successor = Run()
    successor.engine.restore(report, 21, run.engine.history())
    assert successor.report.resume_from == report.resume_from
    assert successor.report.root_cause.advice.count("Resume from") == 1


def test_a_nan_that_is_only_in_the_weights():
    run = Run()
    for epoch, state in enumerate(["good", "ruined", "ruined", "good"]):
        run.wait(100, tick=100)
        run.save(f"epoch-{epoch}.pt", state)
        run.work()
        assert run.report.status == ("failed" if state == "ruined" else "degraded" if epoch else "healthy")
    assert [incident.summary for incident in run.report.incidents] == [
        "The weights saved in epoch 1 in epoch-1.pt hold NaN."
    ]


def test_a_nan_in_what_may_be_data_raises_nothing():
    (run := Run()).save("output.pt", "ruined", nan_tensor="x", nan_in_parameter=False)
    assert run.end().status == "healthy" and run.read


def test_a_nan_that_the_job_trains_on_with_raises_nothing():
    run = Run(keeping=True)
    for step in (10, 20):
        run.train(step - 9, step)
        run.save(f"checkpoint-{step}", "ruined")
    assert not run.end().incidents and len(run.read) == 2


def test_the_loss_takes_over_from_the_weights_once_it_shows_the_nan():
    (run := Run()).save("last.pt", "ruined")
    run.work()
    run.train(1, 3, "nan")
    assert [incident.key for incident in run.report.incidents] == ["loss:nan"]


def test_a_trial_is_not_resumed_from_another_trials_checkpoint_nor_failed_by_it():
    for first_loss, first_state, code, kinds in ((None, "good", 1, ["exit_error"]), ("nan", "ruined", 0, ["nan_loss"])):
        run = Run(keeping=True)
        run.train(1, 10, first_loss, "trial 1")
        run.save("trial-1/last.pt", first_state)
        run.train(1, 10, None, "trial 2")
        report = run.end(code)
        assert report.resume_from is None and [incident.kind for incident in report.incidents] == kinds


def test_a_save_that_a_full_disk_cut_short_is_not_the_last_save():
    saving_every_ten(run := Run(), ["good"])
    saved_at = run.engine.snapshot().checkpoint_saved_at
    run.train(11, 20)
    run.save("checkpoint-20", "incomplete")
    run.print("OSError: [Errno 28] No space left on device")
    run.wait(5)
    run.work()
    assert run.engine.snapshot().checkpoint_saved_at == saved_at


def test_a_run_that_begins_above_zero_was_resumed():
    for steps, expected in (((210, 220), range(200, 211)), ((10, 20), range(0)), ((1, 2), range(0))):
        run = Run()
        for step in steps:
            run.train(step, step)
        assert run.tracker.timeline.resumed_within == expected


def test_the_verdict_the_page_and_a_message_each_say_it_once():
    saving_every_ten(run := Run(), ["good", "ruined"], nan_from=15)
    report = run.end()
    news = Announcement("opened", report.root_cause)
    for text in (verdict(report, Style()), page(report, run.engine.history()), message.body(news, report, 2000)):
        assert text.count("Resume from /out/checkpoint-10 (step 10, checked)") == 1
