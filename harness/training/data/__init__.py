"""Preparing training data: files -> documents or conversations -> cached tokens -> batches."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from harness.data.documents import START, START_ID, DocumentEncoder, document_blocks
from harness.data.readers import Advance, ignore
from harness.errors import UsageError
from harness.tokenizer.base import Tokenizer
from harness.training.data.batches import ChatData, Data
from harness.training.data.cache import TokenCache, TokenStream
from harness.training.data.corpus import Corpus
from harness.training.data.versions import RULES
from harness.training.data.vocabulary import TokenizerChoice
from harness.training.settings import DataSettings

OnProgress = Callable[[int, int], None]  # It gets the bytes that have been read, and the total.

SPLITS = {"training": 100, "validation": 2}  # each one's name in the cache, and its fewest tokens


def prepare(
    settings: DataSettings,
    folder: Path,
    context: int,
    seed: int,
    on_progress: OnProgress = ignore,
    tokenizer: Tokenizer | None = None,
) -> Data:
    """Tokenise into ``folder``, or reuse what is there. It is made once the data proves usable."""
    if context < 1:
        raise UsageError(f"The context is {context}, but must be at least 1.")
    rules = RULES[settings.data_rules]
    paths = [settings.dataset, *filter(None, [settings.val_dataset])]
    corpora = {name: rules.corpus(it, settings) for name, it in zip(SPLITS, paths, strict=False)}
    training, choice = corpora["training"], TokenizerChoice(settings, folder, tokenizer)
    total, done = sum(corpus.n_bytes for corpus in corpora.values()), 0

    def advance(n_bytes: int) -> None:
        """The data is read twice: once to check it, and once to tokenise it."""
        nonlocal done
        done += n_bytes
        on_progress(min(done // 2, total), total)

    if training.holds_chats():
        if settings.documents:
            raise UsageError("Each conversation is a row of its own. Leave out --documents.")
        chats = {name: rules.conversations(it, context, advance) for name, it in corpora.items()}
        first = chats["training"]
        tokenizer = choice.existing or choice.train(first.blocks(), first.n_characters)
        with _writing_in(folder):
            tokenizer = choice.save(tokenizer, for_chats=True)
            streams = [it.tokenise(folder / name, tokenizer) for name, it in chats.items()]
        notes = [note for corpus in corpora.values() for note in corpus.notes()]
        chat_data = ChatData(tokenizer, streams, context, seed, notes + choice.notes, settings)
        chat_data.label_record = record = first.label_counter.record(settings)
        if record:
            chat_data.notes.append(
                f"The replies are {len(record.labels):,} labels, which are saved with the model. "
                "`run --prompts` and `eval` will choose among them."
            )
        return chat_data

    divides = choice.existing is None or rules.encoder(choice.existing, False).marks_documents
    kind, notes = _document_kind(settings, training, divides)
    texts = {
        name: _Documents(it, kind, SPLITS[name], rules.encoder, advance)
        for name, it in corpora.items()
    }
    text = texts["training"]
    tokenizer = choice.existing or choice.train(text.blocks(), text.n_characters)
    for each in texts.values():
        each.require_enough(tokenizer)
    with _writing_in(folder):
        tokenizer = choice.save(tokenizer, for_chats=False)
        streams = [it.tokenise(folder / name, tokenizer) for name, it in texts.items()]
    notes += [note for corpus in corpora.values() for note in corpus.notes()]
    if divides and not tokenizer.stop_ids:
        notes.append("The tokenizer has no stop token, so the model cannot learn where to stop.")
    encoder = rules.encoder(tokenizer, training.has_records)
    data = rules.text_data(encoder, streams, context, seed, notes + choice.notes, settings)
    data.documents = None if training.has_records else kind
    return data


@contextmanager
def _writing_in(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise UsageError(
            f"Cannot write {error.filename or folder}: {error.strerror}. "
            "Check that its folder is writable and has room."
        ) from error


def _document_kind(settings: DataSettings, corpus: Corpus, divides: bool) -> tuple[str, list[str]]:
    """Return what one document is, and any note that tells the user so."""
    if not divides:
        return "file", ["The tokenizer has no BOS, so the text is not divided into documents."]
    if settings.documents:
        return settings.documents, []
    kind = corpus.guess_document_kind()
    unit = "record" if corpus.has_records else kind
    field = f", its {settings.input_column} as plain text" if settings.input_column else ""
    return kind, [f"Each {unit} is a document{field}; --documents changes that."]


class _Documents:
    """A corpus of plain text. Making one reads it through, to check it and take its digest."""

    def __init__(
        self,
        corpus: Corpus,
        kind: str,
        min_tokens: int,
        encoder: type[DocumentEncoder],
        advance: Advance,
    ) -> None:
        self._corpus, self._kind, self._min_tokens = corpus, kind, min_tokens
        self._encoder, self._advance = encoder, advance
        digest, self.n_characters, is_blank = hashlib.sha256(), 0, True
        for block in self.blocks(advance):
            digest.update(block.encode())
            self.n_characters += len(block)
            is_blank = is_blank and not block.replace(START, "").strip()
        if is_blank:
            raise self._too_small("no text")
        self._digest = digest.hexdigest()

    def blocks(self, advance: Advance = ignore) -> Iterator[str]:
        return document_blocks(self._corpus.texts(advance), self._kind)

    def require_enough(self, tokenizer: Tokenizer) -> None:
        count = 0
        for ids in self._encoder(tokenizer, self._corpus.has_records).encode(self.blocks()):
            count += int((ids != START_ID).sum())
            if count >= self._min_tokens:
                return
        raise self._too_small(f"only {count} tokens")

    def tokenise(self, stem: Path, tokenizer: Tokenizer) -> TokenStream:
        encoder = self._encoder(tokenizer, self._corpus.has_records)
        cache = TokenCache(stem, self._digest + encoder.cache_key, tokenizer)
        if stream := cache.read():
            self._advance(self._corpus.n_bytes)
            return stream
        return cache.write(encoder.encode(self.blocks(self._advance)))

    def _too_small(self, amount: str) -> UsageError:
        return UsageError(
            f"{self._corpus.name} has {amount}, but at least {self._min_tokens} tokens are needed. "
            "Give a longer text."
        )
