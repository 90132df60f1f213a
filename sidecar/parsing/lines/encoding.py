"""Text as people save it, to valid UTF-8."""

import webencodings


class Utf8Transcoder:
    """Takes a stream in any pieces. It is UTF-8 unless a byte order mark says otherwise; stray bytes are replaced."""

    def __init__(self) -> None:
        self._decoder = webencodings.IncrementalDecoder("utf-8", errors="replace")

    def feed(self, data: bytes, *, final: bool = False) -> bytes:
        text: str = self._decoder.decode(data, final)
        return text.encode()
