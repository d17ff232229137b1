"""A cache that knows its tokens, so that a prefix is never computed twice."""

from __future__ import annotations

from collections.abc import Sequence

from harness.contracts import Cache, Engine, Feed
from harness.generation.feeding import chunk_size
from harness.generation.sampling import Logits


class History:
    def __init__(self, engine: Engine, cache: Cache, tokens: Sequence[int] = ()) -> None:
        self.engine, self.cache = engine, cache
        # Tokens are listed before they are computed, so an interruption can only leave too many.
        self.tokens = list(tokens)
        self.edits = 0  # lets a paused stream notice that someone else has been here

    def held(self) -> list[int]:
        return self.tokens[: self.cache.length]

    def shared(self, tokens: Sequence[int]) -> int:
        """How many of the first ``tokens`` are held already."""
        pairs = enumerate(zip(self.held(), tokens, strict=False))
        most = min(self.cache.length, len(tokens))
        return next((index for index, (ours, theirs) in pairs if ours != theirs), most)

    def truncate(self, length: int) -> None:
        self.cache.truncate(length)
        self.edits += 1
        del self.tokens[length:]

    def seek(self, tokens: list[int]) -> list[int]:
        """Keep the prefix shared with ``tokens``. Returns the rest, always with the last one."""
        self.truncate(min(self.shared(tokens), len(tokens) - 1))
        return tokens[self.cache.length :]

    def feed(self, tokens: list[int]) -> Logits:
        return feed_together(self.engine, [(self, tokens)])[0]

    def copy(self) -> History:
        return History(self.engine, self.cache.copy(), self.held())


def feed_together(engine: Engine, feeds: Sequence[tuple[History, list[int]]]) -> list[Logits]:
    """The logits after each history's new tokens, in as few passes as the chunk size allows."""
    size = room = chunk_size(engine.config)
    rows: list[Logits] = []
    chunk: list[Feed] = []
    for history, tokens in feeds:
        history.truncate(history.cache.length)
        history.tokens += tokens
        done = 0
        while done < len(tokens):
            part = tokens[done : done + room]
            done, room = done + len(part), room - len(part)
            chunk.append((history.cache, part, "last" if done == len(tokens) else "none"))
            if not room:
                rows.extend(engine.forward(chunk))
                chunk, room = [], size
    if chunk:
        rows.extend(engine.forward(chunk))
    return rows
