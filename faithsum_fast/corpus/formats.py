"""The kinds of input. Nothing heavy is imported here, since the command line lists them."""

STANDARD_INPUT = "-"
ENDINGS = {
    **dict.fromkeys((".txt", ".text", ".md", ".markdown"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".jl"), "jsonl"),
    **{f".{name}": name for name in ("json", "csv", "tsv", "parquet")},
    **dict.fromkeys((".xlsx", ".xlsm"), "excel"),
}
FORMATS = tuple(dict.fromkeys(ENDINGS.values()))
