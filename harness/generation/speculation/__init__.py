"""Several tokens from each pass over the weights, with the text of plain decoding.

A pass computes the latest token and some guesses at what follows. Every token is still chosen from
the model's own logits, by the text's own samplers. A guess that equals it has its logits ready.
"""

from harness.generation.speculation.speculator import Speculation, Speculator

__all__ = ["Speculation", "Speculator"]
