"""Records a short run as the monitor does."""

from msgspec.structs import replace

from sidecar.incidents.announcer import changes_between
from sidecar.outputs.record import Record
from sidecar.record.archive import run_folder
from tests.live import until
from tests.replay import Replay

RUN_ID = "20270115-080000-abcd"


def recorded(state, losses, run_id=RUN_ID, finish=True):
    replay, before = Replay(), ()

    def snapshot():
        taken = replay.engine.snapshot()
        return replace(taken, report=replace(taken.report, run_id=run_id))

    output = Record(run_folder(state, run_id), replay.engine.history)
    for step, loss in enumerate(losses, 1):
        replay.print(f"step {step} loss {loss}")
        latest = snapshot()
        output.update(latest, changes_between(before, latest.report.incidents))
        before = latest.report.incidents
    if finish:
        replay.exit(0)
        output.finish(snapshot())
    until(lambda: not output.pending())
    return snapshot().report, output
