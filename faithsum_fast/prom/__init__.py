"""PROM's model classes, and the code behind `faithsum prom`. Once imported, transformers' Auto classes load it."""

from faithsum_fast.models.prom import PromConfig, PromForConditionalGeneration

__all__ = ["PromConfig", "PromForConditionalGeneration"]
