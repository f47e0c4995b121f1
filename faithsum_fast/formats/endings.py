"""The formats that we read, by the endings of their files' names."""

from pathlib import PurePath

TABLES = {
    **dict.fromkeys((".jsonl", ".ndjson", ".jl"), "jsonl"),
    **{f".{name}": name for name in ("json", "csv", "tsv", "parquet")},
    **dict.fromkeys((".xlsx", ".xlsm"), "excel"),
}
DOCUMENTS = {
    **dict.fromkeys((".txt", ".text", ".md", ".markdown"), "text"),
    ".pdf": "pdf",
    **dict.fromkeys((".docx", ".docm"), "word"),
    **dict.fromkeys((".html", ".htm", ".xhtml"), "html"),
    ".srt": "srt",
    ".vtt": "vtt",
}
COMPRESSED = (".gz", ".bz2", ".xz")
PLAIN = (".txt", ".text", ".md", ".markdown", ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")


def format_by_ending(path: str | PurePath, plain: bool = False) -> str | None:
    """`a.csv.gz` is CSV too. With `plain`, only the endings in PLAIN are known."""
    name = PurePath(path)
    if plain and name.suffix.lower() not in PLAIN:
        return None
    ending = (PurePath(name.stem) if name.suffix.lower() in COMPRESSED else name).suffix.lower()
    return DOCUMENTS.get(ending) or TABLES.get(ending)


def is_document(format_name: str) -> bool:
    """Whether a file of this format is one document. The others hold rows."""
    return format_name in DOCUMENTS.values()
