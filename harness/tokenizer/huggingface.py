"""Hugging Face's ``tokenizer.json``: the tokenizers library encodes, and we decode to bytes."""

from __future__ import annotations

import base64
import copy
import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from harness.errors import TokenizerError
from harness.files.reading import parse_json, read_text
from harness.system.machine import trim_heap
from harness.tokenizer.base import (
    BYTE_PIECES,
    MAX_FILE_BYTES,
    MAX_PIECE_LENGTH,
    SPACE_MARK,
    TO_LATIN_1,
    SpecialFrame,
    Tokenizer,
    TokenType,
    any_of,
    piece_bytes,
    require_unicode,
)
from harness.tokenizer.config import (
    AddedToken,
    TokenizerConfig,
    is_always_special,
)
from harness.tokenizer.saving import FAST_CLASS, TOKENIZER_JSON, added_token, metaspace_step
from harness.tokenizer.wordpiece import SUBWORD_PREFIX

MAX_STEPS, MAX_GROWTH = 256, 64
LARGE = 1 << 16  # Above this many tokens, building spends some time to save memory.
_SEQUENCES = ("normalizers", "pretokenizers", "processors", "decoders")
_BPE_OPTIONS = (
    *("dropout", "unk_token", "continuing_subword_prefix", "end_of_word_suffix"),
    *("fuse_unk", "byte_fallback", "ignore_merges"),
)
_BERT_OPTIONS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
# The most characters that each of these steps can turn one character into.
_STANDARD_GROWTH = {"NFC": 3, "NFD": 4, "NFKC": 18, "NFKD": 18, "Precompiled": 18, "Lowercase": 2}
_STANDARD_GROWTH |= {"BertNormalizer": 4, "ByteLevel": 5, "Metaspace": 2, "Nmt": 1}
# A regex with none of these optional parts, anchors and empty branches consumes a character.
_MAY_MATCH_NOTHING = re.compile(r"[*?$]|\{0*[,}]|(?<!\[)\^|\\[AbBGKyYzZ]|(^|[(|])($|[|)])")


class HuggingFaceTokenizer(Tokenizer):
    """A SentencePiece-style, byte-level or WordPiece tokenizer."""

    def __init__(
        self, path: Path, config: TokenizerConfig, contents: str | dict[str, Any] | None = None
    ) -> None:
        """``contents`` is the file's text if it has been read, or a GGUF file's pipeline.

        Such a pipeline is left without its BPE's vocabulary and merges.
        """
        if contents is None:
            contents = read_text(path, TokenizerError, MAX_FILE_BYTES)
        self._path = path
        self._original: bytes | dict[str, Any]  # what is saved, without the config's edits
        if isinstance(contents, str):
            self._spec = parse_json(contents, path, TokenizerError)
            self._original = contents.encode()  # As text, it may take four bytes a character.
        else:
            self._spec = contents | {"added_tokens": list(map(dict, contents["added_tokens"]))}
            self._original = contents
        with self._library_errors():
            _apply_config(self._spec, config)
            _require_bounded(self._spec)
            self._model, size = _take_model(self._spec)
            self._library = library = _build(self._spec, self._model)
            prepended_bos = _post_processor_bos(library)
            decoders = {step["type"]: step for step in _steps(self._spec.get("decoder"))}
        if size > LARGE:
            trim_heap()
        if not decoders.keys() & {"ByteLevel", "ByteFallback", "Metaspace", "Replace", "WordPiece"}:
            raise TokenizerError(
                f"{path} is neither a SentencePiece-style nor a byte-level tokenizer, "
                "nor BERT's WordPiece. Give the model's own tokenizer."
            )
        self._byte_level = "ByteLevel" in decoders
        self._word_pieces = "WordPiece" in decoders
        self._byte_pieces = frozenset(BYTE_PIECES if "ByteFallback" in decoders else ())
        self._adds_space = "Strip" in decoders or (
            "Metaspace" in decoders and decoders["Metaspace"].get("prepend_scheme") != "never"
        )
        self._decoded: dict[int, bytes] = {}
        self._continuations: dict[bool, Any] = {}

        added = {
            token: AddedToken(each.content, each.special, each.lstrip, each.rstrip)
            for token, each in library.get_added_tokens_decoder().items()
        }
        rows = config.embedding_rows
        size = max([size, *(token + 1 for token in added if token < (rows or token + 1))])
        if not size:
            raise TokenizerError(f"{path} holds no tokens. Download or export it again.")
        lookup = library.token_to_id
        # In Qwen's byte-level vocabulary, <s> and </s> are ordinary pieces of HTML.
        ends = (lookup("<s>"), lookup("</s>"))
        bos, eos = (it if it in added or not self._byte_level else None for it in ends)
        bos = bos if prepended_bos is None else prepended_bos
        config, adds_bos = replace(config, stops_at_bos=False), prepended_bos is not None
        super().__init__(config, size, added, lookup, bos, eos, adds_bos)
        # The library must not produce an added token for which the embedding has no row.
        if dropped := {each.piece for token, each in added.items() if token >= size}:
            listed = self._spec["added_tokens"]
            listed[:] = (entry for entry in listed if entry["content"] not in dropped)
            self._library = _build(self._spec, self._model)

    @cached_property
    def files(self) -> Mapping[str, bytes]:
        config_files = self.config.files({"tokenizer_class": FAST_CLASS})
        contents = self._original
        if isinstance(contents, dict):
            model = json.loads(self._library.to_str())["model"]
            contents = json.dumps(contents | {"model": model}).encode()
        return config_files | {TOKENIZER_JSON: contents}

    def has_prefix_space(self, token: int) -> bool:
        if self._word_pieces:
            return not self.piece(token).startswith(SUBWORD_PREFIX)
        return self._adds_space and self.piece(token).startswith(SPACE_MARK)

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        joined = "\n".join(texts)
        require_unicode(joined)
        with self._library_errors():
            has_special = self._special_pattern.search(joined)
            library = self._matching_library if has_special else self._library
            return [it.ids for it in library.encode_batch_fast(texts, add_special_tokens=False)]

    def special_frame(self, pair: bool) -> SpecialFrame:
        """The post-processor decides, so it is shown a text and its additions are read off."""
        with self._library_errors():
            text = self._library.encode("a", add_special_tokens=False)
            framed = self._library.post_process(text, text if pair else None)
        ids, places = framed.ids, [at for at, it in enumerate(framed.special_tokens_mask) if not it]
        if len(places) == len(ids) or not places:
            return super().special_frame(pair)
        between = ids[places[0] + len(text) : places[-len(text)]]
        after = ids[places[-1] + 1 :] or super().special_frame(pair=False).after
        return SpecialFrame(ids[: places[0]], between, after, framed.type_ids[-1])

    @cached_property
    def _special_pattern(self) -> re.Pattern[str]:
        return re.compile(any_of(self.added_ids(special=True)))

    @cached_property
    def _matching_library(self) -> Any:
        """A library tokenizer that matches special tokens. Few texts need it, so it is lazy."""
        library = _build(self._spec, self._model)
        library.encode_special_tokens = False
        return library

    def _split_added(self, part: str | int) -> list[str | int]:
        return [part]  # The library matches added tokens itself.

    def _encode_plain(self, text: str, after: int | None) -> list[int]:
        with self._library_errors():
            library = self._library if after is None else self._continuation(after in self.added)
            return list(library.encode(text, add_special_tokens=False).ids)

    @contextmanager
    def _library_errors(self) -> Iterator[None]:
        """Turn the library's errors into ours. Some appear only when it encodes a text.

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

    def _continuation(self, after_added: bool) -> Any:
        """Return a library tokenizer for text that follows an added token, or other text.

        The library would treat that text as the start of a prompt, and add a prefix space.
        """
        if after_added not in self._continuations:
            stages = {
                key: copy.deepcopy(self._spec.get(key)) for key in ("normalizer", "pre_tokenizer")
            }
            for step in _steps(list(stages.values())):
                if step["type"] == "Metaspace":
                    if not after_added or step.get("prepend_scheme") == "first":
                        step["prepend_scheme"] = "never"
                        step.pop("add_prefix_space", None)
                elif not after_added and step["type"] == "Prepend":
                    step |= {"type": "Sequence", "normalizers": []}
                elif not after_added and step.get("add_prefix_space"):
                    step["add_prefix_space"] = False
            same = all(stage == self._spec.get(key) for key, stage in stages.items())
            self._continuations[after_added] = (
                self._library if same else _build(self._spec | stages, self._model)
            )
        return self._continuations[after_added]

    def _piece(self, token: int) -> str:
        return self._library.id_to_token(token) or ""

    def _bytes(self, token: int) -> bytes:
        if token not in self._decoded:
            self._decoded[token] = self._decode_one(token)
        return self._decoded[token]

    def _decode_one(self, token: int) -> bytes:
        piece = self._piece(token)
        is_special = token in self.added or token in (self.bos_id, self.eos_id)
        if (is_special and piece in ("<s>", "</s>")) or (self.adds_bos and token == self.bos_id):
            return piece_bytes(piece, TokenType.CONTROL)
        if self._word_pieces:
            return (piece[2:] if piece.startswith(SUBWORD_PREFIX) else f" {piece}").encode()
        if piece in self._byte_pieces:
            return piece_bytes(piece, TokenType.BYTE)
        if not self._byte_level:
            return piece_bytes(piece, TokenType.NORMAL)
        if token in self.added:
            return piece.encode()
        return piece.translate(TO_LATIN_1).encode("latin-1", errors="replace")


def _apply_config(spec: dict[str, Any], config: TokenizerConfig) -> None:
    """Edit a pipeline in place, as transformers does when it loads the folder."""
    spec["truncation"] = spec["padding"] = None
    listed = spec.setdefault("added_tokens", [])
    if isinstance(listed, list) and all(isinstance(it, dict) for it in listed):
        known = {it["content"]: it for it in listed if isinstance(it.get("content"), str)}
        # As in transformers, the folder's other files add tokens and flags.
        for token, added in sorted(config.added_tokens.items()):
            if added.piece not in known:
                known[added.piece] = added_token(token, added.piece, special=False)
                listed.append(known[added.piece])
            known[added.piece] |= {
                flag: True for flag in ("special", "lstrip", "rstrip") if getattr(added, flag)
            }
        for piece, entry in known.items():
            if is_always_special(piece):
                entry["special"] = True
    # transformers takes BERT's normaliser from tokenizer_config.json.
    if config.tokenizer_class in ("BertTokenizer", "BertTokenizerFast"):
        stated = config.config_json
        for step in _steps(spec.get("normalizer")):
            if step["type"] == "BertNormalizer":
                step |= {name: stated[key] for key, name in _BERT_OPTIONS.items() if key in stated}
    # Older Llama files put a space after every special token, which transformers overrides.
    is_llama = config.tokenizer_class in ("LlamaTokenizer", "LlamaTokenizerFast")
    if is_llama and any(step["type"] == "Prepend" for step in _steps(spec.get("normalizer"))):
        spec["normalizer"] = None
        scheme = config.spacing if config.spacing in ("never", "always") else "first"
        spec["pre_tokenizer"] = metaspace_step(SPACE_MARK, scheme)


def _take_model(spec: dict[str, Any]) -> tuple[Any, int]:
    """Build the library's model, and return it with its number of ids.

    A BPE's vocabulary and merges are taken out of ``spec``, where they would hold up to 150 MB.
    They go to the library as Python objects, which is quicker than through JSON.
    """
    fields = spec["model"]
    vocab = fields["vocab"]
    if fields.get("type") == "BPE":
        merges = fields["merges"]
        fields |= {"vocab": {}, "merges": []}
        parsed = tokenizers.Tokenizer.from_str(json.dumps({"model": fields})).model
        options = {key: value for key in _BPE_OPTIONS if (value := getattr(parsed, key))}
        if merges and isinstance(merges[0], str):  # GGUF and older files have "left right".
            merges = (merge.split(" ") for merge in merges if not merge.startswith("#version"))
        merges = _sharing_strings(merges, vocab) if len(vocab) > LARGE else list(map(tuple, merges))
        model = tokenizers.models.BPE(vocab, merges, **options)
    else:
        model = tokenizers.Tokenizer.from_str(json.dumps({"model": fields})).model
    return model, max(vocab.values(), default=-1) + 1 if isinstance(vocab, dict) else len(vocab)


def _sharing_strings(merges: Iterable[Sequence[str]], vocab: Iterable[str]) -> list[Any]:
    """Return merges that refer to the vocabulary's own strings, so that their copies are freed."""
    own = {piece: piece for piece in vocab}.get
    return [(own(left, left), own(right, right)) for left, right in merges]


def _build(spec: dict[str, Any], model: Any) -> Any:
    """Return a library tokenizer with the steps and added tokens of ``spec``, around ``model``."""
    bare = spec | {"model": {"type": "BPE", "vocab": {}, "merges": []}}
    added = tokenizers.Tokenizer.from_str(json.dumps(bare)).get_added_tokens_decoder()
    # An added token's id depends on the vocabulary, so those are added last.
    library = tokenizers.Tokenizer.from_str(json.dumps(bare | {"added_tokens": []}))
    library.model = model
    library.add_tokens([token for _, token in sorted(added.items())])
    library.encode_special_tokens = True  # Encode them as text: Tokenizer.split matches them.
    return library


def _require_bounded(spec: dict[str, Any]) -> None:
    """Refuse what would exhaust the library's memory or stack, since it then aborts the process."""
    steps = _steps([spec.get("normalizer"), spec.get("pre_tokenizer")])
    processors = _steps(spec.get("post_processor"))
    if len(steps) + len(processors) > MAX_STEPS:
        raise ValueError(f"it has over {MAX_STEPS} steps")
    if _growth(steps) * math.prod(map(_template_growth, processors)) > MAX_GROWTH:
        raise ValueError(f"its steps can make a text over {MAX_GROWTH} times longer")
    model = spec.get("model") or {}
    vocab = model.get("vocab", ())
    pieces = vocab if isinstance(vocab, dict) else [piece for piece, _ in vocab]
    if max(map(len, pieces), default=0) > MAX_PIECE_LENGTH:
        raise ValueError(f"a token is over {MAX_PIECE_LENGTH:,} characters long")
    for key in ("unk_token", "continuing_subword_prefix", "end_of_word_suffix"):
        if len(model.get(key) or "") > MAX_GROWTH:  # Each character of a text may get a copy.
            raise ValueError(f"its {key} is over {MAX_GROWTH} characters long")


def _steps(stage: Any) -> list[dict[str, Any]]:
    """Flatten a normaliser, pre-tokenizer, post-processor or decoder, or a list of those."""
    steps = []
    for step in filter(None, stage if isinstance(stage, list) else [stage]):
        # The library would guess the type, and then the step's growth could not be bounded.
        if not (isinstance(step, dict) and isinstance(step.get("type"), str)):
            raise ValueError("one of its steps has no type")
        steps.append(step)
        for key in _SEQUENCES:
            steps += _steps(step.get(key))
    return steps


def _growth(steps: list[dict[str, Any]]) -> float:
    """Bound how many characters one can become, allowing each standard step once for free.

    It is worked out from the last step back, so that replacements that do not feed one another
    are not multiplied together.
    """
    default, seen = 1.0, set()  # ``default`` bounds each character that is not in ``bounds``.
    bounds: dict[str, float] = {}
    for step in reversed(steps):
        kind, pattern = step["type"], step.get("pattern") or {}
        text = {"Replace": step.get("content"), "Prepend": step.get("prepend")}.get(kind) or ""
        added = sum(bounds.get(it, default) * count for it, count in Counter(text).items())
        if kind == "Replace" and pattern.get("String"):
            literal = pattern["String"]
            bounds |= {
                it: max(bounds.get(it, default), added / len(literal)) for it in set(literal)
            }
        elif kind == "Replace" and not _MAY_MATCH_NOTHING.search(pattern.get("Regex", "")):
            default, bounds = max(default, added), {it: max(n, added) for it, n in bounds.items()}
        elif text:
            default, bounds = default + added, {it: n + added for it, n in bounds.items()}
        elif kind in _STANDARD_GROWTH:
            allowed = _STANDARD_GROWTH[kind]
            most = max(allowed, _longest_in_table(step)) if kind == "Precompiled" else allowed
            factor = most if kind in seen else most / allowed
            default, bounds = max([default, *bounds.values()]) * factor, {}
            seen.add(kind)
    return max([default, *bounds.values()])


def _longest_in_table(step: dict[str, Any]) -> int:
    """SentencePiece's table is the size of a trie, the trie, and replacements that end in NUL."""
    table = base64.b64decode(step["precompiled_charsmap"] + "==")
    end = 4 + int.from_bytes(table[:4], "little")
    if not 4 < end <= len(table):  # The library allocates whatever that size asks for.
        raise ValueError("its normaliser's table is cut short")
    return max(map(len, table[end:].decode().split("\0")))


def _template_growth(step: dict[str, Any]) -> int:
    """A post-processor's template holds the text and special tokens, each any number of times."""
    lengths = [len(it["ids"]) for it in step.get("special_tokens", {}).values()]
    return max(1, len(step.get("single", ()))) * max([1, *lengths])


def _post_processor_bos(library: Any) -> int | None:
    """Return the token that the post-processor puts before a text, if any."""
    encoding = library.encode("a")
    return int(encoding.ids[0]) if encoding.special_tokens_mask[:1] == [1] else None
