"""Record transformers' logits for the conformance specimens: python tests/make_golden.py"""

import numpy as np

from harness.conformance.specimens import GOLDEN, SPECIMENS
from support.oracle import transformers_logits

if __name__ == "__main__":
    logits = {
        name: transformers_logits(s.checkpoint(), s.tokens()) for name, s in SPECIMENS.items()
    }
    np.savez(GOLDEN, **logits)
