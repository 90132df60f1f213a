import pytest

from sidecar.parsing.lines.ranks import rank_of


@pytest.mark.parametrize(
    ("line", "rank"),
    [
        ("[rank1]: step 5", 1),
        ("[default0]:step 5", 0),
        ("[default1]:[rank9]: step 5", 9),
        (" 3: step 5", 3),
        ("[1,2]<stdout>:step 5", 2),
        ("[4]<stderr>:step 5", 4),
        ("[INFO] [Rank 7] step 5", 7),
        ("step 5 loss 1.0", None),
        ("10:00:00 step 5", None),
        (" 81: 310.5, 420.1 avg loss, 0.001 rate", None),
    ],
)
def test_a_launchers_prefix_gives_the_rank(line, rank):
    assert rank_of(line) == rank
