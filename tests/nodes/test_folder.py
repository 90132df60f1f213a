import os

from sidecar.nodes.folder import JobFolder, job_folder_name
from sidecar.nodes.messages import NodeMessage

NODE = NodeMessage(run_id="20270115-080000-3fa2")


def test_old_launches_are_removed_but_nothing_of_the_users(tmp_path):
    ours, abandoned = (JobFolder(tmp_path, job_folder_name(job_id, [])) for job_id in ("../a b", "other"))
    for launch in range(1, 6):
        ours.write_node(launch, NODE)
    abandoned.write_node(1, NODE)
    (tmp_path / "checkpoints").mkdir()
    (next(tmp_path.glob("job-*_b-*-1")) / "notes.txt").touch()
    for folder in (*tmp_path.glob("job-other-*"), tmp_path / "checkpoints"):
        os.utime(folder, (0, 0))
    ours.remove_old(5)
    assert ours.launches() == [5, 4, 3, 1] and abandoned.launches() == []
    assert (tmp_path / "checkpoints").exists() and len(list(tmp_path.rglob("notes.txt"))) == 1


def test_the_files_are_private(tmp_path):
    JobFolder(tmp_path, job_folder_name("118", [])).write_node(1, NODE)
    assert [path.stat().st_mode & 0o077 for path in (*tmp_path.iterdir(), *tmp_path.rglob("*.json"))] == [0, 0]
