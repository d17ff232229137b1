"""Converting any tokenizer to llama2.c's or GGUF's format.

A conversion is refused if plain text would get other ids. Smaller differences give warnings.
"""

from __future__ import annotations

import json
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from harness.errors import TokenizerError, UsageError
from harness.tokenizer.base import (
    BYTE_PIECES,
    Tokenizer,
    TokenType,
    Vocabulary,
    added_token_kind,
    is_chat_model,
)
from harness.tokenizer.bpe import BPETokenizer
from harness.tokenizer.config import (
    END_OF_TURN,
    GEMMA4_END_OF_TURN,
    SAMPLING_KEYS,
    SENTENCEPIECE_SPECIALS,
)
from harness.tokenizer.gguf import (
    EOS_KEYS,
    GEMMA4_REPLY_TAGS,
    PREFIX,
    SPECIAL_TOKEN_KEYS,
    TEMPLATE_KEY,
    UNUSED,
    WHOLE_CONTEXT,
    pre_tokenizer_name,
    tokenizer_from_metadata,
)
from harness.tokenizer.llama2c import vocabulary_bytes
from harness.tokenizer.saving import TOKENIZER_JSON

_PROBE = "It's two  spaces,\ta ﬁne naïve\n\nline: 東京 🦙 1234567 "


def llama2c_file(tokenizer: Tokenizer, vocab_size: int) -> bytes:
    """Return a llama2.c tokenizer file for a model of ``vocab_size`` tokens."""
    vocabulary = _scored_vocabulary(tokenizer)
    if vocabulary is None:
        reason = "it is byte-level BPE or another kind that is not SentencePiece's scored merges"
    elif not tokenizer.adds_bos:
        reason = "its prompts do not start with BOS"
    elif not _gives_same_ids(tokenizer, BPETokenizer(vocabulary)):
        reason = "it would give other token ids there"
    else:
        padding = range(len(vocabulary), vocab_size)  # a reader expects a token for every row
        return vocabulary_bytes(
            Vocabulary(
                [*vocabulary.pieces, *(f"<|pad{token}|>" for token in padding)],
                [*vocabulary.scores, *[0.0] * len(padding)],
                [*vocabulary.kinds, *[TokenType.USER_DEFINED] * len(padding)],
                vocabulary.bos_id,
            )
        )
    raise TokenizerError(
        f"llama2.c's format cannot hold this tokenizer: {reason}. Convert to gguf or hf instead."
    )


def gguf_metadata(tokenizer: Tokenizer, vocab_size: int) -> dict[str, Any]:
    """Return a GGUF file's tokenizer metadata for a model of ``vocab_size`` tokens."""
    require_rows(tokenizer, vocab_size)
    if _is_gemma4(tokenizer):
        fields = _gemma4_fields(tokenizer)
    elif vocabulary := _scored_vocabulary(tokenizer):
        fields = _sentencepiece_fields(tokenizer, vocabulary)
    else:
        fields = _byte_level_fields(tokenizer)
    padding = range(len(fields["tokens"]), vocab_size)  # llama.cpp needs a token for every row
    fields["tokens"] += [f"[PAD{token}]" for token in padding]
    fields["token_type"] += [UNUSED] * len(padding)
    if "scores" in fields:
        fields["scores"] += [0.0] * len(padding)
    # GGUF holds three stop tokens. BOS comes last, since it is the one that may be left out.
    others = sorted(
        tokenizer.stop_ids - {tokenizer.eos_id}, key=lambda it: (it == tokenizer.bos_id, it)
    )
    fields |= dict(zip(EOS_KEYS, [tokenizer.eos_id, *others], strict=False))
    fields |= {"bos_token_id": tokenizer.bos_id, "add_bos_token": tokenizer.adds_bos}
    config = tokenizer.config
    for name, key in SPECIAL_TOKEN_KEYS.items():
        piece = config.special_tokens_map.get(name)
        if piece in fields["tokens"]:
            fields[key] = fields["tokens"].index(piece)
    if config.generation.get("pad_token_id") in range(vocab_size):
        fields["padding_token_id"] = int(config.generation["pad_token_id"])
    metadata = {PREFIX + key: value for key, value in fields.items()}
    metadata[TEMPLATE_KEY] = tokenizer.chat_template
    metadata |= {f"{TEMPLATE_KEY}.{name}": text for name, text in config.named_templates.items()}
    metadata[f"{TEMPLATE_KEY}s"] = list(config.named_templates) or None
    metadata |= _sampling_fields(config.generation)
    metadata = {key: value for key, value in metadata.items() if value is not None}

    converted = tokenizer_from_metadata(Path("The GGUF file"), metadata)
    if not _gives_same_ids(tokenizer, converted):
        raise _gguf_error("it would give other token ids there")
    if not converted.stop_ids >= tokenizer.stop_ids - {tokenizer.bos_id}:
        raise _gguf_error(f"it has more than {len(EOS_KEYS)} stop tokens")
    return metadata


def llama2c_differences(tokenizer: Tokenizer) -> Iterator[str]:
    """Yield a warning for each thing that llama2.c's format loses."""
    if tokenizer.chat_template is not None:
        yield "llama2.c's format has no place for the chat template. To chat, pass --template."
    if lost_keys := _generation_keys(tokenizer):
        yield f"llama2.c's format has no place for {', '.join(lost_keys)}."
    if lost_stops := tokenizer.stop_ids - {1, 2, tokenizer.control_tokens.get(END_OF_TURN)}:
        pieces = ", ".join(tokenizer.piece(token) for token in sorted(lost_stops))
        yield f"llama2.c's format has no list of stop tokens, so text will not end at {pieces}."
    if vocabulary := _scored_vocabulary(tokenizer):
        yield from _differences(tokenizer, BPETokenizer(vocabulary))


def gguf_differences(tokenizer: Tokenizer, metadata: Mapping[str, Any]) -> Iterator[str]:
    """Yield a warning for each thing that this GGUF metadata loses."""
    kept = {*SAMPLING_KEYS, "pad_token_id", "do_sample"}
    if lost := [key for key in _generation_keys(tokenizer) if key not in kept]:
        yield f"GGUF has no place for {', '.join(lost)}."
    yield from _differences(tokenizer, tokenizer_from_metadata(Path("The GGUF file"), metadata))


def require_rows(tokenizer: Tokenizer, vocab_size: int) -> None:
    if tokenizer.vocab_size > vocab_size:
        raise TokenizerError(
            f"The tokenizer has {tokenizer.vocab_size:,} tokens, but the model only "
            f"{vocab_size:,}. Use the tokenizer that the model was trained with."
        )


def _sentencepiece_fields(tokenizer: Tokenizer, vocabulary: Vocabulary) -> dict[str, Any]:
    kinds = list(vocabulary.kinds)
    for token in tokenizer.control_tokens.values():
        kinds[token] = TokenType.CONTROL
    return {
        "model": "llama",
        "tokens": list(vocabulary.pieces),
        "scores": list(map(float, vocabulary.scores)),
        "token_type": list(map(int, kinds)),
        "unknown_token_id": kinds.index(TokenType.UNKNOWN) if TokenType.UNKNOWN in kinds else None,
        "add_space_prefix": tokenizer.encode_parts(["a"]) != tokenizer.encode_parts(["a"], True),
    }


def _is_gemma4(tokenizer: Tokenizer) -> bool:
    """Gemma 3's pipeline is the same, but llama.cpp's converter gives it scores, not merges."""
    has_merges = tokenizer.vocabulary is None and GEMMA4_END_OF_TURN in tokenizer.control_tokens
    return has_merges and set(BYTE_PIECES) <= set(_pieces(tokenizer))


def _gemma4_fields(tokenizer: Tokenizer) -> dict[str, Any]:
    pieces = _pieces(tokenizer)
    kinds = dict.fromkeys(BYTE_PIECES, TokenType.BYTE)
    kinds |= dict.fromkeys(
        GEMMA4_REPLY_TAGS & tokenizer.control_tokens.keys(), TokenType.USER_DEFINED
    )
    return {
        "model": "gemma4",
        "tokens": pieces,
        "token_type": list(map(int, map(kinds.get, pieces, _kinds(tokenizer)))),
        "merges": list(map(" ".join, _merges(_pipeline(tokenizer)))),
        "add_space_prefix": False,
    }


def _byte_level_fields(tokenizer: Tokenizer) -> dict[str, Any]:
    pipeline = _pipeline(tokenizer)
    merges = _merges(pipeline)
    if pipeline is None or not merges:
        raise _gguf_error(
            "it is neither SentencePiece's scored merges nor byte-level BPE with merges"
        )
    name = pre_tokenizer_name(pipeline)
    if name is None:
        raise _gguf_error("it splits text in a way that has no name there")
    return {
        "model": "gpt2",
        "pre": name,
        "tokens": _pieces(tokenizer),
        "token_type": list(map(int, _kinds(tokenizer))),
        "merges": list(map(" ".join, merges)),
    }


def _sampling_fields(generation: Mapping[str, Any]) -> dict[str, Any]:
    values = {}
    for name in SAMPLING_KEYS:
        value = generation.get(name)
        if isinstance(value, int | float) and 0 <= value < 2**31:
            values[name] = int(value) if name in ("top_k", "repetition_window") else float(value)
    if generation.get("do_sample") is False:
        values["temperature"] = 0.0
    if "repetition_penalty" in values:
        values.setdefault("repetition_window", WHOLE_CONTEXT)  # as in transformers
    return {SAMPLING_KEYS[name]: value for name, value in values.items()}


def _scored_vocabulary(tokenizer: Tokenizer) -> Vocabulary | None:
    """Return the tokenizer's scored pieces, or derive scores from its ranked merges."""
    if tokenizer.vocabulary is not None:
        return tokenizer.vocabulary
    pipeline, bos, eos = _pipeline(tokenizer), tokenizer.bos_id, tokenizer.eos_id
    if not pipeline or not pipeline["model"].get("byte_fallback") or bos is None or eos is None:
        return None
    pieces, kinds = _pieces(tokenizer), _kinds(tokenizer)
    if not set(pieces) >= set(BYTE_PIECES):
        return None
    merges = _merges(pipeline)
    ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
    for token, piece in enumerate(pieces):
        if piece.startswith("<0x") and piece in BYTE_PIECES:
            kinds[token] = TokenType.BYTE
        elif piece in ("<unk>", pipeline["model"].get("unk_token")):
            kinds[token] = TokenType.UNKNOWN
        elif piece in tokenizer.control_tokens:
            kinds[token] = added_token_kind(tokenizer.added[token])
    scores = [-float(ranks.get(piece, len(merges))) for piece in pieces]
    # A chat model's EOS may be a control token, but llama2.c's layout needs it to be </s>.
    return Vocabulary(pieces, scores, kinds, bos, 2 if pieces[2] == "</s>" else eos)


def _pipeline(tokenizer: Tokenizer) -> dict[str, Any] | None:
    contents = tokenizer.files.get(TOKENIZER_JSON)
    return json.loads(contents) if contents else None


def _merges(pipeline: Mapping[str, Any] | None) -> list[list[str]]:
    merges = pipeline["model"].get("merges", []) if pipeline else []
    return [merge.split(" ") if isinstance(merge, str) else merge for merge in merges]


def _pieces(tokenizer: Tokenizer) -> list[str]:
    return [tokenizer.piece(token) or f"[PAD{token}]" for token in range(tokenizer.vocab_size)]


def _kinds(tokenizer: Tokenizer) -> list[TokenType]:
    added = dict.fromkeys(tokenizer.added, TokenType.USER_DEFINED)
    added |= dict.fromkeys(tokenizer.special_tokens.values(), TokenType.CONTROL)
    return [added.get(token, TokenType.NORMAL) for token in range(tokenizer.vocab_size)]


def _gives_same_ids(tokenizer: Tokenizer, converted: Tokenizer) -> bool:
    """Compare ids on text that normalisers change, and on a sample of the vocabulary.

    The text is in NFC, as nearly all text is. Losing Qwen's NFC normaliser only gets a warning.
    """
    sample = range(0, tokenizer.vocab_size, max(1, tokenizer.vocab_size // 500))
    added = {*tokenizer.added, *converted.added}
    probe = _PROBE + tokenizer.decode(token for token in sample if token not in added)
    probe = unicodedata.normalize("NFC", probe)
    parts = [part for part in converted._split_added(probe) if isinstance(part, str)]
    return all(
        tokenizer.encode_parts([it]) == converted.encode_parts([it]) for it in map(str.strip, parts)
    )


def _differences(tokenizer: Tokenizer, converted: Tokenizer) -> Iterator[str]:
    """Yield warnings if the conversion changes the ids of added tokens, accents or a chat."""
    matched = [it for it in tokenizer.added if tokenizer.piece(it) not in SENTENCEPIECE_SPECIALS]
    pieces = map(tokenizer.piece, matched[:1] + matched[-1:])
    around_added = (f"a{piece}{after}" for piece in pieces for after in ("b", " b"))
    for text in [" Hi", *around_added, "e\N{COMBINING ACUTE ACCENT}"]:
        before, after = _try_encode(tokenizer.encode, text), _try_encode(converted.encode, text)
        if before != after:
            yield f"{text!a} is {before} in the source, and {after} in this format."
            break
    if is_chat_model(tokenizer) and converted.chat_template == tokenizer.chat_template:
        from harness.chat.template import chat_ids

        chat = [{"role": role, "content": "Hi"} for role in ("user", "assistant", "user")]
        before, after = (_try_encode(chat_ids, each, chat) for each in (tokenizer, converted))
        if before != after:
            yield f"A short chat's prompt is {before} in the source, and {after} in this format."


def _try_encode(encode: Callable[..., list[int]], *arguments: object) -> list[int] | None:
    try:
        return encode(*arguments)
    except UsageError:  # a template that refuses the chat, or a character with no token
        return None


def _generation_keys(tokenizer: Tokenizer) -> list[str]:
    """Return the keys of generation_config.json that affect generation, besides BOS and EOS."""
    config = tokenizer.config.generation
    bookkeeping = ("_", "bos_token_id", "eos_token_id", "transformers_version", "use_cache")
    return [key for key in config if not key.startswith(bookkeeping)]


def _gguf_error(reason: str) -> TokenizerError:
    return TokenizerError(f"GGUF cannot hold this tokenizer: {reason}. Convert to hf instead.")
