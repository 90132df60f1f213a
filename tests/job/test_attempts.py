import pytest

from sidecar.incidents.announcer import Announcer
from sidecar.model import Kind
from sidecar.monitor.stop import StopPolicy
from sidecar.observations import LogChunk, LogEnd
from sidecar.render.style import Style
from sidecar.render.verdict import verdict
from tests.detectors.training import record
from tests.replay import Replay, scan

CRASH = 'Traceback (most recent call last):\n  File "train.py", line 9, in <module>\n{}\n'
RESET = CRASH.format("ConnectionResetError: [Errno 104] Connection reset by peer")
MISSING = CRASH.format("FileNotFoundError: [Errno 2] No such file or directory: 'shard-7'")
STAMP = "[I 2026-01-05 10:00:00,000]"


def steps(first=1, last=40, nan_from=None, line="step {step}/100 loss {loss}"):
    losses = {step: "nan" if step >= (nan_from or last + 1) else f"{2 / step:.4f}" for step in range(first, last + 1)}
    return "".join(line.format(step=step, loss=loss) + "\n" for step, loss in losses.items())


SWEEPS = {
    "tagged": lambda n, **bad: steps(line=f"trial {n} step {{step}} loss {{loss}}", **bad),
    "optuna": lambda n, **bad: steps(**bad) + f"{STAMP} Trial {n} finished with value: 0.1 and parameters: {{}}\n",
    "hydra": lambda n, **bad: f"[2026-01-05 10:00:00,108][HYDRA] \t#{n} : lr=0.{n}\n" + steps(**bad),
    "headed": lambda n, **bad: f"====== Trial {n} ======\n" + steps(line="Epoch {step} loss {loss}", **bad),
}


def sweep(form, *bad):
    return "".join(SWEEPS[form](n, nan_from=21 if n in bad else None) for n in range(4))


def watched(text, code=0):
    job = Replay()
    for line in text.splitlines():
        job.print(line)
        job.wait(0.1)
    return job.exit(code)


def statuses(report):
    return [attempt.status for attempt in report.attempts]


def test_an_ordinary_run_is_one_attempt():
    (attempt,) = scan(steps()).attempts
    assert (attempt.number, attempt.name, attempt.first_step, attempt.last_step) == (1, None, 1, 40)


@pytest.mark.parametrize(
    "log",
    [
        "".join(f"step {step}/20 loss {2 / (20 * epoch + step):.4f}\n" for epoch in range(3) for step in range(1, 21)),
        "".join(f"epoch {epoch} step {step} loss {2 / step:.4f}\n" for epoch in range(3) for step in range(1, 21)),
        "".join(f"[rank{rank}]: step {step - 3 * rank} loss 0.5\n" for step in range(9, 40) for rank in (0, 1)),
        steps(line="epoch {step} loss {loss}") + "Best epoch 1 loss 0.05\n",
        steps(1, 20) + CRASH.format("KeyError: 3").replace("<module>", "step") + steps(21, 40),
    ],
    ids=["epochs without a number", "a running mean", "ranks apart", "a closing summary", "a caught error"],
)
def test_what_only_looks_like_a_new_start_is_none(log):
    assert len(scan(log).attempts) == 1


def test_a_closing_summary_does_not_hide_a_nan():
    report = scan(steps(nan_from=21, line="epoch {step} loss {loss}") + "Best epoch 1 loss 0.05\n")
    assert (report.root_cause.kind, report.progress.epoch) == (Kind.NAN_LOSS, 40)


@pytest.mark.parametrize("read", [scan, watched])
@pytest.mark.parametrize("form", SWEEPS)
@pytest.mark.parametrize("bad", [0, 1, 3])
def test_one_bad_trial_is_a_warning_wherever_it_stands_and_is_named(read, form, bad):
    report = read(sweep(form, bad))
    assert (report.status, statuses(report)) == ("degraded", ["failed" if n == bad else "healthy" for n in range(4)])
    text = verdict(report, Style())
    assert f"3 of 4 trials are fine; trial {bad} went NaN" in text and "Recovered" not in text


@pytest.mark.parametrize("bad", [1, 3])
def test_a_plain_loop_of_equal_runs_is_a_sweep_too(bad):
    report = watched("".join(steps(nan_from=21 if n == bad else None) for n in range(4)))
    assert (report.status, statuses(report).index("failed")) == ("degraded", bad)


def test_a_nan_in_the_second_of_two_stages_or_in_the_last_of_appended_runs_fails_the_run():
    assert watched(steps() + steps(nan_from=21)).status == "failed"
    assert scan(steps() * 3 + steps(nan_from=21)).status == "failed"


@pytest.mark.parametrize("form", SWEEPS)
def test_a_sweep_fails_if_all_its_trials_did_and_none_caused_another(form):
    report = scan(sweep(form, 0, 1, 2, 3))
    assert report.root_cause.kind is Kind.NAN_LOSS and not any(incident.caused_by for incident in report.incidents)


def test_a_sweep_fails_if_its_process_did_and_of_that_trials_cause():
    report = watched(sweep("tagged", 1, 3) + MISSING, code=1)
    assert (report.root_cause.kind, report.root_cause.attempt) == (Kind.NAN_LOSS, 4)


def test_a_trial_that_raised_has_failed_and_the_study_has_not():
    failure = f"{STAMP} Trial 1 failed with parameters: {{}} because of the following error: KeyError(3).\n"
    caught = CRASH.format("KeyError: 3").replace("<module>", "_run_trial")
    report = watched(SWEEPS["optuna"](0) + steps(1, 9) + failure + caught + SWEEPS["optuna"](2))
    assert (report.status, statuses(report)) == ("degraded", ["healthy", "failed", "healthy"])


def test_trials_that_run_side_by_side_are_told_apart():
    lines = (
        f"(train_fn pid={70 + n}) step {step} loss {'nan' if n == 1 and step > 20 else 2 / step}\n"
        for step in range(1, 41)
        for n in range(3)
    )
    report = watched("".join(lines))
    assert (report.status, statuses(report)) == ("degraded", ["healthy", "failed", "healthy"])


@pytest.mark.parametrize("prefix", ["(RayTrainWorker pid=7) ", "(train_fn pid=7) "])
def test_a_lone_ray_actor_is_no_sweep(prefix):
    job = Replay()
    job.print(steps(nan_from=21, line=prefix + "step {step} loss {loss}"))
    assert job.report.status == "failed"


def test_one_trials_nan_stops_nothing_but_is_told_once():
    job, policy, announcer, told = Replay(), StopPolicy((Kind.NAN_LOSS,)), Announcer(), []
    for line in sweep("tagged", 0).splitlines():
        job.print(line)
        job.wait(1)
        assert not policy.plan(job.report, job.now)
        told += announcer.update(job.engine.snapshot())
    assert [(news.event, news.incident.severity) for news in told] == [("opened", "warning")]


def test_rows_that_a_file_brings_late_stay_with_their_trial():
    job = Replay()
    job.print(SWEEPS["tagged"](0).replace(" loss ", "/40 acc "))
    job.observe(*(record(step) for step in range(1, 30)))
    job.print("trial 1 step 1/40\ntrial 1 step 2/40")
    job.observe(*(record(step, float("nan")) for step in range(30, 41)), *(record(step) for step in range(1, 9)))
    assert statuses(job.exit(0)) == ["failed", "healthy"]


def test_the_last_launch_decides_and_no_cause_crosses_launches():
    report = scan(steps() + RESET + steps(31, 60) + MISSING)
    assert "shard-7" in report.root_cause.summary and not any(incident.caused_by for incident in report.incidents)
    assert [(a.status, a.first_step, a.last_step) for a in report.attempts] == [("failed", 1, 40), ("failed", 31, 60)]


def test_a_restart_that_succeeds_is_healthy_and_tells_of_the_earlier_failure():
    job = Replay()
    job.print(steps(nan_from=39) + RESET + steps(31, 100))
    report = job.exit(0)
    assert (report.status, statuses(report), job.engine.snapshot().steps_total) == (
        "healthy",
        ["failed", "healthy"],
        110,
    )
    assert verdict(report, Style()).splitlines()[1].startswith("  Earlier        attempt 1, nan_loss")


@pytest.mark.parametrize("size", [9, 10_000])
@pytest.mark.parametrize(
    ("then", "expected"),
    [
        (MISSING, ["failed", "failed"]),
        (steps(), ["failed", "healthy"]),
        (RESET, ["failed"]),
        ("loss 0.3\n", ["failed"]),
    ],
    ids=["another crash", "training", "a slow rank that loses its peer", "an evaluation"],
)
def test_a_launch_that_is_appended_after_a_crash_is_known_by_the_logs_first_line(size, then, expected):
    opening = "INFO 08-17 19:{}:57 Automatically detected platform cuda.\n"
    log = opening.format(18) + CRASH.format("KeyError: 'params'") + opening.format(29) + then
    assert statuses(scan(*(log[at : at + size] for at in range(0, len(log), size)))) == expected


OPENING = "$ ./go\nLoading the settings from the usual folder\n"
SIGTERM = "FatalError: `Termination signal` is detected by the operating system.\n"


@pytest.mark.parametrize(("lines", "expected"), [(10, ["failed"]), (40, ["failed", "healthy"])])
def test_a_launch_that_shows_no_step_counts_once_it_has_got_further_than_the_one_that_crashed(lines, expected):
    assert statuses(scan(OPENING + MISSING + OPENING + "A document was scored.\n" * lines)) == expected


def test_a_setting_that_looks_like_a_step_does_not_keep_such_a_launch_from_counting():
    log = OPENING + "epoch: 2\n" + MISSING + OPENING + "epoch: 5\n" + "A document was scored.\n" * 40
    assert statuses(scan(log)) == ["failed", "healthy"]


def test_a_launcher_that_reports_the_crash_after_much_output_shows_that_nothing_began():
    log = OPENING + MISSING + OPENING + "A document was scored.\n" * 40 + "ERROR: Job failed with exit code 1\n"
    assert scan(log).root_cause.kind is Kind.EXCEPTION


def test_a_launch_is_known_by_indented_settings_and_after_a_crash_under_a_debugger():
    opening = '{\n  "training_file": "data/all.txt",\n'
    crash = MISSING.replace('"train.py", line 9, in <module>', '"/ide/pydev/pydevd.py", line 14, in _exec')
    assert statuses(scan(opening + crash + opening + CRASH.format("KeyError: 3"))) == ["failed", "failed"]


def test_a_lost_worker_belongs_to_the_next_launch_once_the_shell_has_reported_the_end_of_the_last():
    lost = CRASH.format("ray.exceptions.ActorDiedError: The actor died unexpectedly before finishing this task.")
    report = scan(OPENING + "Segmentation fault (core dumped)\n" + OPENING + lost)
    assert (report.root_cause.kind, report.root_cause.attempt) == (Kind.EXCEPTION, 2)


def test_one_launch_is_not_stopped_twice_with_its_opening_in_between():
    first = OPENING + MISSING + OPENING + SIGTERM
    assert scan(first).root_cause.kind is Kind.EXCEPTION
    assert scan(first + OPENING + SIGTERM).root_cause.kind is Kind.TERMINATED


@pytest.mark.parametrize("error", [MISSING, MISSING.replace("<module>", "fit"), "RuntimeError: CUDA out of memory.\n"])
def test_a_job_that_catches_its_error_and_starts_again_is_never_failing(error):
    job = Replay()
    for line in (steps() + error + steps(1, 9)).splitlines():
        job.print(line)
        job.wait(1)
        assert job.report.status != "failed"
    assert statuses(job.report) == ["failed", "healthy"]


def test_an_evaluations_bar_after_a_crash_is_no_restart():
    bar = "".join(f"{10 * n}%|##  | {n}/10 [00:01<00:01,  2.00it/s]\n" for n in range(1, 11))
    assert scan(steps() + MISSING + bar).status == "failed"


def test_a_new_attempts_first_loss_is_no_spike():
    assert scan(steps(line="Epoch {step} loss {loss}") * 2).incidents == ()


def test_an_error_in_a_log_of_its_own_is_not_put_down_to_an_earlier_launch():
    job = Replay(live=False)
    for source, text in (("job.err", MISSING), ("job.out", steps(line="Epoch {step} loss {loss}") * 2)):
        job.observe(LogChunk(source=source, data=text.encode()), LogEnd(source=source))
    assert job.finish().status == "failed"


def test_a_restarted_monitor_keeps_the_trials():
    first, second = Replay(), Replay()
    first.print(SWEEPS["tagged"](0) + SWEEPS["tagged"](1, nan_from=21) + SWEEPS["tagged"](2, last=9))
    second.engine.restore(first.report, 89, first.engine.history())
    second.print(SWEEPS["tagged"](2, first=10) + SWEEPS["tagged"](3))
    report = second.exit(0)
    assert (report.status, statuses(report)) == ("degraded", ["healthy", "failed", "healthy", "healthy"])


def test_a_launch_that_fails_after_too_few_steps_to_prove_it_is_one_all_the_same():
    report = scan(OPENING + MISSING + OPENING + "loss 0.9\nloss 0.8\n" + CRASH.format("KeyboardInterrupt"))
    assert (report.root_cause.kind, report.root_cause.attempt) == (Kind.TERMINATED, 2)


@pytest.mark.parametrize("size", [9, 10_000])
@pytest.mark.parametrize(
    ("then", "attempts", "cause"),
    [
        (CRASH.format("KeyError: 3"), 2, "KeyError"),
        ("Loading the data\n" + CRASH.format("KeyboardInterrupt"), 2, "Ctrl-C"),
        (CRASH.format("KeyError: 3").replace("train.py", "evaluate.py"), 1, "shard-7"),
        (MISSING, 1, "shard-7"),
        (RESET, 1, "shard-7"),
    ],
    ids=["another error", "a stop", "the next program", "another rank", "a rank that loses its peer"],
)
def test_a_log_that_begins_with_its_crash_is_relaunched_when_that_script_fails_anew(size, then, attempts, cause):
    log = MISSING + then
    report = scan(*(log[at : at + size] for at in range(0, len(log), size)))
    assert len(report.attempts) == attempts and cause in report.root_cause.summary


AS_MODULE = MISSING.replace("  File", '  File "<frozen runpy>", line 198, in _run_module_as_main\n  File')
HYDRA_CRASH = (
    "Error executing job with overrides: [{}]\n"
    + MISSING.replace("<module>", "main")
    + "\nSet the environment variable HYDRA_FULL_ERROR=1 for a complete stack trace.\n"
)


@pytest.mark.parametrize("crash", [AS_MODULE, HYDRA_CRASH.format("")], ids=["python -m", "hydra"])
@pytest.mark.parametrize("flushed", [0, 30])
def test_steps_that_a_dying_process_empties_from_its_buffer_are_no_recovery(crash, flushed):
    assert "shard-7" in scan(steps(1, flushed) + crash + steps(flushed + 1, 90)).root_cause.summary


def test_more_steps_than_a_buffer_holds_were_made_after_the_crash():
    assert scan(AS_MODULE + steps(1, 900, line="step {step} loss {loss}")).root_cause is None


def test_the_error_that_hydra_prints_after_all_jobs_belongs_to_the_job_with_those_overrides():
    report = scan(sweep("hydra") + HYDRA_CRASH.format("'lr=0.1'"))
    assert (report.status, statuses(report)) == ("failed", ["healthy", "failed", "healthy", "healthy"])


@pytest.mark.parametrize(("then", "status"), [("", "degraded"), (CRASH.format("KeyError: 3"), "failed")])
def test_the_last_trials_error_fails_a_study_only_if_optuna_raises_it_again(then, status):
    failure = f"{STAMP} Trial 1 failed with parameters: {{}} because of the following error: KeyError(3).\n"
    caught = CRASH.format("KeyError: 3").replace("<module>", "_run_trial")
    report = scan(SWEEPS["optuna"](0) + steps(1, 9) + failure + caught + then)
    assert (report.status, statuses(report)) == (status, ["healthy", "failed"])


def test_a_nan_that_ends_the_process_fails_a_sweep():
    assert scan(sweep("hydra", 3) + CRASH.format("ValueError: the loss is nan")).root_cause.kind is Kind.NAN_LOSS


@pytest.mark.parametrize("outermost", ["<module>", "run_and_report"])
def test_so_does_one_that_ends_it_through_another_exception(outermost):
    first = CRASH.format("ValueError: the loss is nan").replace("<module>", "sweep")
    last = CRASH.format("ValueError: no values were told").replace("<module>", outermost)
    chain = f"{first}\nDuring handling of the above exception, another exception occurred:\n\n{last}"
    assert scan(sweep("hydra", 3) + chain).root_cause.kind is Kind.NAN_LOSS


def test_a_later_loop_that_counts_from_one_without_a_loss_leaves_the_step_alone():
    assert scan(steps() + "Iter 1: mAP 0.38\nIter 2: mAP 0.51\n").progress.step == 40


def test_steps_that_start_again_after_a_stop_are_a_new_launch():
    report = scan(steps() + SIGTERM + steps())
    assert (report.status, statuses(report)) == ("healthy", ["failed", "healthy"])


def lsf_report(subject, outcome):
    heading = f"Sender: LSF System <lsfadmin@login>\nSubject: Job 7: <otter> in cluster <pond> {subject}\n"
    return heading + "Job <otter> was submitted from host <login>\n" + "module load cuda\n" * 30 + outcome + "\n"


EXITED, DONE = lsf_report("Exited", "Exited with exit code 1."), lsf_report("Done", "Successfully completed.")


@pytest.mark.parametrize("size", [9, 10_000])
@pytest.mark.parametrize(
    ("log", "cause"),
    [
        (steps() + EXITED, Kind.EXIT_ERROR),
        (steps() + MISSING + EXITED, Kind.EXCEPTION),
        (EXITED + steps() + MISSING + EXITED, Kind.EXCEPTION),
        (MISSING + EXITED + DONE, None),
    ],
    ids=["only the report", "a crash", "a log that begins with a report", "a silent success"],
)
def test_the_last_of_lsfs_reports_decides(size, log, cause):
    found = scan(*(log[at : at + size] for at in range(0, len(log), size))).root_cause
    assert (found and found.kind) is cause


@pytest.mark.parametrize("run", [scan, watched])
@pytest.mark.parametrize(("last", "status"), [(40, "degraded"), (500, "healthy")])
def test_training_after_a_crash_before_any_step_is_a_second_launch_clear_once_past_a_buffer(run, last, status):
    report = run(MISSING + steps(last=last, line="step {step} loss {loss}"))
    assert (report.status, statuses(report)) == (status, ["failed", "healthy"])


@pytest.mark.parametrize(
    "log",
    [
        MISSING + "Epoch 1/10\n",
        MISSING + "".join(f" {n}0%|#| {n}/10 [00:0{n}<00:01, 1.00it/s]\n" for n in range(1, 10)),
        "".join(f"[rank1]: {line}\n" for line in MISSING.splitlines()) + steps(),
    ],
    ids=["a heading", "a bare bar", "one rank's crash"],
)
def test_less_than_a_new_run_of_training_does_not_clear_an_early_crash(log):
    report = scan(log)
    assert report.status != "healthy" and len(report.attempts) == 1


@pytest.mark.parametrize("ahead", [0, 1, 12])
def test_a_trials_first_steps_may_reach_us_before_the_study_reports_the_end_of_the_last(ahead):
    replay = Replay()
    for trial in range(4):
        replay.print(steps(ahead + 1 if trial else 1, nan_from=21 if trial == 1 else None), end="")
        if trial < 3:
            replay.print(steps(1, ahead), end="")
        replay.print(f"{STAMP} Trial {trial} finished with value: 0.1 and parameters: {{}}", source="stderr")
    report = replay.exit(0)
    assert [attempt.name for attempt in report.attempts] == [f"trial {n}" for n in range(4)]
    assert statuses(report) == ["healthy", "failed", "healthy", "healthy"]


def test_epochs_that_are_announced_on_their_own_lines_are_no_trials_though_each_begins_high():
    epochs = [f"Epoch {epoch}/9\n" + steps(nan_from=21 if epoch == 4 else None) for epoch in range(1, 5)]
    report = watched("".join(epochs))
    assert (report.status, len(report.attempts), report.progress.epoch) == ("failed", 1, 4)
