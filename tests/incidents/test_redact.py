import random
import string

import pytest

from sidecar.incidents.redact import Redactor
from sidecar.parsing.lines.splitter import MAX_LINE_BYTES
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


SHAPES = [
    "+ export WANDB_API_KEY={}",
    "OPENAI_KEY={} python train.py",
    "PGPASSWORD='{}' psql",
    "DB_PASS={}",
    "python train.py --hf-token {} --lr 3",
    "argv: ['train.py', '--password', '{}']",
    "Namespace(api_key='{}', max_tokens=512)",
    "Config(lr=3,token={},seed=1)",
    "  hub_token ................ {}",
    "  openai_api_key: {}",
    '{{"clientSecret": "{}", "n": 1}}',
    '{{"log": "{{\\"password\\": \\"{}\\"}}"}}',
    "Authorization: Basic {}",
    "headers={{'Authorization': 'Token {}'}}",
    "X-Api-Key: {}",
    '    wandb.login(key="{}")',
    '    os.environ["HF_TOKEN"] = "{}"',
    '    os.environ.setdefault("HF_TOKEN", "{}")',
    '    api_key: str = "{}"',
    "+ wandb login {}",
    "+ curl -u me:{} localhost",
    "│ api_key │ {} │",
    "<password>{}</password>",
    "Server=db;Pwd={};Database=x",
    "the token is {}",
    "GET /a?x=1&X-Amz-Signature={}&y=2",
]


@pytest.mark.parametrize("shape", SHAPES)
def test_a_value_beside_a_telling_name_is_masked_and_nothing_else(shape):
    masked = Redactor().text(shape.format("Zq81abcdef07"))
    assert masked == shape.format("***")
    assert Redactor().text(masked) == masked


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("password: correct horse battery # old", "password: *** # old"),
        ("password='it\\'s, a; b' x", "password='***' x"),
        ("password=a,b!c x", "password=*** x"),
        ('secret="never closed', 'secret="***'),
        ("redis://:p@ss@host/0", "redis://***@host/0"),
        ("401 for ghp_" + "a1" * 18, "401 for ***"),
        ("bad sk-proj-" + "aB1-" * 9 + " given", "bad *** given"),
        ("Cookie: a=b; session=c", "Cookie: ***"),
        ("AKIA" + "A1" * 8, "***"),
        ("eyJ" + "aB1" * 9 + ".eyJhIjoxfQ.c2ln sent", "*** sent"),
    ],
)
def test_the_whole_of_an_awkward_value_is_masked(text, masked):
    assert Redactor().text(text) == masked


@pytest.mark.parametrize("line_break", ["\n", "\\n", " "])
def test_a_private_key_is_masked_to_its_last_line(line_break):
    body = ["MIIq7Zx0" * 8, "Ab3+q7Zx" * 8, "q7Zx=="]
    key = line_break.join(["-----BEGIN RSA PRIVATE KEY-----", *body, "-----END RSA PRIVATE KEY-----"])
    assert "q7Zx" not in Redactor().text(key)
    assert Redactor().text(key).count("\n") == key.count("\n")
    assert Redactor().text("\n".join(body)) == "***\n***\n***"


@pytest.mark.parametrize(
    "text",
    [
        "max_tokens=512 tokenizer=bert-base-uncased tokens: 4096 num_tokens=123456789012 ms/token: 12.345678",
        "pad_token='<|endoftext|>' eos_token=endoftext pad_token_id=50256 token=50256 token_type: bearer",
        "KeyError: 'label'",
        'Missing key(s) in state_dict: "layer1.0.conv1.weight". Unexpected key: module.fc2.bias',
        "sorted(rows, key=lambda row: row[0]); max(a, key=operator.itemgetter(1))",
        "label_key=targets metric_key='eval_top1_accuracy' SORT_KEY=created_at key=resnet50",
        "use_auth_token=True hub_token=<HUB_TOKEN> api_key=None password='' HF_TOKEN=$HF_TOKEN",
        "login(token=args.hf_token, password=password, api_key=os.environ['X'], secret=read_secret())",
        "forward pass: 0.123456789 first_pass=complete, 3 passed",
        "Invalid credentials: please log in again. Your token has expired. Bearer authentication failed",
        "GOOGLE_APPLICATION_CREDENTIALS=/etc/gcp/account.json --token-file /run/secrets/hf PWD=/home/me",
        "commit 3f786850e387550fdab836ed7e6dc881de23001b sha256: " + "3f786850" * 8,
    ],
)
def test_ordinary_text_is_left_alone(text):
    assert Redactor().text(text) == text


def test_a_variable_is_a_secret_by_its_name_and_in_any_spelling():
    redactor = Redactor()
    redactor.learn_environment({"OPENAI_KEY": "abcdefgh", "DB_PASS": "sword fish", "DB": "pg://me:tiger@db"})
    redactor.learn_environment({"LABEL_KEY": "category", "PWD": "/home/me", "HF_TOKEN_PATH": "/run/token"})
    assert redactor.text("abcdefgh, sword%20fish, tiger") == "***, ***, ***"
    assert redactor.text("category /home/me /run/token") == "category /home/me /run/token"


def test_a_random_secret_that_the_job_wrapped_over_two_lines_is_masked_in_both():
    redactor = Redactor()
    redactor.learn_environment({"MY_TOKEN": "a1b2c3d4e5f6g7h8i9j0k1l2"})
    assert redactor.text("│ a1b2c3d4e5f6 │\n│ g7h8i9j0k1l2 │") == "│ *** │\n│ *** │"


def test_a_secret_that_is_also_a_word_of_an_error_does_not_change_the_diagnosis():
    replay = Replay()
    replay.engine.redactor.learn_environment({"DB_PASSWORD": "memory"})
    replay.print("RuntimeError: CUDA out of memory. Tried to allocate 2.00 GiB")
    assert replay.exit(1).root_cause.kind == "gpu_oom"


@pytest.mark.parametrize("seed", range(80))
def test_no_part_of_a_secret_survives_at_any_offset(seed):
    """Each cut that we make is aimed at: of keys, fields, excerpts, evidence, and of an overlong line."""
    chance = random.Random(seed)
    secret = "Q7" + "".join(chance.choices(string.ascii_uppercase + string.digits, k=chance.randint(10, 60)))
    replay, shape = Replay(), chance.choice(SHAPES)
    if chance.random() < 0.4:
        shape = "{}"
        replay.engine.redactor.learn_environment({"MY_TOKEN": secret})
    cut = chance.choice([40, 200, 300, 400, 600, MAX_LINE_BYTES - 256, MAX_LINE_BYTES])
    filler = chance.choice(["x", "x ", "é"])

    def line(start="", end=""):
        padding = (filler * cut)[: max(0, cut - len(start) - chance.randint(0, len(shape) + len(secret)))]
        return f"{start}{padding} {shape.format(secret)} {end}{' y' * chance.choice([0, 150, 8100])}\n"

    error = chance.choice(["ValueError: ", "RuntimeError: CUDA error: ", "F0101 a.cc:1] Check failed: "])
    traceback = f'Traceback (most recent call last):\n  File "t.py", line 3, in <module>\n{line("    ")}'
    replay.print(line() + chance.choice([traceback + line(error), line(end=error + "no")]) + line())
    shown = repr((replay.exit(1), replay.engine.history()))
    assert [secret[at : at + 5] for at in range(len(secret) - 4) if secret[at : at + 5] in shown] == []
