"""Numbers as programs print them.

A line's *shape* is the line with every digit made a 0. The patterns of this package are written for shapes.
"""

import math

Span = tuple[int, int]

TO_SHAPE = bytes.maketrans(b"123456789", b"000000000")

INTEGER = r"(?:0{1,3}(?:,000){1,4}(?!0)|0{1,18}+)"
# A date or the next rank's line may be glued to a value, so it does not always end at a word boundary.
_DECIMALS = r"\.(?:0{1,24}?(?=0000[-/]00[-/]00)|0{1,60}+|(?![A-Za-z.]))"
_NON_FINITE = (
    r"(?:\.?(?:nan|NaN|Nan)(?:\(s?ind\)|x{3,9})?(?:(?![a-z_])|(?=step|epoch|iter|train|loss))"
    r"|[Ii]nf(?:inity|x{3,9})?(?![a-z_])|(?:NAN|INF)(?![A-Za-z_])|0\.#(?:QNAN|IND|INF)0*)"
)
VALUE = rf"[-+]?(?:{_NON_FINITE}|(?:0{{1,3}}(?:,000){{1,4}}(?![0.])|0++)(?:{_DECIMALS})?(?:[eE][-+]?0{{1,3}})?|\.0++)"

NON_FINITE_CANDIDATES = (
    rb"[^A-Za-z](nan|NaN|Nan)([^a-z_]|xxx|step|epoch|iter|train|loss)",
    rb"[^A-Za-z][Ii]nf((inity)?[^a-z_]|xxx)",
    rb"[^A-Za-z](NAN|INF)[^A-Za-z_]",
    rb"1\.#(QNAN|IND|INF)",
)
"""The same spellings, for the fast pass over real lines."""

_MULTIPLES = {"k": 1e3, "K": 1e3, "M": 1e6, "G": 1e9, "T": 1e12}


def number(text: str) -> float:
    """Also reads `1,000`, `2K`, PaddleOCR's `nanxxx`, and Windows's `-nan(ind)` and `1.#INF`. Raises ValueError."""
    try:
        return float(text)
    except ValueError:
        if "inf" in text.lower():
            return -math.inf if text.startswith("-") else math.inf
        if "#" in text or "nan" in text.lower():
            return math.nan
        text = text.replace(",", "")
        return float(text[:-1]) * _MULTIPLES[text[-1]] if text[-1:] in _MULTIPLES else float(text)


def is_non_finite(text: str) -> bool:
    return "n" in text or "N" in text


def all_finite(values: dict[str, float]) -> bool:
    return all(map(math.isfinite, values.values()))
