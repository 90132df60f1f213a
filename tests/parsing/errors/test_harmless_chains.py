from tests.replay import scan

HEADER = "Traceback (most recent call last):\n"
LINK = "\nDuring handling of the above exception, another exception occurred:\n\n"
NO_SERVER = (
    f'{HEADER}  File "site-packages/urllib3/connection.py", line 9, in _new_conn\n'
    "ConnectionRefusedError: [Errno 111] Connection refused\n"
    f'{LINK}{HEADER}  File "site-packages/visdom/__init__.py", line 700, in _send\n'
    "requests.exceptions.ConnectionError: Max retries exceeded\n"
)


def test_a_chain_that_ends_in_a_harmless_exception_is_harmless_as_a_whole():
    assert not scan(NO_SERVER).incidents
    assert not scan(NO_SERVER + "step 1 loss 0.5\nstep 2 loss 0.4\n").incidents


def test_an_exception_that_is_raised_from_the_harmless_one_counts():
    raised = f'{LINK}{HEADER}  File "train.py", line 3, in <module>\nConnectionError: no plot server\n'
    assert "no plot server" in scan(NO_SERVER + raised).root_cause.summary
