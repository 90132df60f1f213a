"""On a real terminal. Each scenario also runs unwrapped, which shows that it asks for the right thing."""

import os
import signal
import termios

import psutil
import pytest

from sidecar.relay.protocol import Message
from tests.live import until
from tests.relay.rig import Console, has_ended, job, marked, payloads, relay, release, state


@pytest.fixture(params=[list, relay], ids=["unwrapped", "wrapped"])
def wrap(request):
    return request.param


def test_the_screen_gets_the_same_bytes(lab, wrap):
    source = "print(*map(os.isatty, range(3)), *os.get_terminal_size()); os.write(2, b'a\\rb\\x1b[K\\xff\\n')"
    console = Console(lab, wrap(job(source)))
    assert console.finish() == 0 and console.screen == b"True True True 100 24\r\na\rb\x1b[K\xff\r\n"


def test_input_and_pdb_work(lab, wrap):
    console = Console(lab, wrap(job("name = input('name? ')\nbreakpoint()\nprint('hello', name)")))
    for prompt, answer in [("name? ", "ada\n"), ("(Pdb) ", "p name * 2\n"), ("'adaada'", "c\n")]:
        console.expect(prompt)
        console.type(answer)
    console.expect("hello ada")
    assert console.finish() == 0


def test_ctrl_c_arrives_once(lab, wrap):
    source = (
        "signal.signal(signal.SIGINT, lambda *_: os.write(1, b'interrupted'))\n"
        "signal.signal(signal.SIGUSR1, lambda *_: sys.exit(4))\nprint('ready'); gate('never')"
    )
    console = Console(lab, wrap(job(source)))
    console.expect("ready")
    console.type("\x03")
    console.expect("interrupted")
    console.process.send_signal(signal.SIGUSR1)
    assert console.finish() == 4 and console.screen.count(b"interrupted") == 1


def test_the_monitor_hears_of_ctrl_c_before_the_exit(lab):
    console = Console(lab, relay(["sh", "-c", "echo ready; exec sleep 600"]))
    marked(lab, "monitor-0")
    console.expect("ready")
    console.type("\x03")
    assert console.finish() == -signal.SIGINT and payloads(lab, Message.SIGNAL, Message.EXIT) == [b"2", b"-2"]


def test_ctrl_z_and_fg_and_a_resize_meanwhile(lab, wrap):
    source = "mark('ready'); print('started')\nwhile os.get_terminal_size().columns != 77: time.sleep(.01)\nexit(5)"
    console = Console.shell(lab)
    console.enter(wrap(job(source)))
    console.expect("started")
    pid = marked(lab, "ready")
    for last in (False, True):
        console.type("\x1a")
        console.expect("Stopped")
        assert state(pid) == psutil.STATUS_STOPPED
        if last:
            console.resize(30, 77)
        console.type("fg; echo code $?\n")
        until(lambda: state(pid) != psutil.STATUS_STOPPED)
    console.expect("code 5")


def test_a_background_job_that_reads_stops_until_fg(lab, wrap):
    console = Console.shell(lab)
    console.enter(wrap(job("print('from behind'); gate('go'); print(input().upper())")), after="&")
    console.expect("from behind")
    release(lab, "go")
    console.expect("Stopped")
    console.type("fg\nquiet\n")
    console.expect("QUIET")


def test_a_resize_is_signalled_with_the_new_size_in_place(lab, wrap):
    source = "signal.signal(signal.SIGWINCH, lambda *_: os.write(1, b'%dx%d' % os.get_terminal_size()))\n"
    console = Console(lab, wrap(job(source + "print('ready'); gate('never')")))
    console.expect("ready")
    console.resize(40, 132)
    console.expect("132x40")


def test_modes_set_on_standard_output_reach_the_keyboard(lab, wrap):
    source = (
        "import termios, tty\nbefore = termios.tcgetattr(1); tty.setcbreak(1)\n"
        "key = os.read(0, 1); termios.tcsetattr(1, termios.TCSADRAIN, before); print('got', key)"
    )
    console = Console.shell(lab)
    before = termios.tcgetattr(console.master)
    console.enter(wrap(job(source)))
    until(lambda: not termios.tcgetattr(console.master)[3] & termios.ICANON)
    console.type("q")
    console.expect("got b'q'\r\nready> ")
    assert termios.tcgetattr(console.master) == before


def test_closing_the_terminal_hangs_the_job_up(lab, wrap):
    console = Console(lab, wrap(job("mark('ready'); gate('never')")))
    pid = marked(lab, "ready")
    os.close(console.master)
    assert console.process.wait(60) == -signal.SIGHUP and has_ended(pid)


def test_a_job_that_ignores_the_hang_up_outlives_its_terminal(lab):
    source = "signal.signal(signal.SIGHUP, signal.SIG_IGN); mark('ready'); gate('go'); print('still here')"
    console = Console(lab, relay(job(source)))
    marked(lab, "ready")
    os.close(console.master)
    release(lab, "go")
    assert console.process.wait(60) == 74 and b"".join(payloads(lab, Message.MERGED)) == b"still here\n"


def test_a_prompt_is_shown_again_below_a_notice(lab):
    console = Console(lab, relay(job("input('name? ')"), on=[["name?", "send(NOTICE, b'NOTICE\\n')"]]))
    console.expect("name? \r\nNOTICE\r\nname? ")
