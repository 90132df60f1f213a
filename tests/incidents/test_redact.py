import pytest

from sidecar.incidents.redact import Redactor
from tests.replay import Replay


@pytest.mark.parametrize(
    "command",
    [
        ["train.py", "--hf-token", "hunter2222"],
        ["train.py", "--db_password=hunter2222"],
        ["train.py", "+logger.api_key=hunter2222"],
        ["sh", "-c", "WANDB_API_KEY=hunter2222 python train.py"],
        ["sh", "-c", "python train.py --token hunter2222"],
        ["train.py", "--data", "s3://me:hunter2222@bucket/x"],
    ],
)
def test_a_secret_on_the_command_line_is_masked_wherever_the_job_echoes_it(command):
    redactor = Redactor()
    redactor.learn_command(command)
    assert redactor.text("bad key 'hunter2222'") == "bad key '***'"


def test_ordinary_arguments_are_not_secrets():
    redactor = Redactor()
    words = ["--tokenizer", "bert-base", "--max_tokens", "40960", "--eos_token", "<|end|>", "--label_key", "targets"]
    redactor.learn_command(words)
    assert redactor.text(" ".join(words)) == " ".join(words)


def test_variables_and_receivers_urls_are_secrets_too():
    redactor = Redactor()
    redactor.learn_environment({"HF_TOKEN": "abcdef", "TOKENIZERS_PARALLELISM": "always"})
    redactor.learn_urls(["https://example.org/hook/T0123456789abcdef"])
    assert redactor.text("abcdef always T0123456789abcdef") == "*** always ***"


def test_credentials_in_any_url_are_masked_unasked():
    assert Redactor().text("GET https://me:pw@host/a?x=1&sig=0123456789") == "GET https://***@host/a?x=1&sig=***"


def test_neither_the_report_nor_the_log_around_an_incident_holds_a_secret():
    replay = Replay()
    replay.engine.redactor.learn_command(["--token", "hunter2222"])
    replay.print("+ login hunter2222\nTraceback (most recent call last):\nValueError: hunter2222 was refused")
    report = replay.exit(1)
    assert "*** was refused" in report.root_cause.summary
    assert "+ login ***" in repr(replay.engine.history())
    assert "hunter2222" not in repr((report, replay.engine.history()))
