"""One line of a log that may tell of an error."""

from collections.abc import Callable
from functools import cached_property

from msgspec.structs import replace

from sidecar.model import Evidence
from sidecar.observations.errors import MASK
from sidecar.parsing.lines.ranks import rank_of


class LogLine:
    """Rules match `text`, as the job printed it, so that masking never changes a diagnosis.

    Whatever a finding quotes comes from `evidence` or `masked_part`. The line is masked whole, and only when quoted.
    """

    def __init__(self, source: str, number: int, text: str, mask: Callable[[str], str]) -> None:
        self.source, self.number, self.text = source, number, text
        self._mask = mask

    @cached_property
    def rank(self) -> int | None:
        return rank_of(self.text)

    @cached_property
    def evidence(self) -> Evidence:
        return Evidence(self.source, self.number, self._mask(self.text))

    @property
    def stripped_evidence(self) -> Evidence:
        return replace(self.evidence, text=self.evidence.text.strip())

    def with_text(self, text: str) -> "LogLine":
        return LogLine(self.source, self.number, text, self._mask)

    def masked_part(self, start: int, end: int) -> str:
        """`text[start:end]`, with a mask in place of any part of a secret."""
        masked = self.evidence.text
        if masked == self.text:
            return masked[start:end]
        # What stands between the masks is unchanged, and so can be found again in the text.
        kept, *rest = masked.split(MASK)
        parts, at = [kept[start:end]], len(kept)
        for number, kept in enumerate(rest, 1):
            kept_at = len(self.text) - len(kept) if number == len(rest) else self.text.find(kept, at + 1)
            if start < kept_at and at < end:
                parts.append(MASK)
            parts.append(kept[max(0, start - kept_at) : max(0, end - kept_at)])
            at = kept_at + len(kept)
        return "".join(parts)
