"""Real sidecars that share a folder. Their jobs are plain scripts that act the parts of ranks."""

import json

from tests.live import stepping, until

LOST_PEER = "raise RuntimeError('[../third_party/gloo/gloo/transport/tcp/pair.cc:534] Connection closed by peer')"
KEEPS_STEPPING = "while not os.path.exists('go'): i += 1; print(f'step {i} loss 1.0'); time.sleep(.05)"


def start(lab, endings, *flags):
    nodes = []
    for rank, ending in enumerate(endings):
        with open(lab.folder / f"{rank}.log", "ab") as log:
            command, env = stepping(5, then=f"{KEEPS_STEPPING}\n{ending}"), {"RANK": str(rank), "WORLD_SIZE": "2"}
            nodes.append(lab.watch(command, "--name", "big", "--job-dir", "jobs", *flags, env=env, stderr=log))
    until(lambda: all(node.status()["job"] for node in nodes))
    (lab.folder / "go").touch()
    return nodes


def test_a_crash_is_one_line_one_message_and_one_row(lab, receiver):
    nodes = start(lab, [LOST_PEER, "ctypes.string_at(0)"], "--webhook", receiver.url)
    victim, culprit = (node.finish() for node in nodes)
    assert victim["root_cause"]["kind"] == "collective_failure"
    assert victim["job"]["root_cause"] == culprit["job"]["root_cause"] == culprit["root_cause"]
    assert [node.process.returncode for node in nodes] == [1, -11]
    assert [body["incident"]["kind"] for body in receiver.bodies() if body["event"] == "opened"] == ["segfault"]
    logs = [(lab.folder / f"{rank}.log").read_text().splitlines() for rank in range(2)]
    lines = [{line for line in log if line.startswith("sidecar: job big has failed: segfault on ")} for log in logs]
    assert lines[0] == lines[1] and len(lines[0]) == 1

    [row] = lab.sidecar("runs").stdout.splitlines()[1:]
    assert row.split()[:5] == [culprit["run_id"], "big", "exited", "failed", "segfault"] and "2 nodes" in row
    assert json.loads(lab.sidecar("report", "big", "--json").stdout)["run_id"] == culprit["run_id"]


def test_a_stop_on_one_node_stops_all_with_one_exit_status(lab):
    flags = "--stop-on", "hang", "--stall-after", "2"
    nodes = start(lab, ["time.sleep(600)", KEEPS_STEPPING.replace("go", "never")], *flags)
    assert [node.finish()["state"] for node in nodes] == ["stopped"] * 2
    assert [node.process.returncode for node in nodes] == [75, 75]


def test_a_folder_that_cannot_be_made_costs_only_the_joint_verdict(lab, receiver):
    (lab.folder / "file").touch()
    done = lab.sidecar("watch", "--job-dir", "file/jobs", "--webhook", receiver.url, "--", *stepping(2, then="1 / 0"))
    assert done.returncode == 1 and "Cannot use the job's folder" in done.stderr
    assert [body["event"] for body in receiver.bodies()] == ["opened", "finished"]


def test_a_good_end_is_one_message_and_a_silent_nodes_page_has_the_loss(lab, receiver):
    flags = "--name", "big", "--job-dir", "jobs", "--notify", f"json://{receiver.address}", "--notify-end"
    commands = stepping(5, then=KEEPS_STEPPING), ["sh", "-c", "until [ -e go ]; do sleep .1; done"]
    nodes = [lab.watch(command, *flags, env={"no_proxy": "127.0.0.1"}) for command in commands]
    until(lambda: all(node.status()["job"] for node in nodes))
    (lab.folder / "go").touch()
    _, silent = (node.finish() for node in nodes)
    [told] = receiver.bodies()
    assert told["title"] == "Ended: big finished healthy" and "loss 1" in told["message"]
    lab.sidecar("report", silent["run_id"], "--html", "run.html")
    assert 'aria-label="Loss"' in (lab.folder / "run.html").read_text()
