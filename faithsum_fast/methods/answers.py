"""Answers a question about a document."""

from faithsum_fast.methods.base import MethodContext
from faithsum_fast.methods.prompted import PromptedRecipes
from faithsum_fast.methods.settings import Settings
from faithsum_fast.results.summary import Summary
from faithsum_fast.text.prompts import Prose


def is_unanswered(result: Summary) -> bool:
    return bool(result.citations) and not any(citation["sources"] for citation in result.citations or ())


class AnswerRecipes(PromptedRecipes):
    def __init__(self, settings: Settings, context: MethodContext) -> None:
        super().__init__(settings, context)
        self._wording = Prose.saying(f"Answer from the text above, {settings.length.phrase()}: {settings.question}")
