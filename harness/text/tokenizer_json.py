"""Hugging Face's ``tokenizer.json``: the tokenizers library encodes, and we decode to bytes."""

from __future__ import annotations

import base64
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from harness.errors import TokenizerError
from harness.files.reading import parse_json, read_text
from harness.text.byte_level import TO_LATIN_1
from harness.text.saving import PIPELINE, PLAIN_CLASS
from harness.text.settings import TokenizerSettings
from harness.text.tokenizer import MARKER, MAX_FILE_BYTES, SPACE_MARK, Tokenizer
from harness.text.vocabulary import BYTE_PIECES, Kind, piece_bytes

_TEXT_IN_A_PROMPT = {"<s>", "</s>", "<unk>"}


class JsonTokenizer(Tokenizer):
    """A SentencePiece-style or byte-level tokenizer."""

    def __init__(
        self, path: Path, settings: TokenizerSettings, spec: dict[str, Any] | None = None
    ) -> None:
        """``spec`` is the pipeline, where ``path`` holds it in another form than JSON."""
        text = read_text(path, TokenizerError, MAX_FILE_BYTES) if spec is None else json.dumps(spec)
        self._path, self._spec = path, spec or parse_json(text, path, TokenizerError)
        self._files = settings.files(PLAIN_CLASS) | {PIPELINE: text.encode()}
        _adapt(self._spec, settings)
        with self._refusals():
            self._library = library = _build(self._spec)
            own_bos = _leading_special(library)

        decoders = {step["type"]: step for step in _steps(self._spec.get("decoder"))}
        if not decoders.keys() & {"ByteLevel", "ByteFallback", "Metaspace", "Replace"}:
            raise TokenizerError(
                f"{path} is neither a SentencePiece-style nor a byte-level tokenizer, "
                "the two kinds that Llama models use. Give the model's own tokenizer."
            )
        self._byte_level = "ByteLevel" in decoders
        self._byte_pieces = frozenset(BYTE_PIECES if "ByteFallback" in decoders else ())
        self._adds_space = "Strip" in decoders or (
            "Metaspace" in decoders and decoders["Metaspace"].get("prepend_scheme") != "never"
        )
        self._added = library.get_added_tokens_decoder()
        self._decoded: dict[int, bytes] = {}

        self.vocab_size = max(library.get_vocab().values(), default=-1) + 1
        if not self.vocab_size:
            raise TokenizerError(f"{path} holds no tokens. Download or export it again.")
        self.markers = {
            added.content: token
            for token, added in self._added.items()
            if added.special and added.content not in _TEXT_IN_A_PROMPT
        }
        lookup, size = library.token_to_id, self.vocab_size
        usual_bos = lookup("<s>") if own_bos is None else own_bos
        self.bos_id = settings.token("bos", lookup, size, usual_bos)
        self.adds_bos = self.bos_id is not None and settings.adds_bos(default=own_bos is not None)
        self.stop_ids = settings.stop_ids(lookup, lookup("</s>"))
        self.eos_id = settings.token("eos", lookup, size, lookup("</s>"))
        self.chat_template = settings.chat_template

    @property
    def special_tokens(self) -> Mapping[str, int]:
        added = {added.content: token for token, added in self._added.items() if added.special}
        return {**super().special_tokens, **added}

    @property
    def files(self) -> Mapping[str, bytes]:
        return self._files

    def has_prefix_space(self, token: int) -> bool:
        return self._adds_space and self.piece(token).startswith(SPACE_MARK)

    def _encode_plain(self, text: str, after: int | None) -> list[int]:
        if after in self._added and self._added[after].rstrip:
            text = text.lstrip()
        with self._refusals():
            library = self._library if after is None else self._continuing
            return list(library.encode(text, add_special_tokens=False).ids)

    @contextmanager
    def _refusals(self) -> Iterator[None]:
        """The library finds some faults only on meeting a text.

        It raises plain Exception, or panics with a BaseException that cannot be imported.
        """
        try:
            yield
        except BaseException as error:
            if not (isinstance(error, Exception) or type(error).__name__ == "PanicException"):
                raise
            raise TokenizerError(
                f"{self._path} is not a usable tokenizer ({error!s:.200}). "
                "Download or export it again."
            ) from None

    @cached_property
    def _continuing(self) -> Any:
        """The library's tokenizer for text that does not start the prompt."""
        steps = _steps(self._spec.get("pre_tokenizer"))
        spacers = [step for step in steps if step.get("prepend_scheme") == "first"]
        for step in spacers:
            step["prepend_scheme"] = "never"
            step.pop("add_prefix_space", None)
        return _build(self._spec) if spacers else self._library

    def _piece(self, token: int) -> str:
        return self._library.id_to_token(token) or ""

    def _bytes(self, token: int) -> bytes:
        if token not in self._decoded:
            self._decoded[token] = self._decode_one(token)
        return self._decoded[token]

    def _decode_one(self, token: int) -> bytes:
        piece = self._piece(token)
        if piece in ("<s>", "</s>") or (self.adds_bos and token == self.bos_id):
            return piece_bytes(piece, Kind.CONTROL)
        if piece in self._byte_pieces:
            return piece_bytes(piece, Kind.BYTE)
        if not self._byte_level:
            return piece_bytes(piece, Kind.NORMAL)
        if token in self._added:
            return piece.encode()
        return piece.translate(TO_LATIN_1).encode("latin-1", errors="replace")


def _adapt(spec: dict[str, Any], settings: TokenizerSettings) -> None:
    """Make the file's pipeline fit for prompts."""
    spec["truncation"] = spec["padding"] = None
    listed = spec.get("added_tokens")
    for added in listed if isinstance(listed, list) else ():  # the library refuses other shapes
        match added:
            case {"content": str(text)} if text in _TEXT_IN_A_PROMPT or MARKER.fullmatch(text):
                added["special"] = True
    # Older Llama files put a space after every special token. transformers overrules them so.
    is_llama = settings.tokenizer_class in ("LlamaTokenizer", "LlamaTokenizerFast")
    if is_llama and any(step["type"] == "Prepend" for step in _steps(spec.get("normalizer"))):
        spec["normalizer"] = None
        spec["pre_tokenizer"] = {
            "type": "Metaspace",
            "replacement": SPACE_MARK,
            "prepend_scheme": settings.prefix_space,
            "split": False,
        }


def _build(spec: dict[str, Any]) -> Any:
    for step in _steps(spec.get("normalizer")):
        if step["type"] == "Precompiled":
            # The library allocates what the table's first word asks for, and aborts if it cannot.
            table = base64.b64decode(step["precompiled_charsmap"] + "==")
            if not 4 < 4 + int.from_bytes(table[:4], "little") <= len(table):
                raise ValueError("its normaliser's table is cut short")
    library = tokenizers.Tokenizer.from_str(json.dumps(spec))
    library.encode_special_tokens = True  # as text, that is: Tokenizer.encode matches them
    return library


def _steps(stage: Any) -> Iterator[dict[str, Any]]:
    """The named steps of a normaliser, pre-tokenizer or decoder, which may be nested sequences."""
    if isinstance(stage, list):
        for step in stage:
            yield from _steps(step)
    elif isinstance(stage, dict):
        if stage.get("type") == "Sequence":
            yield from _steps([stage.get(k) for k in ("normalizers", "pretokenizers", "decoders")])
        elif isinstance(stage.get("type"), str):
            yield stage


def _leading_special(library: Any) -> int | None:
    """The token that the file's post-processor puts before a text, if any."""
    encoding = library.encode("a")
    return int(encoding.ids[0]) if encoding.special_tokens_mask[:1] == [1] else None
