from pathlib import Path

import pytest

from sidecar.toml_files import parse_toml, read_toml_bytes

DEEP = 50_000
REFUSED = {
    "arrays": ("a = " + "[" * DEEP + "]" * DEEP, "nested too deeply"),
    "inline tables": ("a = " + "{a=" * DEEP + "1" + "}" * DEEP, "nested too deeply"),
    "dotted key": ("a." * DEEP + "a = 1", "nested too deeply"),
    "quoted header": ("[[" + "'a' . \"b\"." * DEEP + "a]]", "nested too deeply"),
    "inline dotted key": ("x = {b = 1, " + "a." * DEEP + "a = 1}", "nested too deeply"),
    "short keys, many times": ("x = " + ("{" + "a." * 90 + "a=") * 200 + "1" + "}" * 200, "nested too deeply"),
    "decimal": ("a = " + "9" * DEEP, "too many digits"),
    "hexadecimal": ("a = 0x" + "f" * DEEP, "too many digits"),
}


@pytest.mark.parametrize(("text", "reason"), REFUSED.values(), ids=list(REFUSED))
def test_what_would_crash_or_stall_the_parser_is_refused(text, reason):
    with pytest.raises(ValueError, match=reason):
        parse_toml(text.encode())


def test_a_file_without_end_is_refused():
    with pytest.raises(ValueError, match="larger than 8 MiB"):
        parse_toml(read_toml_bytes(Path("/dev/zero")))


def test_another_encoding_is_named_with_its_line():
    with pytest.raises(ValueError, match="line 2 is not UTF-8"):
        parse_toml('a = 1\nb = "caf\xe9"'.encode("latin-1"))


def test_dots_in_a_value_are_no_nesting():
    dots = "a." * 500
    assert parse_toml(f'\ufeffa.b = "{dots}"\r\n'.encode()) == {"a": {"b": dots}}
