"""A monitor that writes down the frames it gets and misbehaves on request. Run as a script, it is a relay with it.

Its config is JSON: {"on": [[text in a frame, Python to run then]...], "at_start", "at_exit": Python, "pause": seconds}.
"""

import json
import os
import socket
import sys
import time
from pathlib import Path

from sidecar.relay.protocol import FrameReader, Message, frame


def main(fd):
    link, reader, config = socket.socket(fileno=fd), FrameReader(), {}
    names = {**Message.__members__, "os": os, "time": time}
    names["send"] = lambda message, payload=b"": link.sendall(frame(message, payload))
    with open("frames", "ab", buffering=0) as record:
        while data := link.recv(1 << 16):
            for message, payload in reader.feed(data):
                record.write(frame(message, payload))
                if message is Message.START:
                    start = json.loads(payload)
                    config, names["restarts"] = json.loads(start["config"]), start["restarts"]
                    Path(f"monitor-{start['restarts']}").write_text(str(os.getpid()))
                    exec(config.get("at_start", ""), names)
                elif message is Message.EXIT:
                    exec(config.get("at_exit", "send(DONE)"), names)
                else:
                    for text, action in config.get("on", []):
                        if text.encode() in payload:
                            exec(action, names)
            time.sleep(config.get("pause", 0))


if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[2])
    from sidecar.relay import main as relay
    from sidecar.relay import supervisor

    supervisor.MODULE = "tests.relay.stand_in"
    settings = json.loads(sys.argv[1])
    for name, value in settings.get("constants", {}).items():
        module, constant = name.split(".")
        assert hasattr(sys.modules[f"sidecar.relay.{module}"], constant)
        setattr(sys.modules[f"sidecar.relay.{module}"], constant, value)
    relay.run(sys.argv[2:], sys.argv[1], pty=settings.get("pty", False), set_env=settings.get("set_env", True))
