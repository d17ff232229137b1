"""A file as the windows that ``harness eval`` scores, read as training would read it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from harness.errors import HarnessError, UsageError
from harness.generation.file_tokens import FileTokens
from harness.generation.scoring import Window, joined_windows, windows
from harness.sources import runs
from harness.sources.model_files import ModelFiles
from harness.text.chat import ChatTemplate
from harness.training.data import DataSettings, documents
from harness.training.data.conversations import LEARNT, Conversations
from harness.training.data.corpus import Corpus
from harness.training.data.encoding import OPENING
from harness.training.data.framing import Framing
from harness.training.data.records import TABLE_SUFFIXES
from harness.training.run_folder import Progress, read_run
from harness.training.settings import TrainingSettings


class ScoredText:
    """Plain text is left whole, as other programs score it, unless a run or a flag divides it."""

    def __init__(self, path: Path, asked: DataSettings, model: ModelFiles, context: int) -> None:
        self._tokenizer, self._context, self._asked = model.tokenizer, context, asked
        if asked.template:
            self._tokenizer = ChatTemplate(model.tokenizer, asked.template).saved_with_tokenizer()
        self._run = _run_of(model)
        self._whole = FileTokens(path, model.tokenizer, asked.encoding)
        first_rules = bool(self._run and self._run[0].first_rules)
        first_rules &= path.suffix.lower() not in TABLE_SUFFIXES  # by which a table was plain text
        is_read_twice = path.is_file() or asked.documents  # which a pipe cannot be
        self._corpus = Corpus(str(path), asked.encoding, first_rules) if is_read_twice else None
        self._notes: list[str] = []
        self._tally: Counter[str] = Counter()

    @property
    def estimate(self) -> int:
        """Of all its tokens, or 0 if there is none."""
        return self._whole.estimate

    def windows(self, max_tokens: int | None) -> Iterator[Window]:
        corpus, tokenizer = self._corpus, self._tokenizer
        if corpus and (self._run or self._asked.documents or corpus.opens_with_records()):
            if corpus.holds_chats(prefer_messages=not self._run or bool(self._run[0].init_from)):
                return self._replies(corpus, max_tokens)
            framing = Framing(tokenizer, corpus.has_records, corpus.first_rules)
            kind = self._kind(corpus) if framing.divides else "file"
            tokens = islice(_document_tokens(corpus, kind, framing), max_tokens)
            return map(Window, joined_windows(tokens, self._context))
        with suppress(UsageError):  # reading it will say what is wrong
            if corpus and documents.choose_kind(corpus) == "line":
                self._notes.append("Read as one text. --documents line makes each line its own.")
        bos = tokenizer.bos_id if tokenizer.adds_bos else None
        return map(Window, windows(islice(self._whole, max_tokens), self._context, bos))

    def notes(self) -> Iterator[str]:
        """On what has been read."""
        yield from self._notes
        yield from self._corpus.notes() if self._corpus else ()
        if long := self._tally["cut"] + self._tally["dropped"]:
            yield f"Conversations that were cut at {self._context:,} tokens: {long:,}."

    def _kind(self, corpus: Corpus) -> str:
        kinds = [self._asked.documents]
        if self._run:
            settings, progress = self._run
            kinds += [settings.documents, None if corpus.has_records else progress.documents]
        return next(filter(None, kinds), None) or documents.choose_kind(corpus)

    def _replies(self, corpus: Corpus, max_tokens: int | None) -> Iterator[Window]:
        if self._asked.documents:
            raise UsageError("Each conversation is a window of its own. Leave out --documents.")
        chats = Conversations(corpus, self._context - 1, lambda n_bytes: None)
        self._notes += chats.notes()
        left = max_tokens
        for row in chats.rows(self._tokenizer, self._tally):
            marked = row[2:][:left]
            if (counted := marked >= LEARNT).any():
                yield Window((marked % LEARNT).tolist(), counted.tolist())
            if left is not None and not (left := left - len(marked)):
                return


def _run_of(model: ModelFiles) -> tuple[TrainingSettings, Progress] | None:
    with suppress(HarnessError):  # a checkpoint outlives its run's record
        if folder := runs.run_that_saves_to(model.source.weights):
            return read_run(folder)
    return None


def _document_tokens(corpus: Corpus, kind: str, framing: Framing) -> Iterator[int]:
    last = None
    for ids in framing.ids(documents.blocks(corpus.texts(), kind)):
        for last in ids[ids != OPENING].tolist():
            yield last
    stops = framing.tokenizer.stop_ids
    if last is not None and last not in stops and framing.opener in stops:
        yield framing.opener  # it ends the last document, as it does the others
