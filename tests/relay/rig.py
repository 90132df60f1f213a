"""Runs the relay with a stand-in monitor, and plays a user at a terminal."""

import contextlib
import json
import os
import shlex
import subprocess
import sys
import termios
from pathlib import Path

import psutil

from sidecar.relay.protocol import FrameReader, Message
from tests.live import python, until

PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}


def relay(command, **config):
    return [sys.executable, str(Path(__file__).with_name("stand_in.py")), json.dumps(config), *command]


def job(source):
    """In `source`, `mark(name)` writes the job's pid to a file and `gate(name)` waits for a file."""
    return python(
        "import os, signal, sys, time\n"
        "def mark(name):\n    with open(name + '~', 'w') as file: file.write(str(os.getpid()))\n"
        "    os.rename(name + '~', name)\n"
        "def gate(name):\n    while not os.path.exists(name): time.sleep(.01)\n" + source
    )


def run(lab, command, **options):
    """The return code, standard output and standard error."""
    process = lab.start(command, **PIPES | options)
    out, err = process.communicate(timeout=60)
    return process.returncode, out, err


def marked(lab, name):
    """Waits for the file, and returns the pid in it."""
    return int(until((lab.folder / name).read_text))


def release(lab, name):
    (lab.folder / name).touch()


def frames(lab, *kinds):
    found = FrameReader().feed((lab.folder / "frames").read_bytes())
    return [(kind, _short(kind, payload)) for kind, payload in found if kind in kinds or not kinds]


def _short(kind, payload):
    """Of an EXIT frame, only the return code."""
    return str(json.loads(payload)["returncode"]).encode() if kind is Message.EXIT else payload


def payloads(lab, *kinds):
    return [payload for _, payload in frames(lab, *kinds)]


def state(pid):
    try:
        return psutil.Process(pid).status()
    except psutil.NoSuchProcess:
        return None


def has_ended(pid):
    return state(pid) in (None, psutil.STATUS_ZOMBIE)


def named(lab, name, besides=()):
    """Waits for the live process of ours that `ps` shows under this name."""

    def find():
        for process in lab.processes():
            with contextlib.suppress(psutil.Error):
                if process.cmdline()[:1] == [name] and process.pid not in besides:
                    return process.pid
        return None

    return until(find)


def witness_of(process):
    children = psutil.Process(process.pid).children
    return until(lambda: next((c.pid for c in children() if _is_live_witness(c)), None))


def _is_live_witness(process):
    with contextlib.suppress(psutil.Error):
        return process.cmdline()[:1] == ["signal-witness"] and process.status() == psutil.STATUS_SLEEPING
    return False


class Console:
    """A command on a real pseudo-terminal, as the leader of its session."""

    def __init__(self, lab, command, env=None):
        self.master, slave = os.openpty()
        os.set_blocking(self.master, False)
        self.resize(24, 100)
        self.screen, self._seen = b"", 0
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), slave)
        self.process = lab.start(command, env, **streams, start_new_session=False, preexec_fn=lambda: os.login_tty(0))
        os.close(slave)

    @classmethod
    def shell(cls, lab):
        console = cls(lab, ["bash", "--norc", "--noediting", "-ib"], {"PS1": "ready> ", "HISTFILE": ""})
        console.expect("ready> ")
        return console

    def enter(self, command, after=""):
        """Runs it through a script, which keeps its text off the screen."""
        script = Path(psutil.Process(self.process.pid).cwd(), "command.sh")
        script.write_text(f"exec {shlex.join(command)}\n")
        self.type(f"bash command.sh {after}\n")

    def type(self, keys):
        os.write(self.master, keys.encode())

    def resize(self, rows, columns):
        termios.tcsetwinsize(self.master, (rows, columns))

    def expect(self, text):
        """Waits for the text, after what was expected last."""
        try:
            until(lambda: text.encode() in self._read()[self._seen :], 30)
        except AssertionError:
            raise AssertionError(f"no {text!r} in {self.screen[self._seen :]!r}") from None
        self._seen = self.screen.index(text.encode(), self._seen) + len(text.encode())

    def finish(self):
        until(lambda: self._read() is not None and self.process.poll() is not None)
        self._read()
        os.close(self.master)
        return self.process.returncode

    def _read(self):
        with contextlib.suppress(OSError):
            while data := os.read(self.master, 1 << 16):
                self.screen += data
        return self.screen
