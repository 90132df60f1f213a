import ast
from collections import defaultdict

from tests.live import ROOT


def test_no_two_classes_share_a_name():
    places = defaultdict(list)
    for path in (ROOT / "sidecar").rglob("*.py"):
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ClassDef):
                places[node.name.lstrip("_")].append(path.name)
    assert {name: paths for name, paths in places.items() if len(paths) > 1} == {}
