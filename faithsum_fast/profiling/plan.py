"""What is profiled."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoConfig

from faithsum_fast.errors import FaithsumError
from faithsum_fast.models.loading import DTYPES, load_config
from faithsum_fast.profiling.stand_ins import SHAPES

OURS, REFERENCE = "faithsum", "transformers"


@dataclass(frozen=True)
class Plan:
    """The model and settings of a profile. It goes to each measuring process as JSON."""

    model: str
    random_weights: bool
    dtype: str
    device: str
    attribution: str
    new_tokens: int
    cap: int | None  # bytes
    checker: str
    revision: str | None = None
    quantize: str | None = None  # of our side; the reference runs in `dtype`

    @property
    def on_gpu(self) -> bool:
        return self.device.startswith("cuda")

    @property
    def torch_dtype(self) -> torch.dtype:
        return DTYPES[self.dtype]

    def config(self) -> Any:
        if self.random_weights and self.model in SHAPES:
            family, shape = SHAPES[self.model]
            return AutoConfig.for_model(family, **shape, dtype=self.torch_dtype)
        if (config := load_config(self.model, self.revision)).is_encoder_decoder:
            raise FaithsumError(
                "only decoder-only models are profiled: BART never reads more than 1,024 tokens at once"
            )
        if self.random_weights:
            config.dtype = self.torch_dtype
        return config
