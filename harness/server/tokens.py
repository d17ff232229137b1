"""``/tokenize`` and ``/detokenize``, with the fields of llama-server and of vLLM."""

from __future__ import annotations

from typing import Annotated

from msgspec import Meta, Struct

from harness.server.exchange import Exchange, Json
from harness.server.guards import Refusal

MAX_TOKENS = 1 << 20


class TokenizeRequest(Struct):
    content: str | None = None
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False
    # As in vLLM.
    prompt: str | None = None
    add_special_tokens: bool = True


class DetokenizeRequest(Struct):
    tokens: Annotated[list[int], Meta(max_length=MAX_TOKENS)]


class Tokenize(Exchange[TokenizeRequest]):
    body_type, needs_weights = TokenizeRequest, False

    async def answer(self) -> Json:
        return await self.prepare(self._tokenize)

    def _tokenize(self) -> Json:
        body, tokenizer = self.body, self.served.tokenizer
        text, adds_special = body.content, body.add_special
        if text is None:
            text, adds_special = body.prompt, body.add_special_tokens
        if text is None:
            raise Refusal(400, "The request has no text. Give it as content.", "content")
        if body.parse_special:
            ids = tokenizer.encode(text, bos=False)
        else:
            ids = tokenizer.encode_parts([text])
        if adds_special:  # These are the tokens that the model's own route would add.
            before, _, after, _ = tokenizer.special_frame(pair=False)
            ids = ids if ids[: len(before)] == before else before + ids
            ids += [] if self.served.task == "generate" else after
        if not body.with_pieces:
            return {"tokens": ids, "count": len(ids)}
        return {"tokens": [{"id": it, "piece": self._piece(it)} for it in ids], "count": len(ids)}

    def _piece(self, token: int) -> str | list[int]:
        """A token's text, or its bytes if they are not valid UTF-8 alone."""
        data = self.served.tokenizer.token_bytes(token)
        try:
            return data.decode() or self.served.tokenizer.piece(token)
        except UnicodeDecodeError:
            return list(data)


class Detokenize(Exchange[DetokenizeRequest]):
    body_type, needs_weights = DetokenizeRequest, False

    async def answer(self) -> Json:
        served, tokens = self.served, self.body.tokens
        text = await self.prepare(lambda: served.tokenizer.decode(served.config.token_ids(tokens)))
        return {"content": text, "prompt": text}
