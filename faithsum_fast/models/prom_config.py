"""PROM's config, apart from its transformers model so that reading a checkpoint does not import model code."""

from transformers import AutoConfig, BartConfig

from faithsum_fast.errors import FaithsumError

FORMAT = 1  # of a checkpoint; see docs/prom.md
MECHANISMS = ("prom", "pointer-generator")
MIXTURES = ("logits", "probabilities")


class PromConfig(BartConfig):
    model_type = "faithsum_prom"

    prom_format: int = FORMAT
    mechanism: str = "prom"
    mixture: str = "logits"
    copy_loss_weight: float = 1.0

    def refuse_unknown(self) -> None:
        if self.prom_format > FORMAT:
            raise FaithsumError(f"the checkpoint has PROM format {self.prom_format}: upgrade faithsum_fast to read it")
        if self.mechanism not in MECHANISMS or self.mixture not in MIXTURES:
            raise FaithsumError(f"mechanism must be one of {MECHANISMS} and mixture one of {MIXTURES}")


AutoConfig.register(PromConfig.model_type, PromConfig)
