"""The tokens of options and continuations, as the tokenizer writes them after a given prompt."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Set
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import chain, pairwise, takewhile
from typing import TYPE_CHECKING, Any, NamedTuple

from harness.engine.prefix_cache import shared_length
from harness.engine.request import ModelInfo, checked_ids, prompt_ids
from harness.errors import UsageError
from harness.tokenizer.base import Tokenizer
from harness.tokenizer.long_texts import reject_huge_prompt

if TYPE_CHECKING:
    from harness.chat.template import ChatTemplate

JOIN_TOKENS = 8  # So many of a prompt's last tokens are encoded again with the text that follows.
PHRASE_END = -1  # In place of a token, this stands for any of ``phrase_end_ids``.
PHRASE_END_MARKS = tuple(mark.encode() for mark in '\n\r.,;:!?)"。')

Parts = tuple[str | int, ...]  # plain text and token ids


class Join(NamedTuple):
    """The end of a prompt. Its last tokens may merge with the start of the text that follows."""

    ids: tuple[int, ...] = ()  # the tokens that may change
    before: Parts = ()  # Their text; or, if there are none, the token that the text follows.
    continues: bool = True  # False at the very start of a text, which may get a prefix space

    @classmethod
    def of(cls, ids: list[int], tokenizer: Tokenizer) -> Join:
        """The first token always stays, since no logits predict it."""
        last = reversed(ids[1:][-JOIN_TOKENS:])
        n_plain = len(list(takewhile(lambda token: token not in tokenizer.added, last)))
        for size in range(n_plain, 0, -1):
            with suppress(UnicodeDecodeError):  # The cut may fall inside a character.
                text = b"".join(map(tokenizer.token_bytes, ids[-size:])).decode()
                if tokenizer.encode_parts([text], continues=True) == ids[-size:]:
                    return cls(tuple(ids[-size:]), (text,))
        return cls(continues=False) if ids == [tokenizer.bos_id] else cls(before=(ids[-1],))

    def encode(self, tokenizer: Tokenizer, text: str, end: Parts = ()) -> list[int]:
        """The tokens that replace ``self.ids`` if ``text`` and then ``end`` follow the prompt."""
        parts: list[str | int] = []
        for part in (*self.before, text, *end):
            if parts and isinstance(part, str) and isinstance(parts[-1], str):
                parts[-1] += part
            else:
                parts.append(part)
        ids = tokenizer.encode_parts(parts, self.continues)
        return ids if self.ids else ids[len(self.before) :]


class JoinedPrompt(NamedTuple):
    """An encoded prompt, to which an option or a continuation is to be added."""

    ids: list[int]
    join: Join
    end: Parts  # what ends an option: the end of the turn, or PHRASE_END

    @classmethod
    def of_text(cls, prompt: Any, model: ModelInfo) -> JoinedPrompt:
        """Token ids are taken as they are, so no token spans their join."""
        tokenizer = model.tokenizer()
        ids = prompt_ids(prompt, tokenizer, model.config)
        return cls(
            ids, Join.of(ids, tokenizer) if isinstance(prompt, str) else Join(), (PHRASE_END,)
        )

    @classmethod
    def of_chat(
        cls, messages: Any, tools: Any, template: ChatTemplate, model: ModelInfo
    ) -> JoinedPrompt:
        ids = template.ids_before_answer(messages, model.config.seq_len, tools)
        ids = checked_ids(ids, model.config)
        return cls(ids, Join.of(ids, template.tokenizer), template.end_of_turn or (PHRASE_END,))

    @property
    def fixed_ids(self) -> list[int]:
        """The tokens that no following text changes."""
        return self.ids[: len(self.ids) - len(self.join.ids)]


class Node(NamedTuple):
    """A token that is computed because another follows it in some option."""

    depth: int
    token: int
    options: list[int]  # the indices of the options that pass through it
    next_tokens: list[int]  # the token that each of those has next


class Trie(NamedTuple):
    """The options' tokens after one join."""

    paths: list[list[int]]  # the tokens of each option, with its end if it needs one
    stem: list[int]  # the tokens that all of them start with, which need no scores
    nodes: list[Node]  # In depth-first order. The root is the token before the options differ.

    @classmethod
    def of(cls, paths: list[list[int]], root: int) -> Trie:
        """``root`` is the token before the paths. No path may be the start of another."""
        n_shared = min(shared_length(min(paths), max(paths)), min(map(len, paths)) - 1)
        inputs = [[root, *path][n_shared:-1] for path in paths]
        nodes: list[Node] = []
        branch: list[Node] = []
        for option in sorted(range(len(paths)), key=inputs.__getitem__):
            tokens = inputs[option]
            fork = shared_length([node.token for node in branch], tokens)
            branch[fork:] = [Node(at, tokens[at], [], []) for at in range(fork, len(tokens))]
            nodes += branch[fork:]
            for node, token in zip(branch, paths[option][n_shared:], strict=True):
                node.options.append(option)
                node.next_tokens.append(token)
        return cls(paths, paths[0][:n_shared], nodes)


class OptionSet:
    """Checked options. The rows of a batch share one, and with it the trie of each join."""

    def __init__(self, options: Iterable[str], model: ModelInfo) -> None:
        self.texts, self._model = checked_options(options), model
        reject_huge_prompt(model.tokenizer(), max(self.texts, key=len), model.config.seq_len)
        self._latest: tuple[object, Trie] | None = None

    def trie_after(self, prompt: JoinedPrompt) -> Trie:
        key = prompt.join, prompt.end, prompt.fixed_ids[-1]
        if not self._latest or self._latest[0] != key:
            self._latest = key, Trie.of(self._paths(prompt), root=key[-1])
        return self._latest[1]

    @cached_property
    def phrase_end_ids(self) -> list[int]:
        return _phrase_end_ids(self._model.tokenizer(), self._model.config.vocab_size)

    def _paths(self, prompt: JoinedPrompt) -> list[list[int]]:
        """An option that starts another gets its end. Otherwise it could never be less likely."""
        tokenizer, join = self._model.tokenizer(), prompt.join
        paths = {text: join.encode(tokenizer, text) for text in self.texts}
        unended = {text for text, path in paths.items() if not path}
        unended |= {one for one, other in pairwise(sorted(paths)) if other.startswith(one)}
        for one, other in pairwise(sorted(paths, key=paths.__getitem__)):
            if paths[one] == paths[other]:
                raise UsageError(
                    f"The options {one!r:.80} and {other!r:.80} have the same tokens, so the "
                    "model cannot tell them apart. Reword one."
                )
            if paths[one] == paths[other][: len(paths[one])]:
                unended.add(one)
        paths |= {text: join.encode(tokenizer, text, prompt.end) for text in unended}
        self._model.config.token_ids(set(chain(*paths.values())) - {PHRASE_END})
        return list(paths.values())


def is_chat(prompt: object) -> bool:
    """True for messages, and False for text or token ids."""
    return isinstance(prompt, Sequence) and any(isinstance(it, Mapping) for it in prompt[:1])


def checked_options(options: Iterable[str]) -> list[str]:
    if isinstance(options, str | bytes) or not isinstance(options, Iterable):
        raise UsageError(f'The options must be a list, such as ["yes", "no"], not {options!r:.80}.')
    texts = list(options)
    if not texts:
        raise UsageError("There are no options to choose from. Give at least one.")
    for text in texts:
        if not (isinstance(text, str) and text):
            raise UsageError(f"Each option must be text that is not empty, not {text!r:.80}.")
    [(commonest, count)] = Counter(texts).most_common(1)
    if count > 1:
        raise UsageError(f"The option {commonest!r:.80} is given {count} times. Give it once.")
    return sorted(texts) if isinstance(options, Set) else list(map(str, texts))


@lru_cache(1)
def _phrase_end_ids(tokenizer: Tokenizer, vocab_size: int) -> list[int]:
    """The tokens that end an option after a raw prompt: stop tokens, line breaks, punctuation."""
    return [
        token
        for token in range(vocab_size)
        if token in tokenizer.stop_ids or tokenizer.token_bytes(token).startswith(PHRASE_END_MARKS)
    ]
