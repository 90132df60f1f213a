import json
import os
import socket
from types import SimpleNamespace

from sidecar.outputs.discovery import DiscoveryEntry
from tests.live import get, stepping, until
from tests.outputs.story import Story


def entry_for(folder, url):
    story = Story(DiscoveryEntry(folder, SimpleNamespace(url=url)))
    story.show()
    until(lambda: not story.output.pending())


def targets(folder):
    return sorted(target for path in folder.glob("*.json") for target in json.loads(path.read_text())[0]["targets"])


def test_each_task_on_a_node_is_listed_for_as_long_as_it_is_served(lab):
    folder = lab.folder / "targets"
    tasks = [lab.watch(stepping(1, then="gate('end')"), "--discovery-dir", folder) for _ in range(2)]
    until(lambda: targets(folder) == sorted(task.address for task in tasks))
    assert all("sidecar_run_info" in get(f"http://{target}/metrics") for target in targets(folder))
    (lab.folder / "end").touch()
    for task in tasks:
        task.finish()
    assert os.listdir(folder) == []


def test_a_listener_on_every_address_is_listed_by_the_hosts_name(tmp_path):
    entry_for(tmp_path, "http://0.0.0.0:9743/")
    entry_for(tmp_path, "http://[::1]:9744/")
    assert targets(tmp_path) == sorted([f"{socket.gethostname()}:9743", "[::1]:9744"])


def test_only_our_own_abandoned_entries_are_removed(tmp_path):
    entry_for(tmp_path, "http://127.0.0.1:1/")
    (tmp_path / "sidecar-mine-2.json").write_text('[{"targets": ["mine:2"]}]')
    for path in tmp_path.iterdir():
        os.utime(path, (0, 0))
    entry_for(tmp_path, "http://127.0.0.1:3/")
    assert targets(tmp_path) == ["127.0.0.1:3", "mine:2"]
