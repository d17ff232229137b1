"""Speculative decoding: proposing draft tokens, so that one forward pass can give several tokens.

The scheduler appends the drafts to a request's latest token, and the request verifies them. Every
token is still sampled from the model's own logits, so the text is that of plain decoding.

Drafts come from n-grams, from text that a constraint forces, and from a draft model. How many are
proposed follows from measured acceptance rates and the measured cost of a pass.
"""

from harness.engine.speculative.draft_models import DraftModel, SelfDraft, SmallerModel
from harness.engine.speculative.drafter import Speculator

__all__ = ["DraftModel", "SelfDraft", "SmallerModel", "Speculator"]
