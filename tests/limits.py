"""Real limits for a job to run into, where the tests may make them."""

import contextlib
import os
import shlex
import subprocess
import uuid

import pytest

from sidecar.system.cgroup import find_cgroup
from tests.live import until

MIB = 1 << 20


@contextlib.contextmanager
def small_disk(folder, options="size=16m"):
    folder.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", folder], capture_output=True).returncode:
        pytest.skip("mounting a tmpfs needs root")
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def with_small_shm(command, size="16m"):
    """The command with mounts of its own, as in a container."""
    wrapper = ["unshare", "--mount", "sh", "-c", f'mount -t tmpfs -o size={size} tmpfs /dev/shm && exec "$@"', "-"]
    if subprocess.run([*wrapper, "true"], capture_output=True).returncode:
        pytest.skip("a mount namespace needs root")
    return [*wrapper, *command]


class MemoryLimit:
    """A cgroup below our own, so that whatever limits us limits it too."""

    def __init__(self, limit_bytes):
        ours = find_cgroup(os.getpid())
        if ours is None or not os.access(ours.levels[0], os.W_OK):
            pytest.skip("making a cgroup needs root and a writable /sys/fs/cgroup")
        self.folder = ours.levels[0] / f"sidecar-test-{uuid.uuid4().hex[:8]}"
        self.folder.mkdir()
        if not (self.folder / ours.layout.limit).exists():
            self.folder.rmdir()
            pytest.skip("our cgroup does not hand the memory controller down")
        (self.folder / ours.layout.limit).write_text(str(limit_bytes))
        with contextlib.suppress(OSError):
            (self.folder / ours.layout.swap_limit).write_text(str(limit_bytes if ours.layout.version == 1 else 0))

    def around(self, command):
        return ["sh", "-c", f'echo $$ > {shlex.quote(str(self.folder))}/cgroup.procs && exec "$@"', "-", *command]

    def close(self):
        def removed():
            for pid in (self.folder / "cgroup.procs").read_text().split():
                os.kill(int(pid), 9)
            self.folder.rmdir()
            return True

        if self.folder.exists():
            until(removed)
