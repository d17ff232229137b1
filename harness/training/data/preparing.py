"""Checking the text, choosing its tokenizer, and caching its tokens."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator
from pathlib import Path

from harness.errors import UsageError
from harness.text.chat import is_chat_model
from harness.text.tokenizer import Tokenizer
from harness.training.data import documents
from harness.training.data.batches import Data, TextData
from harness.training.data.cache import Stream, TokenCache
from harness.training.data.chat_batches import ChatData
from harness.training.data.conversations import Conversations
from harness.training.data.corpus import Corpus
from harness.training.data.encoding import encode_blocks
from harness.training.data.settings import DataSettings
from harness.training.data.tokenizer_choice import TokenizerChoice

FEWEST_TOKENS = 100
FEWEST_VALIDATION_TOKENS = 2

Progress = Callable[[int, int], None]  # (bytes done, of how many)


def prepare(
    settings: DataSettings,
    folder: Path,
    context: int,
    seed: int,
    progress: Progress | None = None,
    tokenizer: Tokenizer | None = None,
    prefer_chats: bool = False,  # where a record has both `text` and `messages`
) -> Data:
    """Tokenise into ``folder``, or reuse what is there. It is made once the text proves usable."""
    if context < 1:
        raise UsageError(f"The context is {context}, but must be at least 1.")
    corpora = [Corpus(settings.dataset, settings.encoding)]
    if settings.val_dataset is not None:
        corpora.append(Corpus(settings.val_dataset, settings.encoding))
    choice = TokenizerChoice(settings.tokenizer, folder, tokenizer)
    meter = _Meter(sum(corpus.n_bytes for corpus in corpora), progress)

    notes: list[str]
    sources: list[Conversations] | list[_Source]
    if chats := _holds_chats(corpora[0], prefer_chats):
        if settings.documents:
            raise UsageError("Each conversation is a row of its own. Leave out --documents.")
        sources, notes = [Conversations(c, context, meter.advance) for c in corpora], []
    else:
        kind, notes = _document_kind(settings, corpora[0], choice.existing)
        notes += [
            f"{path} looks like JSON Lines, but is read as plain text, braces and all. "
            "Name it .jsonl to use its records."
            for corpus in corpora
            if (path := corpus.misnamed())
        ]
        minimums = zip(corpora, (FEWEST_TOKENS, FEWEST_VALIDATION_TOKENS), strict=False)
        sources = [_Source(corpus, kind, fewest, meter) for corpus, fewest in minimums]
    tokenizer = choice.existing or choice.make(sources[0].blocks(), sources[0].n_characters)
    for source in sources:
        if isinstance(source, _Source):
            source.require_enough(tokenizer)
    if tokenizer.vocab_size < choice.bpe_size:
        notes.append(f"The text yields {tokenizer.vocab_size:,} of the {choice.bpe_size:,} tokens.")
    if chats and not is_chat_model(tokenizer):
        notes.append("There is no chat template, so Llama 2's is used, as `harness chat` will.")

    try:
        folder.mkdir(parents=True, exist_ok=True)
        choice.keep(tokenizer)
        stems = (folder / "training", folder / "validation")
        streams = [sources[n].tokenise(stems[n], tokenizer) for n in range(len(sources))]
    except OSError as error:
        raise UsageError(
            f"Cannot write {error.filename or folder}: {error.strerror}. "
            "Check that its folder is writable and has room."
        ) from error
    return (ChatData if chats else TextData)(tokenizer, streams, context, seed, notes)


def _holds_chats(corpus: Corpus, prefer_chats: bool) -> bool:
    record = corpus.first_record()
    fields = record.fields if record else {}
    return "messages" in fields and (prefer_chats or not isinstance(fields.get("text"), str))


def _document_kind(
    settings: DataSettings, corpus: Corpus, tokenizer: Tokenizer | None
) -> tuple[str, list[str]]:
    if tokenizer is not None and tokenizer.bos_id is None:
        return "file", ["The tokenizer has no BOS, so the text is not divided into documents."]
    if settings.documents:
        return settings.documents, []
    kind = documents.choose_kind(corpus)
    unit = "record" if corpus.has_records else kind
    return kind, [f"Each {unit} is a document; --documents changes that."]


class _Meter:
    """Progress through two passes over the text: one to check it, and one to tokenise it."""

    def __init__(self, n_bytes: int, progress: Progress | None) -> None:
        self._n_bytes, self._progress, self._done = n_bytes, progress, 0

    def advance(self, n_bytes: int) -> None:
        self._done += n_bytes
        if self._progress:
            self._progress(min(self._done // 2, self._n_bytes), self._n_bytes)


class _Source:
    """A corpus that has been read through once, and so is known to be text."""

    def __init__(self, corpus: Corpus, kind: str, fewest: int, meter: _Meter) -> None:
        self._corpus, self._kind, self._fewest, self._meter = corpus, kind, fewest, meter
        digest, self.n_characters, is_blank = hashlib.sha256(), 0, True
        for block in documents.blocks(corpus.texts(meter.advance), kind):
            digest.update(block.encode())
            self.n_characters += len(block)
            is_blank = is_blank and not block.replace(documents.START, "").strip()
        if is_blank:
            raise self._too_small("no text")
        self._digest = digest.hexdigest()

    def blocks(self) -> Iterator[str]:
        return documents.blocks(self._corpus.texts(), self._kind)

    def require_enough(self, tokenizer: Tokenizer) -> None:
        count = 0
        for ids in encode_blocks(self.blocks(), tokenizer):
            if (count := count + len(ids)) >= self._fewest:
                return
        raise self._too_small(f"only {count} tokens")

    def tokenise(self, stem: Path, tokenizer: Tokenizer) -> Stream:
        cache = TokenCache(stem, self._digest, tokenizer)
        if stream := cache.read():
            self._meter.advance(self._corpus.n_bytes)
            return stream
        blocks = documents.blocks(self._corpus.texts(self._meter.advance), self._kind)
        return cache.write(encode_blocks(blocks, tokenizer))

    def _too_small(self, amount: str) -> UsageError:
        return UsageError(
            f"{self._corpus.name} has {amount}, but at least {self._fewest} tokens are needed. "
            "Give a longer text."
        )
