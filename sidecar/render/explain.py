"""`scan --explain`: what was read from each line and by which rule, and why a line was set aside."""

from collections.abc import Callable
from typing import TextIO

from sidecar.observations import Ignored, Observation, Reading
from sidecar.observations.errors import Finding, Milestone
from sidecar.observations.numerics import Overflow
from sidecar.render.style import Style
from sidecar.render.words import printable

MAX_LINE_CHARS = 240


class Explainer:
    """Writes each observation as the line's own text, and under it what was made of that."""

    def __init__(self, stream: TextIO, mask: Callable[[str], str]) -> None:
        self._stream, self._mask = stream, mask
        self._style = Style.of(stream)
        self._quoted: tuple[str, str] | None = None

    def __call__(self, observation: Observation) -> None:
        match observation:
            case Reading():
                text, meaning, rule = observation.text, _values(observation), observation.rule
            case Finding():
                text = observation.evidence[0].text if observation.evidence else ""
                meaning, rule = _error(observation), observation.rule
            case Overflow():
                scale = "" if observation.scale is None else f", loss scale {observation.scale:g}"
                text, meaning, rule = observation.text, f"skipped update{scale}", observation.rule
            case Ignored():
                text, meaning, rule = observation.text, f"set aside: {observation.why}", observation.rule
            case Milestone() if observation.means != "paused":
                text, meaning, rule = "", f"the job says: {observation.means}", ""
            case _:
                return
        place = observation.source if observation.line is None else f"{observation.source}:{observation.line}"
        if self._quoted != (place, text):
            self._quoted = place, text
            quote = f"{self._shown(place)}: {self._shown(text, MAX_LINE_CHARS)}".rstrip()
            self._stream.write(self._style.paint(quote, "aside") + "\n")
        self._stream.write(f"    {self._shown(meaning)}" + (f"  [{self._shown(rule)}]\n" if rule else "\n"))

    def _shown(self, text: str, limit: int | None = None) -> str:
        """Masked first and cut afterwards, so that no cut can leave part of a secret."""
        text = printable(self._mask(text).encode(errors="replace").decode())
        return text if limit is None or len(text) <= limit else text[: limit - 1] + "…"


def _values(reading: Reading) -> str:
    values = {
        "rank": reading.rank,
        "epoch": _of_total(reading.epoch, reading.total_epochs),
        "step": _of_total(reading.step, reading.total_steps),
        "learning rate": reading.learning_rate,
        "gradient norm": reading.grad_norm,
    }
    parts = [f"{name} {value}" for name, value in values.items() if value is not None]
    parts += [f"{name} = {value}" for name, value in reading.losses.items()]
    return f"{'training' if reading.training else 'not training'}: {', '.join(parts) or 'a sign of life'}"


def _of_total(count: float | None, total: int | None) -> str | None:
    if count is None:
        return None
    return f"{count} of {total}" if total else str(count)


def _error(finding: Finding) -> str:
    parts = [str(finding.kind), str(finding.role)]
    if finding.rank is not None:
        parts.append(f"rank {finding.rank}")
    if finding.count > 1:
        parts.append(f"{finding.count:,} times")
    return f"error: {', '.join(parts)}"
