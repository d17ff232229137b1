"""``harness.load``: from a model's name to its files, a backend and a ``Model``."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from harness import plugins
from harness.checkpoint import Checkpoint
from harness.contracts import CacheType
from harness.errors import TokenizerError, UsageError
from harness.model import Model
from harness.plugins import BackendChoice
from harness.sources.model_files import ModelFiles, PathLike


def load(
    model: PathLike,
    backend: BackendChoice | None = None,
    tokenizer: PathLike | None = None,
    threads: int | None = None,
    *,
    cache: CacheType = "float32",
    draft: PathLike | None = None,
    adapter: PathLike | Iterable[PathLike] | None = None,
) -> Model:
    """Load a model, downloading it first if necessary.

    Args:
        model: A file, a folder, a training run, a name from ``harness models`` or a Hugging Face
            id.
        backend: A name from ``harness backends``, the path of a Python file that defines a backend,
            or a ``Backend``. The default is the most preferred one that can run the model here. For
            a quantised file, it is one that keeps the weights quantised.
        tokenizer: A tokenizer's file or folder. The default is the model's own.
        threads: The most threads to use. The default is the number of usable cores.
        cache: The type of the KV cache. "float16" halves its memory, at a small cost in accuracy.
        draft: A smaller model with the same vocabulary, for speculative decoding.
        adapter: A LoRA adapter to merge into the weights, or a list of them. Each is a PEFT folder,
            a LoRA run or a hub id.
    """
    files = ModelFiles(model, tokenizer, adapter, task=None)
    return load_files(files, backend, threads, cache, draft)


def load_files(
    files: ModelFiles,
    backend: BackendChoice | None,
    threads: int | None,
    cache: CacheType,
    draft: PathLike | None = None,
) -> Model:
    if draft is not None and files.task != "generate":
        raise UsageError("A draft speeds up generation, and this model does none. Leave it out.")
    chosen = plugins.installed().backend_for(files.checkpoint, backend)
    options = plugins.options_for(chosen, threads, cache)
    tokenizer = files.own_tokenizer  # The model does not keep the files, so they can be closed.
    model = Model(
        chosen,
        replace(files.checkpoint, while_loading=tokenizer.build),
        options,
        tokenizer.get,
        draft=None if draft is None else _draft_checkpoint(draft, files),
        tuned_on_chats=files.is_tuned_on_chats,
        label_record=files.label_record,
        embedding=files.embedding,
        paths=files.paths,
    )
    tokenizer.build()  # The backend may not have called it.
    return model


def _draft_checkpoint(name: PathLike, model: ModelFiles) -> Checkpoint:
    """The weights of a draft model, once it is known to suit the model."""
    draft, size = ModelFiles(name), model.config.vocab_size
    remedy = "A draft must be a smaller model with the same vocabulary."
    if draft.config.vocab_size != size:
        raise UsageError(
            f"The draft has {draft.config.vocab_size:,} tokens, and the model {size:,}. {remedy}"
        )
    try:
        tokenizer = draft.tokenizer
    except TokenizerError:  # These are bare weights, which use the model's tokenizer.
        tokenizer = model.tokenizer
    for token in range(size):
        its, ours = tokenizer.token_bytes(token), model.tokenizer.token_bytes(token)
        if its != ours:
            raise UsageError(
                f"Token {token} is {its!r} in the draft, and {ours!r} in the model. {remedy}"
            )
    if draft.config.n_parameters > model.config.n_parameters:
        raise UsageError(
            f"The draft has {draft.config.n_parameters:,} parameters, and the model only "
            f"{model.config.n_parameters:,}. {remedy}"
        )
    return draft.checkpoint
