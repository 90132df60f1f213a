import json
import subprocess

import apprise
import pytest
import requests
from apprise.plugins.dingtalk import NotifyDingTalk
from apprise.plugins.feishu import NotifyFeishu
from apprise.plugins.pagerduty import PAGERDUTY_API_LOOKUP, PagerDutyRegion
from apprise.plugins.slack import NotifySlack

from sidecar.model import Evidence, Kind, Progress, UserError
from sidecar.outputs.notify import PAGER_SCHEMES, Notifier, check_notify_urls
from tests.live import python, until
from tests.outputs.story import Story, failure, resolved, warning
from tests.receivers import Mailbox

MARKUP = '<!channel> <@U123> @everyone <at user_id="all">x</at> [y](http://example.test) <b>z</b> `c`'
MARKED_UP = failure(
    summary=f"{MARKUP}\r\nBcc: other@example.test\r\n\r\n# Hi", evidence=(Evidence("stderr", 1, MARKUP),)
)


@pytest.fixture(autouse=True)
def local_services(receiver, monkeypatch):
    """The real plugins, with the local receiver in the place of their services."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(NotifySlack, "webhook_url", receiver.url)
    monkeypatch.setattr(NotifyDingTalk, "notify_url", receiver.url + "/{token}")
    monkeypatch.setattr(NotifyFeishu, "notify_url", receiver.url + "/{token}")
    monkeypatch.setitem(PAGERDUTY_API_LOOKUP, PagerDutyRegion.US, f"{receiver.url}/pager")


def deliver(url, *incidents, **fields):
    story = Story(Notifier(url), **fields)
    story.end(*incidents)
    until(lambda: not story.output.pending())


def warn_fail_and_recover(url):
    story = Story(Notifier(url))
    story.show(warning(Kind.SLOWDOWN), seconds=10)
    story.show(warning(Kind.SLOWDOWN), failure(id=2), seconds=10)
    story.end(warning(Kind.SLOWDOWN), resolved(failure(id=2)))
    until(lambda: not story.output.pending(), 10)


def test_chat_hears_of_warnings_and_recoveries_but_a_pager_only_of_failures(receiver):
    for url in (f"json://{receiver.address}/chat", "pagerduty://integrationkey@apikey"):
        warn_fail_and_recover(url)
    chat, [page] = ([json.loads(r.body) for r in receiver.accepted if r.path == path] for path in ("/chat", "/pager"))
    assert [(body["type"], body["title"]) for body in chat] == [
        ("warning", "Warning: slowdown in resnet-7"),
        ("failure", "Failed: nan_loss in resnet-7"),
        ("success", "Resolved: nan_loss in resnet-7"),
    ]
    assert page["payload"]["severity"] == "critical" and "step 11 loss nan" in page["payload"]["summary"]


@pytest.mark.parametrize(
    "url",
    [
        "ilert://il1api0123456789abcdef",
        "squadcast://0123456789abcdef0123456789abcdef01234567",
        "xmatters://0123-4567@acme.xmatters.test/01234567-89ab-cdef-0123-456789abcdef",
        "firehydrant://eyJhbGciOiJIUzI1NiJ9.abcdef.012345",
        "betterstack://0123456789abcdef/me@example.test",
        "jira://0123456789abcdef/@ada",
        "opsgenie://0123456789abcdef/@ada",
        "goalerts://goalert.example.test/01234567-89ab-cdef-0123-456789abcdef",
    ],
)
def test_an_on_call_service_hears_only_of_the_failure(monkeypatch, url):
    sent = []

    def accept(adapter, request, **_):
        sent.append(f"{request.url} {request.body}")
        response = requests.Response()
        response.status_code, response._content = 200, b'{"requestId": "1"}'
        return response

    monkeypatch.setattr(requests.adapters.HTTPAdapter, "send", accept)  # nothing leaves the process
    warn_fail_and_recover(url)
    [page] = sent
    assert "Failed" in page and "nan_loss" in page


def test_apprise_knows_every_scheme_that_we_take_for_a_pager():
    assert set(apprise.plugins.N_MGR.schemas()) >= PAGER_SCHEMES


@pytest.mark.parametrize("incidents", [(), (failure(Kind.TERMINATED),)])
def test_a_healthy_end_and_a_ctrl_c_send_nothing(receiver, incidents):
    deliver(f"json://{receiver.address}", *incidents)
    assert not receiver.requests


@pytest.mark.parametrize("form", ["", "?format=markdown"])
@pytest.mark.parametrize(
    "url", ["slack://T1JJ3T3L2/A1BRTD4JD/TIiajkdnlazkcOXr", "dingtalk://abcdef12", "feishu://abc123"]
)
def test_log_text_is_neither_markup_nor_a_mention_in_chat(receiver, url, form):
    deliver(url + form, MARKED_UP, run="<!here>")
    [payload] = receiver.bodies()
    text = json.dumps(payload, ensure_ascii=False)
    assert "node" in text and "everyone" in text and "channel" in text
    assert [live for live in ("<!", "<@", "@everyone", "<at", "](", "<b>", "`", "\\n# Hi") if live in text] == []


def test_log_text_adds_no_header_recipient_or_tag_to_a_mail():
    with Mailbox() as box:
        url = f"mailto://127.0.0.1:{box.port}?from=sidecar@example.test&to=me@example.test&mode=insecure"
        deliver(url, MARKED_UP, run="a\r\nBcc: other@example.test")
    [mail] = box.mails
    assert box.recipients == ["me@example.test"] and mail["Bcc"] is None
    assert mail["Subject"].startswith("Failed: nan_loss in a Bcc")
    content = mail.get_body().get_content()
    assert "step 11" in content.replace("&nbsp;", " ") and "<b>" not in content


def test_a_refusing_service_is_named_without_its_secret_and_tried_again(receiver):
    receiver.answers = [403]
    story = Story(Notifier(f"json://me:SECRET@{receiver.address}/SECRET"))
    story.show(failure(), seconds=3)
    assert until(story.output.problem) == "Could not deliver to notify URL 1 (json://…): it answered 403 Forbidden."
    until(lambda: len(receiver.accepted) == 1 and not story.output.problem())


def test_a_redirect_is_not_followed(receiver):
    receiver.answers, receiver.location = [307], f"{receiver.url}/elsewhere"
    deliver(f"json://{receiver.address}/hook", failure())
    assert {request.path for request in receiver.requests} == {"/hook"}


@pytest.mark.parametrize("url", ["nosuch://SECRET", "slack://SECRET", "SECRET", "json://[SECRET"])
def test_an_unusable_url_is_refused_without_quoting_it(url, capfd):
    with pytest.raises(UserError, match="notify URL 2") as refusal:
        check_notify_urls(["json://127.0.0.1", url])
    assert "SECRET" not in str(refusal.value) + "".join(capfd.readouterr())


def test_apprise_takes_no_memory_until_there_is_something_to_say():
    source = (
        "import sys, sidecar.outputs.notify as notify; urls = ['json://127.0.0.1']\n"
        "notify.Notifier(urls[0]); print('apprise' in sys.modules)"
    )
    assert subprocess.check_output(python(source), text=True) == "False\n"


def told_with_the_end(receiver, *incidents, earlier=0, url=None, **fields):
    """The incidents began `earlier` seconds before the end."""
    story = Story(Notifier(url or f"json://{receiver.address}", tell_end=True))
    if earlier:
        story.show(*incidents, seconds=10)
        story.now += earlier
    story.end(*incidents, **{"exit_code": 0, "progress": Progress(step=90, loss=0.412)} | fields)
    until(lambda: not story.output.pending())
    return receiver.bodies()


def test_a_good_end_is_told_with_its_result(receiver):
    [told] = told_with_the_end(receiver, working_dir="/data/@everyone")
    assert (told["type"], told["title"]) == ("success", "Ended: resnet-7 finished healthy")
    assert told["message"].splitlines()[:2] == ["Result: step 90, loss 0.412, exit code 0", "Folder: /data/＠everyone"]


@pytest.mark.parametrize(
    ("fields", "title"),
    [
        ({"progress": Progress()}, "Ended: resnet-7 finished with no failure seen, but no loss was visible"),
        ({"exit_code": None}, "Ended: resnet-7 ended for an unknown reason"),
        ({"exit_code": None, "state": "unknown"}, "No longer watched: resnet-7"),
    ],
)
def test_an_end_that_was_not_seen_is_no_success(receiver, fields, title):
    assert [(told["type"], told["title"]) for told in told_with_the_end(receiver, **fields)] == [("info", title)]


@pytest.mark.parametrize(
    ("kind", "earlier", "titles"),
    [
        (Kind.NAN_LOSS, 0, ["Failed: nan_loss in resnet-7"]),
        (Kind.NAN_LOSS, 300, ["Failed: nan_loss in resnet-7"]),
        (Kind.NAN_LOSS, 7200, ["Failed: nan_loss in resnet-7", "Ended: resnet-7 FAILED: nan_loss"]),
        (Kind.TERMINATED, 0, ["Ended: resnet-7 FAILED: terminated"]),
    ],
)
def test_a_bad_end_is_told_unless_its_failure_just_was(receiver, kind, earlier, titles):
    assert [told["title"] for told in told_with_the_end(receiver, failure(kind), earlier=earlier)] == titles


def test_a_pager_hears_of_no_end(receiver):
    assert not told_with_the_end(receiver, failure(Kind.TERMINATED), url="pagerduty://integrationkey@apikey")
