"""``harness.evaluate``: how well a model predicts some data, alone or beside a reference."""

from __future__ import annotations

import math
import os
import shutil
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import chain, compress, zip_longest
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from harness import plugins
from harness.chat.template import ChatTemplate
from harness.contracts import Backend, CacheType
from harness.data.documents import START_ID, DocumentEncoder, document_blocks, plain_tokens
from harness.data.readers import DataFile, ignore
from harness.data.records import Columns, named_fields, quoted
from harness.engine.options import checked_options
from harness.errors import CheckpointError, HarnessError, UsageError
from harness.files.paths import expand_user
from harness.formats.labels import LabelRecord
from harness.loading import load_files
from harness.model import Model
from harness.perplexity import Score, Window, joined_windows, windows
from harness.sampling import POSITIVE_COUNT
from harness.sources import runs
from harness.sources.model_files import ModelFiles, PathLike
from harness.training.api import Dataset, as_paths
from harness.training.data.conversations import Conversations, reasoning_notes
from harness.training.data.corpus import Corpus
from harness.training.data.versions import RULES
from harness.training.replies import Questions
from harness.training.run_folder import Progress, read_run
from harness.training.settings import DataSettings, TrainingSettings

OnProgress = Callable[[int, int | None], None]  # It gets the work done, and the total if known.
StoredRun = tuple[TrainingSettings, Progress]

DEFAULT_CONTEXT = 1024


def evaluate(
    model: PathLike,
    data: Dataset,
    *,
    against: PathLike | Backend | None = None,
    generate: bool = False,
    choices: Iterable[str] | None = None,
    adapter: PathLike | Iterable[PathLike] | None = None,
    backend: plugins.BackendChoice | None = None,
    tokenizer: PathLike | None = None,
    threads: int | None = None,
    cache: CacheType = "float32",
    context: int | None = None,
    max_tokens: int | None = None,
    documents: str | None = None,
    encoding: str = "utf-8",
    template: str | None = None,
    input_column: str | None = None,
    output_column: str | None = None,
    system: str | None = None,
    progress: OnProgress = ignore,
) -> dict[str, Any]:
    """Measure a model's loss on text, or on the replies of conversations.

    The result is the dict that ``harness eval --json`` prints, with keys such as ``loss``,
    ``perplexity`` and ``bits_per_byte``. Keywords not listed here are that command's flags.

    Args:
        model: The name or path of a model, as for ``load``.
        data: The path of one file, or an iterable of strings or dicts.
        against: A backend or another model to compare with. If it tokenises the text differently,
            only ``bits_per_byte`` is compared, and no figures per token.
        generate: Also answer each conversation greedily, and count the answers that match its last
            reply exactly.
        choices: Also classify each conversation among these labels, and add ``classification`` to
            the result. A tuned classifier supplies its own labels, columns and system prompt.
        progress: It is called with the work done, and the total or None.
    """
    registry = plugins.installed()
    registry.backend(backend)  # A mistyped name is refused before any download.
    for name, value in {"context": context, "max_tokens": max_tokens}.items():
        POSITIVE_COUNT.require(name, 1 if value is None else value)
    files = ModelFiles(model, tokenizer, adapter)
    subjects = [_Subject(files, registry.backend_for(files.checkpoint, backend), threads, cache)]
    if against is not None:
        subjects.append(_reference(against, files, threads))
    longest = min(it.files.config.seq_len for it in subjects)
    context = context or min(DEFAULT_CONTEXT, max(2, longest))
    if not 2 <= context <= longest:
        raise UsageError(f"--context is {context:,}, but the model holds {longest:,}. Lower it.")

    with _as_file(data) as path:
        settings = DataSettings(
            path,
            input_column=input_column,
            output_column=output_column,
            system=system,
            documents=documents,
            encoding=encoding,
            template=template,
        )
        if files.label_record:
            settings = _as_trained(settings, files.label_record)
        notes = _answer(subjects, settings, generate, choices, progress)
        text = _EvalText(settings, files, _run_of(files), context, max_tokens)
        if len(subjects) == 1 or _same_tokens(text, subjects[1].files):
            notes += _score(subjects, text, progress)
        else:  # The reference reads as much of the text as the model did, in tokens of its own.
            notes += _score(subjects[:1], text, progress)
            reference = subjects[1]
            other, max_bytes = reference.files, text.n_bytes if text.is_cut_short else math.inf
            text = _EvalText(settings, other, _run_of(other), context, None, max_bytes)
            notes += _score([reference], text, progress)
            del reference.result["loss"], reference.result["perplexity"]
            notes.append("The two models read other tokens, so only bits per byte are compared.")
    result = {"backend": subjects[0].backend.name, "context": context, **subjects[0].result}
    if against is not None:
        result["against"] = {"backend": subjects[1].backend.name, **subjects[1].result}
    return result | {"notes": list(dict.fromkeys(notes))}


@dataclass
class _Subject:
    """The model that is evaluated, or its reference."""

    files: ModelFiles
    backend: Backend
    threads: int | None
    cache: CacheType = "float32"
    result: dict[str, Any] = field(default_factory=dict)


def _reference(against: PathLike | Backend, files: ModelFiles, threads: int | None) -> _Subject:
    registry = plugins.installed()
    name = os.fspath(against) if isinstance(against, os.PathLike) else against
    if not isinstance(name, str) or name in registry.backends or name.endswith(".py"):
        return _Subject(files, registry.backend_for(files.checkpoint, name), threads)
    try:
        other = ModelFiles(name)
    except CheckpointError as error:
        raise UsageError(
            f"There is no backend {name!r} ({', '.join(registry.backends)}). As a model: {error}"
        ) from None
    return _Subject(other, registry.backend_for(other.checkpoint), threads, result={"model": name})


@contextmanager
def _as_file(data: Dataset) -> Iterator[str]:
    """The data is read more than once, so a pipe is copied to a file first."""
    with as_paths(data) as (paths, _):
        path = expand_user(paths[0])
        if len(paths) > 1 or path.is_dir():
            raise UsageError("Evaluate one file at a time.")
        if path.is_file() or not path.exists():
            yield paths[0]
            return
        with TemporaryDirectory() as folder:
            copy = Path(folder, path.name)
            with path.open("rb") as pipe, copy.open("wb") as file:
                shutil.copyfileobj(pipe, file)
            yield str(copy)


def _as_trained(settings: DataSettings, record: LabelRecord) -> DataSettings:
    """Fill in what the user left out as the classifier was trained, if the file has replies."""
    if settings.documents:
        return settings
    columns = replace(settings.columns, defaults=Columns(*record.prompting))
    file = DataFile(expand_user(str(settings.dataset)), settings.encoding, columns)
    first = None if file.kind == "text" else next(file.records(), None)
    columns = columns.for_fields(named_fields(first) if first else ())
    trained = replace(settings, input_column=columns.input, output_column=columns.output)
    has_replies = Corpus(trained.dataset, trained).holds_chats()
    return replace(trained, system=columns.system) if has_replies else settings


def _answer(
    subjects: list[_Subject],
    settings: DataSettings,
    generate: bool,
    choices: Iterable[str] | None,
    progress: OnProgress,
) -> list[str]:
    """Add exact matches and classification to each subject's result, and return the notes."""
    labels: Sequence[str] = () if choices is None else checked_options(choices)
    record = subjects[0].files.label_record
    if record and not labels and Corpus(settings.dataset, settings).holds_chats():
        labels = record.labels
    if not (generate or labels):
        return []
    questions, notes = Questions(settings, "--generate" if generate else "--choices"), []
    if labels and (unknown := questions.outside(labels)):
        examples = quoted(dict.fromkeys(unknown), 3)
        if len(unknown) < len(questions):
            notes = [f"Replies that are no label count as misses: {len(unknown):,} ({examples})."]
        else:
            fault = f"No reply ({examples}) is among the labels ({quoted(labels, 3)})"
            if choices is not None:
                raise UsageError(f"{fault}. Check --choices and --output-column.")
            labels, notes = (), [f"{fault}, so there is no accuracy. Check --output-column."]
    for it in subjects if generate or labels else ():
        with load_files(it.files, it.backend, it.threads, it.cache) as model:
            if labels:
                it.result["classification"] = questions.classify(model, labels, progress)
            if generate:
                it.result |= questions.exact_matches(model, progress)
    return notes


def _run_of(model: ModelFiles) -> StoredRun | None:
    with suppress(HarnessError):  # A checkpoint is still a model if run.json is damaged.
        if folder := runs.enclosing_run(model.source.weights):
            return read_run(folder)
    return None


def _same_tokens(text: _EvalText, reference: ModelFiles) -> bool:
    """True if the reference reads the text's documents as the same tokens as its model."""
    if text.model is reference:
        return True
    ours, theirs = (
        list(map(it.tokenizer.token_bytes, range(it.config.vocab_size)))
        for it in (text.model, reference)
    )
    if ours != theirs:
        return False
    texts = (replace(text, model=it).windows() for it in (text.model, reference))
    return all(a == b for a, b in zip_longest(*texts))


def _score(subjects: list[_Subject], text: _EvalText, progress: OnProgress) -> list[str]:
    """Add the losses to each subject's result, and return the notes. A second is the reference."""
    score, remaining = Score(), text.windows()
    first = next(remaining, None)
    if first is None:
        raise UsageError(f"{text.settings.dataset} gives no token to predict. Give more text.")

    def report() -> None:
        progress(score.tokens, min(filter(None, [text.estimate, text.max_tokens]), default=None))

    with ExitStack() as stack:
        models = []
        for it in subjects:
            options = plugins.options_for(it.backend, it.threads, it.cache)
            models.append(stack.enter_context(Model(it.backend, it.files.checkpoint, options)))
        for window in chain([first], remaining):
            score.add(window, models, report)
    for subject, loss in zip(subjects, (score.loss, score.reference_loss), strict=False):
        mean = loss / score.tokens
        # JSON has no infinity, so a perplexity past the largest float is None.
        perplexity = math.exp(mean) if mean < math.log(sys.float_info.max) else None
        subject.result |= {"tokens": score.tokens, "loss": mean, "perplexity": perplexity}
        bits_per_byte = loss / math.log(2) / max(1, text.n_bytes)
        subject.result |= {"bytes": text.n_bytes, "bits_per_byte": bits_per_byte}
    for reference in subjects[1:]:
        reference.result["mean_kl"] = score.kl / score.tokens
        reference.result["top1_agreement"] = score.agreements / score.tokens
    return list(text.notes())


@dataclass
class _EvalText:
    """The data as one model's windows. Plain text is left whole, unless a run or a flag divides it.

    Once ``windows`` has run out, ``n_bytes`` is the UTF-8 length of the text that they predict.
    If all of the text is scored, that is its own length, without what a template or tokenizer adds.
    """

    settings: DataSettings
    model: ModelFiles
    run: StoredRun | None
    context: int
    max_tokens: int | None
    max_bytes: float = math.inf

    def __post_init__(self) -> None:
        self._tokenizer = self.model.tokenizer
        if template := self.settings.template:
            self._tokenizer = ChatTemplate(self._tokenizer, template).tokenizer_with_template()
        self._corpus = Corpus(self.settings.dataset, self.settings)
        self._notes: list[str] = []
        self._counts: Counter[str] = Counter()
        self.n_bytes, self.is_cut_short = 0, False
        self.estimate = 0  # of a plain text's tokens, from the part that has been read

    def windows(self) -> Iterator[Window]:
        corpus, tokenizer = self._corpus, self._tokenizer
        if corpus.holds_chats():
            return self._conversations()
        if self.run or self.settings.documents or corpus.has_records:
            # BOS and EOS go where the model's run put them, but the file is read by today's rules.
            rules = RULES[(self.run[0] if self.run else self.settings).data_rules]
            tokens = self._limited(self._documents(rules.encoder(tokenizer, corpus.has_records)))
            return self._counted(joined_windows(tokens, self.context), overlap=True)
        if corpus.guess_document_kind() == "line":
            self._notes.append("Read as one text. --documents line makes each line its own.")
        tokens = self._limited(plain_tokens(next(corpus.texts()), self.model.tokenizer))
        bos = tokenizer.bos_id if tokenizer.adds_bos else None
        return self._counted(windows(tokens, self.context, bos), overlap=False)

    def notes(self) -> Iterator[str]:
        yield from self._notes
        yield from self._corpus.notes()
        yield from reasoning_notes(self._counts)
        if too_long := self._counts["cut"] + self._counts["dropped"]:
            yield f"Conversations that were cut at {self.context:,} tokens: {too_long:,}."

    def _documents(self, encoder: DocumentEncoder) -> Iterator[int]:
        corpus, kind = self._corpus, self.settings.documents
        if self.run:
            settings, progress = self.run
            kind = (
                kind or settings.documents or (None if corpus.has_records else progress.documents)
            )
        kind = (kind or corpus.guess_document_kind()) if encoder.marks_documents else "file"
        last = None
        for ids in encoder.encode(document_blocks(corpus.texts(), kind)):
            for last in ids[ids != START_ID].tolist():
                yield last
        stops = self._tokenizer.stop_ids
        if last is not None and last not in stops and encoder.bos_id in stops:
            yield encoder.bos_id  # It ends the last document, as it does the others.

    def _limited(self, tokens: Iterable[int]) -> Iterator[int]:
        """Yield the tokens up to either limit, and count their bytes."""
        starts_text, max_tokens = True, self.max_tokens or math.inf
        for count, token in enumerate(tokens):
            if count >= max_tokens or self.n_bytes >= self.max_bytes:
                self.is_cut_short = True
                return
            size = len(self._tokenizer.token_bytes(token))
            has_prefix_space = starts_text and self._tokenizer.has_prefix_space(token)
            self.n_bytes += size - 1 if has_prefix_space else size
            starts_text = not size
            if not self._corpus.has_records:
                self.estimate = max(count, count * self._corpus.n_bytes // max(1, self.n_bytes))
            yield token
        self.n_bytes = sum(len(piece.encode()) for text in self._corpus.texts() for piece in text)

    def _counted(self, token_lists: Iterable[list[int]], overlap: bool) -> Iterator[Window]:
        """A window's first token is not predicted, unless it ended the window before."""
        unpredicted = 0
        for index, ids in enumerate(token_lists):
            if not (overlap and index):
                unpredicted += len(self._tokenizer.token_bytes(ids[0]))
            yield Window(ids)
        self.n_bytes -= unpredicted

    def _conversations(self) -> Iterator[Window]:
        if self.settings.documents:
            raise UsageError("Each conversation is a window of its own. Leave out --documents.")
        chats, tokens_left = (
            Conversations(self._corpus, self.context - 1),
            self.max_tokens or sys.maxsize,
        )
        for rows, reply_bytes in chats.masked_rows(self._tokenizer, self._counts):
            token_bytes = 0
            for ids, mask in rows:
                if len(ids) > tokens_left:
                    ids, mask, reply_bytes = ids[:tokens_left], mask[:tokens_left], None
                tokens_left -= len(ids)
                if targets := [*compress(ids, mask)]:
                    token_bytes += sum(len(self._tokenizer.token_bytes(it)) for it in targets)
                    yield Window(ids, mask)
            self.n_bytes += token_bytes if reply_bytes is None else reply_bytes
            if not tokens_left or self.n_bytes >= self.max_bytes:
                self.is_cut_short = True
                return
