import msgspec
import pytest

from sidecar.model import Report
from sidecar.record.archive import EVENTS, FORMAT, Event
from sidecar.record.names import distinct_names


@pytest.mark.parametrize(
    "runs",
    [
        [("/a", "train.py --lr 1", "train.py"), ("/a", "train.py --lr 1", "train.py")],
        [("/u/vit", "train.py", "vit/train.py"), ("/u/gpt", "train.py --lr 1", "gpt/train.py")],
        [("/vit/src", "train.py", "vit/src/train.py"), ("/gpt/src", "train.py", "gpt/src/train.py")],
        [
            ("/a", "vit/train.py", "vit/train.py"),
            ("/a", "gpt/train.py", "gpt/train.py"),
            ("/a", "train.py", "train.py"),
        ],
        [
            ("/a", "train.py --amp --lr 1 --shift -2 seed=1", "train.py seed=1"),
            ("/a", "train.py --amp --lr 1 --shift -2 seed=2", "train.py --lr 1 seed=2"),
            ("/a", "train.py --amp --lr 2 --shift -2 seed=2", "train.py --lr 2"),
            ("/a", "train.py --amp --lr 1 --shift -3 seed=3", "train.py --shift -3"),
        ],
        [
            ("/a", "train.py", "train.py"),
            ("/a", f"train.py --out /{'x' * 90}/run-7", "train.py --out /xxxxxxxx…xxxxxxxxxx/run-7"),
        ],
        [("/a", "train.py", "train.py"), (None, None, "train.py")],
    ],
)
def test_a_shared_name_grows_by_only_what_differs(tmp_path, runs):
    recorded = []
    for number, (folder, command, _) in enumerate(runs):
        (record := tmp_path / str(number)).mkdir()
        if command:
            (record / EVENTS).write_bytes(msgspec.json.encode(Event(FORMAT, "started", 0, command=f"python {command}")))
        recorded.append((record, Report(run="train.py", working_dir=folder, state="exited", status="healthy")))
    assert distinct_names(recorded) == [name for *_, name in runs]
