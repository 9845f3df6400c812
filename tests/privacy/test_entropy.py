"""Other tests seed the noise, so this one looks at processes that they have not touched."""

import subprocess
import sys

DRAW = """
import random, numpy
from peer.privacy.mechanisms import random_words
random.seed(0), numpy.random.seed(0)
print(*random_words(4), *random_words(4))
"""


def test_no_two_draws_share_their_noise():
    words = [
        word for _ in "ab" for word in subprocess.check_output([sys.executable, "-c", DRAW]).split()
    ]
    assert len(set(words)) == 16
