import io

from sidecar.engine import Engine
from sidecar.model import Identity
from sidecar.observations import LogChunk, Reading
from sidecar.parsing.errors.signatures import Signatures
from sidecar.render.explain import MAX_LINE_CHARS, Explainer
from sidecar.rules.packs import load_rules

SIGNATURES = Signatures(load_rules())


def explained(*observations):
    out = io.StringIO()
    engine = Engine(Identity("run"), SIGNATURES, explain=Explainer(out, lambda text: engine.redactor.text(text)))
    engine.redactor.learn_environment({"API_KEY": "hunter2hunter2"})
    for observation in observations:
        engine.observe(LogChunk(source="log", data=observation) if isinstance(observation, bytes) else observation)
    engine.finish()
    return out.getvalue().splitlines()


def test_each_line_that_was_understood_has_its_values_and_its_rule():
    assert explained(b"hello\n 81: 3.5, 4.2 avg, 0.1 rate\nval_loss 0.3\nSegmentation fault (core dumped)\n")[:5] == [
        "log:2: 81: 3.5, 4.2 avg, 0.1 rate",
        "    training: step 81, learning rate 0.1, loss = 3.5  [progress.darknet]",
        "log:3: val_loss 0.3",
        "    not training: val_loss = 0.3  [progress.names]",
        "log:4: Segmentation fault (core dumped)",
    ]


def test_a_line_that_only_looks_like_progress_has_the_reason():
    assert explained(b"Namespace(lr=0.1, loss=1.0)\nmy loss was about roughly 0.4\n")[1::2] == [
        "    set aside: it lists settings  [progress.arguments]",
        "    set aside: no number follows a name that means a loss  [progress.names]",
    ]


def test_no_line_of_a_large_log_is_left_out():
    assert len(explained(b"".join(b"step %d loss 0.5 %s\n" % (n, b"." * 99) for n in range(5000)))) == 10_000


def test_a_row_of_a_metrics_file_is_explained():
    row = Reading(source="m.csv", line=2, step=1, losses={"loss": 0.5}, from_file=True)
    assert explained(row) == ["m.csv:2:", "    training: step 1, loss = 0.5"]


def test_text_is_masked_before_it_is_cut_and_cannot_steer_the_terminal():
    line = "step 1 loss 0.5 \u202e\x07".ljust(MAX_LINE_CHARS - 8, "-") + "hunter2hunter2" + "-" * 99
    quote = explained(line.encode() + b"\n")[0]
    assert quote.isprintable()
    assert quote.endswith("…")
    assert "hunter" not in quote
