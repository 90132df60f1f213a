"""The job starts and ends as it would have unwrapped."""

import os
import resource
import signal
import subprocess

import pytest

from sidecar.relay.protocol import Message
from tests.live import until
from tests.relay.rig import PIPES, frames, job, marked, relay, release, run


@pytest.mark.parametrize(
    ("script", "code"),
    [("exit 0", 0), ("exit 3", 3), ("exit 139", 139), ("kill -9 $$", -9), ("kill -INT $$", -2), ("kill -PIPE $$", -13)],
)
def test_the_relay_ends_as_the_job_did(lab, script, code):
    assert run(lab, relay(["sh", "-c", script])) == (code, b"", b"")
    assert frames(lab)[-1] == (Message.EXIT, b"%d" % code)


def test_a_crash_leaves_no_core_of_the_relay(lab):
    def allow_cores():
        resource.setrlimit(resource.RLIMIT_CORE, (resource.getrlimit(resource.RLIMIT_CORE)[1],) * 2)

    process = lab.start(relay(["sh", "-c", "ulimit -c 0; kill -SEGV $$"]), preexec_fn=allow_cores)
    status = os.waitpid(process.pid, 0)[1]
    assert os.WTERMSIG(status) == signal.SIGSEGV and not os.WCOREDUMP(status)


@pytest.mark.parametrize(
    ("name", "code", "reason"),
    [
        ("no-such-program", 127, "command not found"),
        ("", 127, "command not found"),
        ("./missing", 127, "No such file or directory"),
        ("./orphaned", 127, "its interpreter was not found"),
        ("./plain", 126, "Permission denied"),
        ("./binary", 126, "Exec format error"),
        ("/", 126, "Is a directory"),
    ],
)
def test_a_command_that_cannot_run_ends_as_in_a_shell(lab, name, code, reason):
    for file, text, mode in [("plain", "", 0o644), ("orphaned", "#!/nowhere\n", 0o755), ("binary", "\0\0", 0o755)]:
        (lab.folder / file).write_text(text)
        (lab.folder / file).chmod(mode)
    assert run(lab, relay([name])) == (code, b"", f"sidecar: {name}: {reason}\n".encode())


def test_a_script_without_a_first_line_is_run_by_the_shell(lab):
    (lab.folder / "train").write_text('echo "$1"')
    (lab.folder / "train").chmod(0o755)
    assert run(lab, relay(["./train", "two words"])) == (0, b"two words\n", b"")


def test_the_environment_is_the_users_even_where_python_changes_its_own(lab):
    env = {"LANG": "C", "LC_ALL": "", "ODD": "a=b\n\udcff"}
    assert run(lab, relay(["env", "-0"], set_env=False), env=env) == run(lab, ["env", "-0"], env=env)


def test_a_fault_handler_setting_of_the_users_stands_and_python_is_not_unbuffered(lab):
    show = ["sh", "-c", 'echo "[$PYTHONUNBUFFERED] [$PYTHONFAULTHANDLER]"']
    assert run(lab, relay(show))[1] == b"[] [1]\n"
    assert run(lab, relay(show), env={"PYTHONFAULTHANDLER": ""})[1] == b"[] []\n"


def test_ignored_and_blocked_signals_are_inherited(lab):
    def prepare():
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGCHLD):
            signal.signal(number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])

    show = ["grep", "^Sig[BI]", "/proc/self/status"]
    for options in ({}, {"preexec_fn": prepare}):
        assert run(lab, relay(show), **options) == run(lab, show, **options)


@pytest.mark.parametrize("redirection", ["", "7</dev/null", "<&-", "2>&-", "<&- 2>&- 3>&1"])
def test_the_job_has_the_descriptors_that_it_was_given_and_no_others(lab, redirection):
    shell, show = ["sh", "-c", f'exec "$@" {redirection}', "sh"], ["ls", "/proc/self/fd"]
    assert run(lab, shell + relay(show)) == run(lab, shell + show)


def test_with_standard_output_closed_the_job_fails_as_it_would_have(lab):
    shell = ["sh", "-c", 'exec "$@" >&-', "sh"]
    wrapped = run(lab, shell + relay(["env", "echo", "lost"]))
    assert wrapped == run(lab, [*shell, "env", "echo", "lost"]) and wrapped[0] == 1


def test_a_descriptor_that_the_job_closes_is_closed(lab):
    theirs, ours = os.pipe()
    command = relay(job(f"os.close({ours}); os.close(1); os.close(0); mark('closed'); gate('go')"))
    process = lab.start(command, pass_fds=[ours], stdin=subprocess.PIPE, bufsize=0, **PIPES)
    os.close(ours)
    with open(theirs, "rb") as extra:
        assert extra.read() == process.stdout.read() == b""
    marked(lab, "closed")
    with pytest.raises(BrokenPipeError):
        process.stdin.write(b"unwanted")
    release(lab, "go")
    assert process.wait(60) == 0


def test_an_orphan_does_not_hold_the_relay_and_can_go_on_writing(lab):
    process = lab.start(relay(job("if not os.fork(): gate('go'); print('late')")), **PIPES)
    assert process.wait(60) == 0
    release(lab, "go")
    assert process.communicate(timeout=60) == (b"late\n", b"")
    until(lambda: not lab.processes())


def test_an_orphan_that_writes_elsewhere_holds_no_reader(lab):
    command = relay(["sh", "-c", "sleep 600 >/dev/null 2>&1 & echo done"], at_exit="send(CARRY_ON, b'0')")
    assert run(lab, command) == (0, b"done\n", b"")
