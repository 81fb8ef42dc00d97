import numpy as np
import pytest

from pgolf.data.identity import text_fingerprint
from pgolf.data.tokenizer import Tokenizer

DOCUMENTS = [f"The NASA probe number {number} saw a café.\nIt was  NOT the first." for number in range(20)]


@pytest.mark.slow
def test_the_fingerprint_follows_the_text_and_not_the_tokenizer():
    def fingerprint(documents, tokenizer):
        tokens = np.concatenate([*tokenizer.encode(documents, threads=1)])
        return text_fingerprint(tokens, np.flatnonzero(tokens == tokenizer.bos), tokenizer)

    small, large, caseops = (Tokenizer.train(DOCUMENTS, *how) for how in ((300, False), (330, False), (330, True)))
    assert fingerprint(DOCUMENTS, small) == fingerprint(DOCUMENTS, large) == fingerprint(DOCUMENTS, caseops)
    assert fingerprint(DOCUMENTS, small) != fingerprint([*DOCUMENTS[:-1], DOCUMENTS[-1].lower()], small)
