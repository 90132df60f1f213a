"""Tests that need stacks, and a way to have them really refused."""

import os

import pytest

from sidecar.system.pyspy import stack_access
from tests.live import require

needs_stacks = pytest.mark.skipif(not stack_access()[0], reason="this system refuses ptrace")

_UNTRACEABLE = (
    "import ctypes, os, runpy, sys\n"
    "ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)\n"  # PR_SET_DUMPABLE, which forks inherit
    "del sys.argv[0]; sys.path.insert(0, os.path.dirname(sys.argv[0]))\n"
    "runpy.run_path(sys.argv[0], run_name='__main__')"
)


def untraceable(command):
    """The Python script as a process that shows no more than another user's does."""
    return [command[0], "-c", _UNTRACEABLE, *command[1:]]


def without_the_right_to_trace():
    """The words to put before a command, since root may trace anything."""
    return [require("setpriv"), "--bounding-set", "-sys_ptrace"] if os.geteuid() == 0 else []
