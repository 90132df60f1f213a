"""An executed Jupyter notebook as a log: what its cells printed, without their source."""

import html
import re

import msgspec

MAX_NOTEBOOK_BYTES = 256 << 20
_START = re.compile(rb'\s*\{\s*"cells"\s*:')
_TABLE_ROW = re.compile(r"<tr[^<>]*>")
_TABLE_CELL = re.compile(r"<t[dh](?: [^<>]*)?>([^<]*)")

Text = str | list[str]


class _Display(msgspec.Struct):
    plain: Text = msgspec.field(default="", name="text/plain")
    html: Text = msgspec.field(default="", name="text/html")


class _CellOutput(msgspec.Struct):
    text: Text = ""
    data: _Display = msgspec.field(default_factory=_Display)
    traceback: list[str] = []
    ename: str = ""
    evalue: str = ""


class _Cell(msgspec.Struct):
    outputs: list[_CellOutput] = []


class _Notebook(msgspec.Struct):
    cells: list[_Cell]


def is_notebook(name: str, head: bytes) -> bool:
    return name.endswith(".ipynb") or (bool(_START.match(head)) and b'"cell_type"' in head)


def outputs_of(notebook: bytes) -> bytes:
    """Raises ValueError, with the end of a sentence, if the notebook is damaged or has no output."""
    try:
        cells = msgspec.json.decode(notebook.decode(errors="replace"), type=_Notebook).cells
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"it is not a whole notebook of format 4 ({error})") from None
    printed = ("".join(map(_printed, cell.outputs)) for cell in cells)
    text = "".join(_ended(part) for part in printed if part)
    if not text:
        raise ValueError("it is a notebook with no outputs; save it after it has run")
    return text.encode()


def _printed(output: _CellOutput) -> str:
    if output.ename:
        return "\n" + _ended("\n".join(output.traceback or [f"{output.ename}: {output.evalue}"]))
    if "<th>Training Loss</th>" in (table := "".join(output.data.html)):
        return _trainer_table(table)
    if shown := "".join(output.data.plain):
        return "\n" + _ended(shown)
    return "".join(output.text)  # a stream's line may go on in the next output


def _trainer_table(table: str) -> str:
    """In a notebook, Hugging Face's Trainer shows its losses only as an HTML table."""
    names, *rows = [_TABLE_CELL.findall(row) for row in _TABLE_ROW.split(table)[1:]] or [[]]
    lines = (", ".join(f"{name}: {cell}" for name, cell in zip(names, row, strict=False)) for row in rows)
    return "\n" + html.unescape("".join(f"{line}\n" for line in lines))


def _ended(text: str) -> str:
    return text if text.endswith("\n") else f"{text}\n"
