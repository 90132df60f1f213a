"""An assessment as an incident: what happened, why we think so, what to do next, and the stacks that show it."""

from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from sidecar.detectors.stall.classify import Assessment, Condition
from sidecar.detectors.stall.process_roles import Process, ProcessRoles, Thread
from sidecar.model import Evidence, Incident, Kind, Role, Severity
from sidecar.observations.processes import Frame, Inspection, Wait
from sidecar.rules.frames import FrameKnowledge, FrameMeaning
from sidecar.text import span, step_time

MAX_STACKS = 6
MAX_FRAMES = 20
MAX_RANKS_NAMED = 8

_BLOCKED = {
    Wait.LOCK: "waiting for a lock",
    Wait.SLEEP: "sleeping",
    Wait.POLL: "waiting",
    Wait.READ: "blocked in a read",
    Wait.WRITE: "blocked in a write",
    Wait.SOCKET: "blocked on a socket",
    Wait.FILE_LOCK: "waiting for a file lock",
    Wait.DISK: "blocked on storage",
    Wait.CHILD: "waiting for a child process",
}
_HANG_ADVICE = {
    Wait.LOCK: "Look for a deadlock: find what holds the lock, or should have signalled it, among the other threads.",
    Wait.SOCKET: "Check the service at the other end, and give the call a timeout.",
    Wait.DISK: "Check the file system that it uses, above all a network mount, and the kernel's log.",
    Wait.WRITE: "Find out why nothing reads from that pipe.",
    Wait.FILE_LOCK: "Find the process that holds the lock, with `lslocks`.",
    Wait.CHILD: "Check what the child process is waiting for.",
}
_ANSWERED_FROM_OUTSIDE = (Wait.SOCKET, Wait.FILE_LOCK, Wait.DISK)
_FIRST_COLLECTIVE_ADVICE = (
    "If this is the first collective, the GPUs may be unable to reach each other: try NCCL_P2P_DISABLE=1, and if that "
    "helps, check PCIe ACS and the IOMMU."
)
_IF_NORMAL = "If such a pause is normal for this job, set --stall-after above it."


class Silence(NamedTuple):
    seconds: float
    step: int | None
    step_seconds: float | None

    def __str__(self) -> str:
        after = "" if self.step is None else f" after step {self.step}"
        return f"No progress for {span(self.seconds)}{after}"

    @property
    def usual(self) -> str:
        return f"A step usually takes {step_time(self.step_seconds)}. " if self.step_seconds else ""


class _Words(NamedTuple):
    what: str
    reason: str
    advice: str


def place(frame: Frame) -> str:
    return str(Frame(frame.function, PurePosixPath(frame.file).name, frame.line))


def describe(assessment: Assessment, silence: Silence, severity: Severity, *, begun: bool) -> Incident:
    """`begun`: training is known to be under way."""
    culprit, words = assessment.trainer, _words(assessment)
    on_gpus = culprit.detail.accelerator or assessment.spinning_gpus
    first_collective = not begun and assessment.all_ranks_wait and FrameMeaning.PEER in culprit.meanings and on_gpus
    threads = _threads_to_show(assessment, culprit)
    details: dict[str, Any] = {"silent_seconds": round(silence.seconds), "pid": culprit.pid}
    details["condition"] = assessment.condition.value
    if assessment.worker:
        details["worker_pid"] = assessment.worker.pid
    if assessment.thread and (line := assessment.thread.line):
        details |= {"function": line.function, "file": line.file, "line": line.line}
    if ranks := _ranks(assessment.waiters):
        details["waiting_ranks"] = ranks
    details["stacks"] = [_stack(process, thread) for process, thread in threads]
    return Incident(
        kind=assessment.kind,
        severity=severity,
        summary=f"{silence}: {words.what}.",
        reason=silence.usual + words.reason,
        advice=f"{_FIRST_COLLECTIVE_ADVICE} {words.advice}" if first_collective else words.advice,
        step=silence.step,
        rank=assessment.culprit_rank,
        role=Role.CONSEQUENCE if assessment.condition is Condition.WAITING_FOR_NODE else Role.CAUSE,
        details=details,
        evidence=_evidence(assessment, culprit, threads),
    )


def describe_unseen(silence: Silence, severity: Severity) -> Incident:
    return Incident(
        kind=Kind.HANG,
        severity=severity,
        summary=f"{silence}: the job is stuck, busy with something that prints no progress, or gone.",
        reason=f"{silence.usual}Its processes are not visible, so its log and metrics are all there is to go by.",
        advice=f"Check that the job is still running. Attach with --pid or --match to learn the cause. {_IF_NORMAL}",
        step=silence.step,
        details={"silent_seconds": round(silence.seconds)},
    )


def reason(assessment: Assessment) -> str:
    return _words(assessment).reason


def _words(assessment: Assessment) -> _Words:
    if assessment.condition is Condition.WORKING:
        return _busy(assessment, assessment.trainer)
    if assessment.condition is Condition.STARVED:
        return _starved(assessment, assessment.trainer)
    if assessment.all_ranks_wait:
        return _waiting(assessment, assessment.trainer)
    return _blocked(assessment, assessment.trainer)


def _starved(assessment: Assessment, trainer: Process) -> _Words:
    worker, thread = assessment.worker, assessment.thread
    if worker:
        how = f"and its loader worker (pid {worker.pid}) is {_doing(worker, thread)}"
    elif thread and thread is not trainer.main:
        how = f"and its loader thread is stuck{_at(thread)}"
    else:
        how = _doing(trainer, thread)
    what = f"{_name(trainer)} is {'' if worker or trainer.main else 'probably '}waiting for data, {how}"
    if trainer.main:
        sign = "Two inspections of its stack found it asking the loader for a batch"
    elif worker:
        sign = "There are no stacks, but /proc shows it polling for a batch that the worker has not finished"
    else:
        sign = "There are no stacks, but /proc shows PyTorch, with no loader workers, in an endless read"
    advice = (
        "Check the storage or service that the data comes from, and the sample being read. Give such reads a timeout."
    )
    if worker and worker.stopped:
        advice = f"Resume the worker with `kill -CONT {worker.pid}`, and find out what stopped it."
    elif (worker or trainer).wait is Wait.LOCK and worker:
        advice = "A lock that was held when the worker was forked never opens. Try the `spawn` start method."
    return _Words(what, f"{sign}, while {_idle(assessment)}.{_others(assessment)}", advice)


def _blocked(assessment: Assessment, culprit: Process) -> _Words:
    reason = f"Between two inspections {_idle(assessment)}. {_prospect(assessment)}"
    if not culprit.main:
        reason += " There are no stacks, so the line is unknown, and a wait for data or a peer cannot be ruled out."
    advice = _HANG_ADVICE.get(culprit.wait, "Find out what it is waiting for.")
    if assessment.waker and assessment.condition is Condition.WAITING:
        advice = _HANG_ADVICE[assessment.waker.wait] if assessment.waker.wait in _ANSWERED_FROM_OUTSIDE else ""
        advice = f"{advice or 'Find out what it is waiting for.'} {_IF_NORMAL}"
    if culprit.stopped:
        advice = f"Resume it with `kill -CONT {culprit.pid}`, and find out what stopped it."
    elif not culprit.main:
        advice = f"See where it is with `sudo py-spy dump --pid {culprit.pid}` or a debugger. {_IF_NORMAL}"
    who = _name(culprit) if assessment.stands_out else "the job"
    return _Words(f"{who} is {_doing(culprit, assessment.thread)}", reason + _others(assessment), advice)


def _prospect(assessment: Assessment) -> str:
    """What could wake the job."""
    waker, culprit = assessment.waker, assessment.trainer
    if culprit.stopped:
        return "A stopped process cannot go on by itself."
    if waker is None:
        return "Every thread and child that could wake it waits with no timeout."
    if assessment.condition is Condition.SEEMS_STUCK:
        return "Nothing is seen that could wake it, but a wait with a timeout cannot be ruled out."
    if waker.process is culprit and waker.thread is culprit.main and waker.wait is culprit.wait:
        return "Such a wait may end by itself."
    who = "another thread" if waker.process is culprit else f"process {waker.process.pid} ({waker.process.sample.name})"
    doing = "in a wait that ends" if waker.wait is Wait.LOCK else _BLOCKED.get(waker.wait, "active")
    return f"It may go on by itself, since {who} is {doing}{_at(waker.thread)}."


def _waiting(assessment: Assessment, shown: Process) -> _Words:
    reason = "Two inspections found every rank here at the same place, waiting, with no data moving."
    if not shown.main:
        reason = "Every rank here seems to wait, with no data moving, but there are no stacks to say where."
    if assessment.spinning_gpus:
        reason += " The GPUs read as fully used but show no sign of real work, as in a collective that waits."
    if FrameMeaning.RENDEZVOUS in shown.meanings:
        advice = "Check that every rank was started, and that all of them can reach the master's address and port."
        return _Words(
            f"{_names(assessment.waiters)} waiting for the other ranks to join{_at(shown.main)}", reason, advice
        )
    if assessment.ended_rank is not None:
        what = (
            f"rank {assessment.ended_rank} has exited, and {_names(assessment.waiters)} waiting for it{_at(shown.main)}"
        )
        return _Words(what, reason, "Find out why that rank ended early: an error, or fewer batches than the others.")
    if assessment.condition is Condition.WAITING_FOR_NODE:
        advice = "See the other nodes' reports: the culprit is the rank that is not waiting, or else the network."
        return _Words(
            f"{_names(assessment.waiters)} waiting for a rank on another node{_at(shown.main)}", reason, advice
        )
    advice = (
        "Check that all ranks make the same collective calls in the same order, with equally many batches. "
        "TORCH_DISTRIBUTED_DEBUG=DETAIL and NCCL_DEBUG=INFO show which call differs."
    )
    return _Words(f"all {len(assessment.waiters)} ranks are waiting for each other{_at(shown.main)}", reason, advice)


def _busy(assessment: Assessment, busiest: Process) -> _Words:
    where = f"{_name(busiest)} is busy{_at(assessment.thread)}" if assessment.thread else "the job is still busy"
    sign = "Every inspection found it at the same line, with no data moving" if assessment.still else "It is not idle"
    reason = f"{sign} ({assessment.cores:.0%} of a core): long work, or an endless loop."
    return _Words(where, reason, f"Check whether this much work without a step is expected. {_IF_NORMAL}")


def _name(trainer: Process) -> str:
    return "the trainer" if trainer.rank is None else f"rank {trainer.rank}"


def _ranks(processes: Sequence[Process]) -> list[int]:
    return sorted(process.rank for process in processes if process.rank is not None)


def _names(processes: Sequence[Process]) -> str:
    """The subject of a sentence, with its verb."""
    if len(processes) == 1:
        return f"{_name(processes[0])} is"
    if len(_ranks(processes)) < len(processes) or len(processes) > MAX_RANKS_NAMED:
        return f"{len(processes)} ranks are"
    return f"ranks {', '.join(map(str, _ranks(processes)))} are"


def _others(assessment: Assessment) -> str:
    return f" Meanwhile {_names(assessment.waiters)} only waiting for it." if assessment.waiters else ""


def _idle(assessment: Assessment) -> str:
    return f"it used {assessment.cores:.1%} of a core and moved no data to speak of"


def _at(thread: Thread | None) -> str:
    return f" at {place(thread.line)}" if thread and thread.line else ""


def _doing(process: Process, thread: Thread | None) -> str:
    return ("stopped" if process.stopped else _BLOCKED.get(process.wait, "idle")) + _at(thread)


def _threads_to_show(assessment: Assessment, culprit: Process) -> list[tuple[Process, Thread]]:
    """The guilty thread, its trainer, its waker, the user's other threads, then one waiting rank for each place."""
    threads = [s for s in culprit.threads if s.in_users_code and not s.background]
    places = {waiter.main.frames: waiter for waiter in reversed(assessment.waiters) if waiter.main}
    chosen = [(assessment.worker or culprit, assessment.thread), (culprit, culprit.main)]
    chosen += [(assessment.waker.process, assessment.waker.thread)] if assessment.waker else []
    chosen += [(culprit, thread) for thread in threads[: MAX_STACKS // 2]]
    chosen += [(waiter, waiter.main) for waiter in places.values()]
    return list(dict.fromkeys((process, thread) for process, thread in chosen if thread and thread.frames))[:MAX_STACKS]


def stacks_of(inspection: Inspection, frames: FrameKnowledge) -> list[dict[str, Any]]:
    """The trainers' stacks in the form of `details["stacks"]`, for an incident of any kind."""
    trainers = ProcessRoles(inspection, frames, 0).trainers
    return [_stack(trainer, trainer.main) for trainer in trainers if trainer.main][:MAX_STACKS]


def _stack(process: Process, thread: Thread) -> dict[str, Any]:
    frames = [str(frame) for frame in thread.frames[:MAX_FRAMES]]
    return {"pid": process.pid, "rank": process.rank, "thread": thread.stack.thread, "frames": frames}


def _evidence(assessment: Assessment, culprit: Process, threads: list[tuple[Process, Thread]]) -> tuple[Evidence, ...]:
    def label(process: Process) -> str:
        rank = "" if process.rank is None else f"rank {process.rank}, "
        return f"{rank}{'worker ' if process is assessment.worker else ''}pid {process.pid}"

    if not threads:
        processes = dict.fromkeys(process for process in (assessment.worker, culprit, *assessment.waiters) if process)
        state = "busy" if assessment.condition is Condition.WORKING else None
        return tuple(
            Evidence("processes", None, f"{label(a)} ({a.sample.name}): {state or _doing(a, None)}") for a in processes
        )
    lines = ((process, thread.stack.thread, thread.line) for process, thread in threads)
    return tuple(
        Evidence("stacks", None, f"{label(process)}, {thread}: {line}" + (f": {line.code}" if line.code else ""))
        for process, thread, line in lines
        if line
    )
