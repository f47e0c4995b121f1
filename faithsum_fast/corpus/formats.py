"""The kinds of input. Nothing heavy is imported here, since the command line lists them."""

from faithsum_fast.formats.endings import DOCUMENTS, TABLES

STANDARD_INPUT = "-"
FORMATS = tuple(dict.fromkeys((DOCUMENTS | TABLES).values()))
