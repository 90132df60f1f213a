"""Runs as each Python of a watched job starts, because this folder is first in its PYTHONPATH.

It makes standard output line-buffered, as on a terminal, and then gives way to the job's own `sitecustomize`. Any
Python from 2.7 on must be able to run it, so it has no annotations, and imports only what `site` has loaded already.
"""

import os
import sys


def flush_each_line():
    out = sys.stdout
    if hasattr(out, "reconfigure"):
        out.reconfigure(line_buffering=True)
    elif hasattr(out, "buffer"):  # before 3.7
        out.__init__(out.buffer, out.encoding, out.errors, "\n", True)


def allow_syncing_of_relayed_files():
    """A pipe that stands in for a shared file refuses `os.fsync`, which the file would have accepted."""
    pipes, fstat = os.environ.get("TRAINING_SIDECAR_PIPES", "").split(), os.fstat

    def tolerant(sync):
        def tolerant_sync(fd):
            try:
                sync(fd)
            except OSError:
                status = fstat(fd.fileno() if hasattr(fd, "fileno") else fd)
                if str(status.st_dev) + ":" + str(status.st_ino) not in pipes:
                    raise

        return tolerant_sync

    if pipes:
        os.fsync, os.fdatasync = tolerant(os.fsync), tolerant(os.fdatasync)


def keep_the_working_folder_importable(folder):
    """Where PYTHONPATH is unset, a script's `PYTHONPATH=$PYTHONPATH:/x` makes an empty entry: the working folder.

    Our entry then stands in its place, marked by a final slash. At the end of the path, the folder hides no module.
    """
    entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    if folder + os.sep in entries and len(entries) > 1 and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def main():
    folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if entry.rstrip(os.sep) != folder]
    for step in (flush_each_line, allow_syncing_of_relayed_files, lambda: keep_the_working_folder_importable(folder)):
        try:  # noqa: SIM105 (importing contextlib would show in the job)
            step()
        except Exception:
            pass
    _kept_alive = sys.modules.pop("sitecustomize")  # Python 2 empties a module that nothing refers to
    __import__("sitecustomize")  # if the job has none, `site` expects the ImportError


main()
