"""Text, a tokenizer and a model's shape that need no download."""

from functools import cache
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from faithsum_fast.methods.calibrating import bundled_documents
from faithsum_fast.text.chat import ChatEncoder

END_TOKEN = 2
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
}
LLAMA_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 131072,
    "rope_parameters": LLAMA3_ROPE | {"original_max_position_embeddings": 8192},
}
SHAPES = {"llama-3.1-8b": ("llama", LLAMA_8B)}


@cache
def _articles() -> list[str]:
    return [document.text for document in bundled_documents()]


def small_tokenizer(size: int = 600) -> Any:
    """Byte-level BPE learnt from the samples, with a chat template."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    controls, alphabet = ["<|pad|>", "<|im_start|>", "<|im_end|>"], pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=controls, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(_articles(), trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token=controls[0], eos_token=controls[END_TOKEN], chat_template=TEMPLATE
    )


def document_of_length(tokenizer: Any, tokens: int) -> str:
    """The samples, repeated as often as it takes."""
    ids = ChatEncoder(tokenizer).encode_reply(" ".join(_articles()) + " ").ids
    return tokenizer.decode((ids * (1 + tokens // len(ids)))[:tokens])
