from sidecar.incidents.announcer import changes_between
from sidecar.outputs.notices import MAX_NOTICES, Notices
from sidecar.render.style import Style
from tests.replay import Replay

TRACEBACK = "Traceback (most recent call last):\nKeyError: 'image'"


class Terminal(Replay):
    def __init__(self):
        super().__init__()
        self.said, self._before = [], ()
        self._notices = Notices(self.said.append, Style())

    def publish(self, after=0):
        self.wait(after)
        snapshot = self.engine.snapshot()
        self._notices.update(snapshot, changes_between(self._before, snapshot.report.incidents))
        self._before = snapshot.report.incidents

    def train(self, steps, loss):
        for step in steps:
            self.print(f"step {step} loss {loss}")
            self.publish(after=0.1)


def test_a_nan_is_told_once_and_so_is_its_end():
    terminal = Terminal()
    terminal.train(range(1, 30), "nan")
    terminal.train(range(30, 60), 0.5)
    assert [text.split(":")[1] for text in terminal.said] == [" CRITICAL nan_loss", " resolved nan_loss"]


def test_an_error_that_ends_the_job_is_left_to_the_verdict():
    terminal = Terminal()
    terminal.print(TRACEBACK)
    terminal.publish(after=1)
    terminal.exit(1)
    terminal.publish()
    assert terminal.said == []


def test_a_flapping_incident_does_not_fill_the_jobs_log():
    terminal = Terminal()
    for start in range(1, 1000, 20):
        terminal.train([start], "nan")
        terminal.train(range(start + 1, start + 20), 0.5)
    assert 0 < sum("CRITICAL" in text for text in terminal.said) <= MAX_NOTICES
