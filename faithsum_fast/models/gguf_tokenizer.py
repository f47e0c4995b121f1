"""Builds a tokenizer from the vocabulary in a GGUF file's metadata."""

from collections.abc import Mapping, Sequence
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

NORMAL, UNKNOWN, CONTROL, USER_DEFINED = 1, 2, 3, 4  # the format's types of token
SPECIAL_TOKENS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
TURN_ENDS = ("<|eot_id|>", "<|im_end|>")  # some files name only the base model's end token
SPACE = "▁"

# A file only names the rule that cuts text into words before merging. These are the rules of the models' makers.
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_REST = r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
LLAMA3, QWEN2 = ["|".join([_WORDS, r"\p{N}{1,3}", _REST])], ["|".join([_WORDS, r"\p{N}", _REST])]
SPLITS = {
    "gpt-2": [_GPT2],
    "smollm": [r"\p{N}", _GPT2],
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3", "smaug-bpe"), LLAMA3),  # SmolLM3's file names the last
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), QWEN2),
}


def tokenizer_fields(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a StoredTokenizer."""
    tokens, types = metadata["tokenizer.ggml.tokens"], metadata["tokenizer.ggml.token_type"]
    if (kind := metadata["tokenizer.ggml.model"]) not in ("gpt2", "llama"):
        raise ValueError(f"its tokenizer is of the unsupported type {kind!r}")
    tokenizer = _byte_level(metadata, tokens) if kind == "gpt2" else _sentencepiece(metadata, tokens, types)
    tokenizer.add_tokens(
        [
            AddedToken(token, special=its_type != USER_DEFINED, normalized=False)
            for token, its_type in zip(tokens, types, strict=True)
            if its_type in (UNKNOWN, CONTROL, USER_DEFINED)
        ]
    )
    ids = {name: metadata.get(f"tokenizer.ggml.{key}_token_id") for name, key in SPECIAL_TOKENS.items()}
    special = {name: tokens[index] for name, index in ids.items() if index is not None and 0 <= index < len(tokens)}
    usually_starts = kind == "llama" or metadata["tokenizer.ggml.pre"].startswith("llama")
    if "bos_token" in special and metadata.get("tokenizer.ggml.add_bos_token", usually_starts):
        start = {"id": "start", "ids": [ids["bos_token"]], "tokens": [special["bos_token"]]}
        tokenizer.post_processor = processors.TemplateProcessing(single="start $A", special_tokens=[start])
    template = metadata.get("tokenizer.chat_template")
    return {"backend": tokenizer.to_str(), "chat_template": template, "special_tokens": special}


def end_tokens_of(metadata: Mapping[str, Any]) -> list[int]:
    tokens, template = metadata["tokenizer.ggml.tokens"], metadata.get("tokenizer.chat_template", "")
    keys = (f"tokenizer.ggml.{kind}_token_id" for kind in ("eos", "eot", "eom"))
    named = {metadata[key] for key in keys if key in metadata}
    return sorted(named | {tokens.index(end) for end in TURN_ENDS if end in template and end in tokens})


def _byte_level(metadata: Mapping[str, Any], tokens: Sequence[str]) -> Tokenizer:
    if (splits := SPLITS.get(name := metadata["tokenizer.ggml.pre"])) is None:
        raise ValueError(f"its tokenizer cuts words by the rule {name!r}, and we know only {', '.join(SPLITS)}")
    merges = [tuple(merge.split(" ")) for merge in metadata["tokenizer.ggml.merges"]]
    tokenizer = _merging(tokens, merges, ignore_merges=splits is LLAMA3)
    if splits is QWEN2:
        tokenizer.normalizer = normalizers.NFC()
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splits]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([*cuts, to_bytes]), decoders.ByteLevel()
    return tokenizer


def _sentencepiece(metadata: Mapping[str, Any], tokens: Sequence[str], types: Sequence[int]) -> Tokenizer:
    """The file has scores and no merges: any two pieces may merge, and the result with the best score goes first."""
    listed = zip(tokens, metadata["tokenizer.ggml.scores"], types, strict=True)
    scores = {token: score for token, score, its_type in listed if its_type == NORMAL}
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(scores, key=lambda piece: -scores[piece])
        for cut in range(1, len(piece))
        if piece[:cut] in scores and piece[cut:] in scores
    ]
    unknown = tokens[types.index(UNKNOWN)] if UNKNOWN in types else None
    tokenizer = _merging(tokens, merges, unk_token=unknown, byte_fallback=True)
    prefixed = metadata.get("tokenizer.ggml.add_space_prefix", True)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, "first" if prefixed else "never", split=False)
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=int(prefixed))])
    return tokenizer


def _merging(tokens: Sequence[str], merges: Sequence[tuple[str, str]], **options: Any) -> Tokenizer:
    try:
        return Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges, **options))
    except Exception as error:  # the library raises no narrower class
        raise ValueError(f"its tokenizer is damaged ({error})") from error
