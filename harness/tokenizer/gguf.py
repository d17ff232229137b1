"""Building a tokenizer from GGUF metadata, by llama.cpp's rules."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from harness.errors import TokenizerError
from harness.tokenizer.base import (
    BYTE_PIECES,
    MAX_PIECE_LENGTH,
    PASS_TOKENIZER,
    SPACE_MARK,
    Tokenizer,
    TokenType,
    Vocabulary,
)
from harness.tokenizer.bpe import BPETokenizer
from harness.tokenizer.config import (
    CONFIG,
    CONTROL_PIECE,
    END_OF_TURN,
    GEMMA4_END_OF_TURN,
    REPETITION_WINDOW,
    SAMPLING_KEYS,
    TEMPLATE_FILE,
    TEMPLATES_FOLDER,
    AddedToken,
    TokenizerConfig,
    as_json,
)
from harness.tokenizer.llama2c import FIXED_KINDS
from harness.tokenizer.saving import (
    FAST_CONFIG,
    MARK_SPACES,
    SCORED_DECODERS,
    Json,
    bpe_pipeline,
    byte_level_step,
)
from harness.tokenizer.wordpiece import SUBWORD_PREFIX, wordpiece_pipeline

PREFIX, TEMPLATE_KEY = "tokenizer.ggml.", "tokenizer.chat_template"
UNUSED = 5  # the token type of an embedding's padding rows
EOS_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id")
SPECIAL_TOKEN_KEYS = {"unk_token": "unknown_token_id", "pad_token": "padding_token_id"}
# A repetition window that covers any context. Newer versions of llama.cpp no longer take -1.
WHOLE_CONTEXT = 1 << 20
_GEMMA4_RESULT = "<|tool_response>"  # The model writes it after its calls, to wait for results.
# These are special in Gemma 4's tokenizer.json. GGUF calls them user-defined, so that they decode.
GEMMA4_REPLY_TAGS = frozenset(
    {"<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'}
    | {_GEMMA4_RESULT, "<tool_response|>"}
)
# llama.cpp stops at these whatever the file says.
_EOS_PIECES = (
    *(END_OF_TURN, "<|endoftext|>", "<|end|>", "<|eot_id|>", "<|eot|>", "<|eom_id|>"),
    *("<|end_of_text|>", "</s>", "<eos>", "<end_of_turn>", "<end_of_utterance>", "<EOT>", "_<EOT>"),
    *(GEMMA4_END_OF_TURN, _GEMMA4_RESULT),
    *("[EOT]", "[EOS]", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
    *("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]", "<|file_sep|>"),
    *("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
)
_DEFAULT_KINDS = dict(zip(("<unk>", "<s>", "</s>", *BYTE_PIECES), FIXED_KINDS, strict=True))
_MALFORMED = (LookupError, TypeError, ValueError)

_CONTRACTIONS, _LEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_LETTERS = rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+"
_MARKED_LETTERS = rf"{_CONTRACTIONS}|{_LEAD}[\p{{L}}\p{{M}}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
# llama.cpp distinguishes upper from lower case only in ASCII.
_UPPER, _LOWER = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
_CASED = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_PUNCTUATION, _THREE_DIGITS = r"\p{P}$+<=>^~|", "[0-9][0-9][0-9]"
_CJK = "[\u0800-\u9fa5\uac00-\ud7ff]+"
_WIDE_PUNCTUATION = "[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]"


class PreTokenizer(NamedTuple):
    """One of llama.cpp's ways to split text before byte-level BPE."""

    steps: list[Json]  # of a tokenizer.json's pre-tokenizer
    ignore_merges: bool = False  # a word that is a token is taken without merging
    adds_bos: bool = False  # the default, if the file does not say


def _isolate(pattern: str) -> Json:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def _splits(*patterns: str) -> list[Json]:
    """Return steps that split by each pattern in turn."""
    return [*map(_isolate, patterns), byte_level_step(use_regex=False)]


def _words(letters: str, digits: str, after_punctuation: str = "", marks: str = "") -> list[Json]:
    punctuation = rf" ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n{after_punctuation}]*"
    return _splits(rf"{letters}|{digits}|{punctuation}|{_SPACES}")


_FAMILIES = {
    "gpt-2 mpt olmo phi-2 jais trillion gigachat exaone4": PreTokenizer([byte_level_step(True)]),
    "smollm starcoder refact command-r exaone codeshell minerva-7b": PreTokenizer(
        [{"type": "Digits", "individual_digits": True}, byte_level_step(True)]
    ),
    "llama-bpe llama3 llama-v3 falcon3 lfm2": PreTokenizer(
        _words(_LETTERS, r"\p{N}{1,3}"), True, True
    ),
    "dbrx smaug-bpe": PreTokenizer(_words(_LETTERS, r"\p{N}{1,3}")),
    "qwen2 deepseek-r1-qwen stablelm2 megrez": PreTokenizer(_words(_LETTERS, r"\p{N}")),
    "qwen35": PreTokenizer(_words(_MARKED_LETTERS, r"\p{N}", marks=r"\p{M}")),
    "tekken pixtral": PreTokenizer(_words(_CASED, r"\p{N}", "/"), True, True),
    "falcon": PreTokenizer(
        [_isolate(f"[{_PUNCTUATION}`]+"), byte_level_step(True), _isolate(_THREE_DIGITS)]
    ),
    "default": PreTokenizer(
        _splits(
            f"[{_PUNCTUATION}]+",
            r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+",
            r"\p{N}+",
            _THREE_DIGITS,
        )
    ),
    "deepseek-coder": PreTokenizer(_splits(r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}")),
    "deepseek-llm": PreTokenizer(
        _splits(
            r"[\r\n]",
            r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\u0560-\u0588\u10d0-\u10ff\u2d00-\u2d2d\x{1d400}-\x{1d7ff}]]+",
            rf"\s?{_WIDE_PUNCTUATION}+",
            r"\s+\z",
            _CJK,
            r"\p{N}+",
        )
    ),
}
PRE_TOKENIZERS = {
    name: pre_tokenizer for names, pre_tokenizer in _FAMILIES.items() for name in names.split()
}


def tokenizer_from_metadata(path: Path, metadata: Mapping[str, Any]) -> Tokenizer:
    """Build the tokenizer that a GGUF file holds. ``path`` is only for messages."""
    fields = _fields(metadata)
    try:
        match fields.get("model"):
            case "llama":
                return _sentencepiece(path, fields)
            case "gpt2":
                return _byte_level(path, fields)
            case "gemma4":
                return _gemma4(path, fields)
            case "bert":
                return _wordpiece(path, fields)
            case None | "no_vocab" | "none":
                reason = "holds no tokenizer"
            case other:
                reason = f"has a tokenizer of the kind {other!s:.40}, which cannot be read"
    except _MALFORMED as error:
        reason = f"has a tokenizer with a missing or malformed field ({error!s:.100})"
    raise TokenizerError(f"{path} {reason}. {PASS_TOKENIZER}")


def config_from_metadata(metadata: Mapping[str, Any]) -> TokenizerConfig | None:
    """Return only the special tokens and templates, for use with another tokenizer file."""
    fields = _fields(metadata)
    try:
        vocabulary = _vocabulary(fields)
        return replace(_config(fields, vocabulary), added_tokens=vocabulary.added())
    except _MALFORMED:
        return None


def pre_tokenizer_name(pipeline: Json) -> str | None:
    """Return GGUF's name for a byte-level pipeline's pre-tokenizer, if it has one."""
    stage = pipeline.get("pre_tokenizer") or {}
    steps = [_canonical(step) for step in stage.get("pretokenizers", [stage])]
    found = (steps, bool(pipeline["model"].get("ignore_merges")))
    names = (
        name
        for name, known in PRE_TOKENIZERS.items()
        if (known.steps, known.ignore_merges) == found
    )
    return next(names, None)


def byte_level_pipeline(
    pieces: Sequence[str],
    added: Mapping[int, AddedToken],
    merges: Sequence[str | Sequence[str]],
    pre_tokenizer: PreTokenizer,
    bos: int | None,
) -> Json:
    vocab = dict(zip(pieces, range(len(pieces)), strict=True))
    model = {"vocab": vocab, "merges": merges, "ignore_merges": pre_tokenizer.ignore_merges}
    return bpe_pipeline(pieces, added, bos, model) | {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": pre_tokenizer.steps},
        "decoder": byte_level_step(use_regex=True),
    }


def _sentencepiece(path: Path, fields: Mapping[str, Any]) -> Tokenizer:
    vocabulary = _vocabulary(fields)
    # The format makes scores optional, but without them the ids would not be the model's.
    scores = list(map(float, _array(fields, "scores", float, int)[: len(vocabulary)]))
    if len(scores) != len(vocabulary) or any(map(math.isnan, scores)):
        raise ValueError("the scores")
    _require_bytes(path, vocabulary)
    config = _config(fields, vocabulary)
    eos = (
        2 if vocabulary.pieces[2] == "</s>" else int(config.eos_tokens[0])
    )  # as llama2.c lays it out
    vocabulary = replace(vocabulary, scores=scores, bos_id=int(config.bos_tokens[0]), eos_id=eos)
    return BPETokenizer(vocabulary, config)


def _byte_level(path: Path, fields: Mapping[str, Any]) -> Tokenizer:
    from harness.tokenizer.huggingface import HuggingFaceTokenizer

    name = fields.get("pre", "not named")
    if not isinstance(name, str) or name not in PRE_TOKENIZERS:
        raise TokenizerError(
            f"{path} has the pre-tokenizer {name!s:.40}, and only {', '.join(PRE_TOKENIZERS)} "
            f"are known. {PASS_TOKENIZER}"
        )
    vocabulary = _vocabulary(fields)
    config = _config(fields, vocabulary)
    bos = int(config.bos_tokens[0]) if config.add_bos else None
    spec = byte_level_pipeline(
        vocabulary.pieces,
        vocabulary.added(),
        _array(fields, "merges", str),
        PRE_TOKENIZERS[name],
        bos,
    )
    return HuggingFaceTokenizer(path, config, spec)


def _gemma4(path: Path, fields: Mapping[str, Any]) -> Tokenizer:
    """SentencePiece's pieces with ranked merges, and no prefix space. No merge crosses a line."""
    from harness.tokenizer.huggingface import HuggingFaceTokenizer

    vocabulary = _vocabulary(fields)
    _require_bytes(path, vocabulary)
    config, pieces = _config(fields, vocabulary), vocabulary.pieces
    vocab = dict(zip(pieces, range(len(pieces)), strict=True))
    model = {"vocab": vocab, "merges": _array(fields, "merges", str), "byte_fallback": True}
    bos = int(config.bos_tokens[0]) if config.add_bos else None
    spec = bpe_pipeline(pieces, vocabulary.added(), bos, model) | {
        "normalizer": MARK_SPACES,
        "pre_tokenizer": _isolate(r"\n+"),
        "decoder": {"type": "Sequence", "decoders": list(SCORED_DECODERS)},
    }
    return HuggingFaceTokenizer(path, config, spec)


def _require_bytes(path: Path, vocabulary: Vocabulary) -> None:
    if vocabulary.ids_of(TokenType.BYTE).keys() != set(BYTE_PIECES):
        raise TokenizerError(
            f"{path} has a SentencePiece vocabulary without the 256 bytes. {PASS_TOKENIZER}"
        )


def _wordpiece(path: Path, fields: Mapping[str, Any]) -> Tokenizer:
    """GGUF marks the pieces that start a word, where WordPiece marks those that continue one."""
    from harness.tokenizer.huggingface import HuggingFaceTokenizer

    def original(piece: str) -> str:
        if len(piece) > 1 and piece[0] == SPACE_MARK:
            return piece[1:]
        return piece if piece[:1] + piece[-1:] == "[]" else SUBWORD_PREFIX + piece

    pieces = list(map(original, _vocabulary(fields).pieces))
    # Older files do not say whether to lowercase, but an uncased vocabulary has no capital.
    lowercase = fields.get("normalizer.lowercase", "A" not in pieces)
    pipeline = wordpiece_pipeline(pieces, lowercase, fields.get("normalizer.strip_accents"))
    return HuggingFaceTokenizer(path, TokenizerConfig(), pipeline)


def _vocabulary(fields: Mapping[str, Any]) -> Vocabulary:
    """Read the pieces and their types, without scores or the embedding's padding rows."""
    pieces = _array(fields, "tokens", str)
    if max(map(len, pieces)) > MAX_PIECE_LENGTH:
        raise ValueError(f"a token is over {MAX_PIECE_LENGTH:,} characters long")
    if "token_type" in fields:
        types = _array(fields, "token_type", int)
    else:  # the format makes the types optional
        types = [_DEFAULT_KINDS.get(piece, TokenType.NORMAL).value for piece in pieces]
    if len(types) != len(pieces):
        raise ValueError("the token types")
    known = {kind.value: kind for kind in TokenType} | {
        0: TokenType.NORMAL,
        UNUSED: TokenType.UNKNOWN,
    }
    padding = next((n for n, kind in enumerate(reversed(types)) if kind != UNUSED), 0)
    size = len(types) - padding
    pieces, kinds = pieces[:size], list(map(known.__getitem__, types[:size]))
    user_defined = TokenType.USER_DEFINED  # An enum's attributes are slow to look up.
    for token, piece in enumerate(pieces):
        if not piece:
            kinds[token] = TokenType.UNKNOWN
        elif piece[0] == "<" and CONTROL_PIECE.fullmatch(piece):
            if fields.get("model") == "llama":  # Converters disagree on such a token's type.
                kinds[token] = user_defined
        elif kinds[token] is user_defined and (piece in _EOS_PIECES or piece in GEMMA4_REPLY_TAGS):
            kinds[token] = TokenType.CONTROL
    return Vocabulary(pieces, [], kinds)


def _config(fields: Mapping[str, Any], vocabulary: Vocabulary) -> TokenizerConfig:
    pieces, is_sentencepiece = vocabulary.pieces, fields.get("model") == "llama"
    ids = {"bos_token_id": 1, "eos_token_id": 2} if is_sentencepiece and len(pieces) > 2 else {}
    for key in ("bos_token_id", *EOS_KEYS, *SPECIAL_TOKEN_KEYS.values()):
        if type(fields.get(key)) is int and 0 <= fields[key] < len(pieces):
            ids[key] = fields[key]
    eos_token_ids = [ids[key] for key in EOS_KEYS if key in ids]
    present = set(_EOS_PIECES).intersection(pieces)
    if _GEMMA4_RESULT in present:
        present.discard("</s>")  # There it is HTML's tag.
    eos_token_ids += [pieces.index(piece) for piece in _EOS_PIECES if piece in present]
    bos, pre_tokenizer = ids.get("bos_token_id"), PRE_TOKENIZERS.get(str(fields.get("pre")))
    default_adds_bos = is_sentencepiece or (pre_tokenizer and pre_tokenizer.adds_bos)
    is_gemma4 = fields.get("model") == "gemma4"  # llama.cpp then ignores the file's two flags.
    adds_bos = bool(is_gemma4 or fields.get("add_bos_token", default_adds_bos)) and bos is not None
    adds_space = not is_gemma4 and fields.get("add_space_prefix", True)
    named = {name: pieces[ids[key]] for name, key in SPECIAL_TOKEN_KEYS.items() if key in ids}
    generation = _sampling_defaults(fields)
    if "padding_token_id" in ids:
        generation["pad_token_id"] = ids["padding_token_id"]

    # Make the files that a Hugging Face folder would have, in case the tokenizer is saved.
    roles = {"bos_token": bos, "eos_token": next(iter(eos_token_ids), None)}
    ends = {role: pieces[token] for role, token in roles.items() if token is not None}
    files = {CONFIG: as_json({**FAST_CONFIG, "add_bos_token": adds_bos, **named, **ends})}
    files |= _template_files(fields, ends["bos_token"] if adds_bos else None)
    return TokenizerConfig(
        bos_tokens=[] if bos is None else [bos],
        eos_tokens=eos_token_ids,
        special_tokens_map=named,
        add_bos=adds_bos,
        add_eos=fields.get("add_eos_token") is True,
        stops_at_bos=is_sentencepiece,
        spacing="llama.cpp" if adds_space else "never",
        chat_template=fields.get(TEMPLATE_KEY) or None,
        chat_adds_bos=adds_bos,
        generation=generation,
        config_files=files,
    )


def _template_files(fields: Mapping[str, Any], bos: str | None) -> dict[str, bytes]:
    """``bos`` is the piece that llama.cpp puts before a chat. In transformers the template must."""
    prefix, default = f"{TEMPLATE_KEY}.", fields.get(TEMPLATE_KEY) or ""
    named = {k.removeprefix(prefix): text for k, text in fields.items() if k.startswith(prefix)}
    if not all(isinstance(text, str) for text in [default, *named.values()]):
        raise ValueError("a chat template")
    if default and bos is not None and "bos_token" not in default and bos not in default:
        default = "{{ bos_token }}" + default
    files = {TEMPLATE_FILE: default.encode()} if default else {}
    for name in filter(str.isidentifier, named):
        files[f"{TEMPLATES_FOLDER}/{name}.jinja"] = named[name].encode()
    return files


def _sampling_defaults(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return the general.sampling keys as generation_config.json would give them."""
    generation = {
        name: round(fields[key], 6)  # It was stored as float32.
        for name, key in SAMPLING_KEYS.items()
        if type(fields.get(key)) in (int, float)
    }
    if "repetition_penalty" in generation:
        generation.setdefault("repetition_window", REPETITION_WINDOW)
    if not 0 <= generation.get("repetition_window", 0) < WHOLE_CONTEXT:
        del generation["repetition_window"]
    if generation.get("temperature", 1) <= 0:  # transformers has no temperature of 0.
        del generation["temperature"]
        generation["do_sample"] = False
    elif generation:
        generation["do_sample"] = True
    return generation


def _fields(metadata: Mapping[str, Any]) -> dict[str, Any]:
    return {key.removeprefix(PREFIX): value for key, value in metadata.items()}


def _array(fields: Mapping[str, Any], key: str, *kinds: type) -> list[Any]:
    values = fields[key]
    if not isinstance(values, list) or not values or not set(map(type, values)) <= set(kinds):
        raise TypeError(f"{key} should be an array of {kinds[0].__name__}")
    return values


def _canonical(step: Json) -> Json:
    """Rewrite a step so that equivalent steps compare equal."""
    if step.get("type") == "ByteLevel":
        spaced = {"add_prefix_space": step.get("add_prefix_space")}
        return byte_level_step(step.get("use_regex", True)) | spaced
    if regex := step.get("pattern", {}).get("Regex"):
        # tiktoken's spellings, which LFM2.5's larger vocabulary has
        regex = regex.replace("'(?i:[sdmt]|ll|ve|re)", _CONTRACTIONS)
        if regex.endswith(short := r"|\s*[\r\n]|\s+(?!\S)|\s"):
            regex = f"{regex.removesuffix(short)}|{_SPACES}"
        step = step | {"pattern": {"Regex": regex}}
    if (step.get("behavior"), step.get("invert")) == ("Removed", True):  # all text matches
        return step | {"behavior": "Isolated", "invert": False}
    return step
