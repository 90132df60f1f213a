"""An HTTP receiver whose URL may hold secrets."""

import base64
import calendar
import email.utils
import http.client
import time
import urllib.error
import urllib.request
from collections.abc import Mapping
from email.message import Message
from http import HTTPStatus
from urllib.parse import quote, unquote_to_bytes, urlsplit, urlunsplit

from sidecar import __version__
from sidecar.outputs.retry import DeliveryError, RejectedError

TIMEOUT_SECONDS = 10
LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")
BAD_CONTENT = (HTTPStatus.BAD_REQUEST, HTTPStatus.REQUEST_ENTITY_TOO_LARGE, HTTPStatus.UNPROCESSABLE_ENTITY)
URL_PUNCTUATION = "%/:=&?~+!$,;'@()*[]"


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """Following one would hand the credentials and the report to another host, or turn the POST into an empty GET."""

    def redirect_request(self, *_: object, **__: object) -> None:
        return None


class Endpoint:
    """Sends single requests. Its errors name the receiver's origin at most, never the rest of the URL."""

    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        credentials, _, address = parts.netloc.rpartition("@")
        self._parts = parts._replace(netloc=address, fragment="")
        self.origin = f"{parts.scheme}://{address}"
        """The part of the URL that may be shown."""
        self._headers = {"User-Agent": f"training-sidecar/{__version__}"}
        if credentials:
            pair = unquote_to_bytes(credentials if ":" in credentials else f"{credentials}:")
            self._headers["Authorization"] = f"Basic {base64.b64encode(pair).decode()}"

    def send(self, body: bytes, headers: Mapping[str, str], *, method: str = "POST", path: str = "") -> None:
        """Raises `DeliveryError` unless the answer is 2xx. `path` is added to the URL's own, if that lacks it."""
        parts = self._parts
        if path:
            parts = parts._replace(path=parts.path.rstrip("/").removesuffix(path) + path)
        parts = parts._replace(path=quote(parts.path, URL_PUNCTUATION), query=quote(parts.query, URL_PUNCTUATION))
        request = urllib.request.Request(urlunsplit(parts), body, {**self._headers, **headers}, method=method)
        proxies = urllib.request.ProxyHandler({} if parts.hostname in LOOPBACK_HOSTS else None)
        try:
            urllib.request.build_opener(proxies, _NoRedirects).open(request, timeout=TIMEOUT_SECONDS).close()
        except urllib.error.HTTPError as answer:
            answer.close()
            raise refusal(answer.code, answer.headers) from None
        except urllib.error.URLError as error:
            raise _unreachable(error.reason) from None
        except OSError as error:
            raise _unreachable(error) from None


def refusal(status: int, headers: Message | Mapping[str, str]) -> DeliveryError:
    """The error for an answer other than 2xx. The receiver's own words are left out: they often quote the request."""
    words = f"it answered {status} {http.client.responses.get(status, '')}".rstrip()
    if HTTPStatus.MULTIPLE_CHOICES <= status < HTTPStatus.BAD_REQUEST:
        words += ", and redirects are not followed; give the final URL"
    error = RejectedError if status in BAD_CONTENT else DeliveryError
    return error(words, _retry_after(headers.get("Retry-After", "").strip(), headers.get("Date", "")))


def _retry_after(value: str, receivers_date: str) -> float:
    """The header in seconds. A date is measured from the receiver's own, since its clock may differ from ours."""
    if value.isdecimal():
        return float(value)
    if (until := _http_date(value)) is None:
        return 0.0
    return max(0.0, until - (_http_date(receivers_date) or time.time()))


def _http_date(text: str) -> float | None:
    try:
        return calendar.timegm(email.utils.parsedate_to_datetime(text).utctimetuple())
    except (ValueError, OverflowError):
        return None


def _unreachable(reason: object) -> DeliveryError:
    if isinstance(reason, TimeoutError):
        return DeliveryError(f"no answer within {TIMEOUT_SECONDS} s")
    return DeliveryError(getattr(reason, "strerror", None) or f"the connection failed ({type(reason).__name__})")
