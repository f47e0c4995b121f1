"""Where a source sentence stands in its input, in words."""

from faithsum_fast.results.summary import Summary


def location_label(result: Summary, index: int) -> str:
    """Such as "p. 3", "1:02:05, Chair" or "a.pdf, p. 3". Empty if nothing is known."""
    location = result.locations[index] if result.locations else {}
    parts = []
    if (name := location.get("document")) is not None:
        parts.append(f"document {name}" if isinstance(name, int) else name)
    if "page" in location:
        parts.append(f"p. {location['page']}")
    if "time" in location:
        hours, seconds = divmod(int(location["time"]), 3600)
        minutes, seconds = divmod(seconds, 60)
        parts.append(f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}")
    return ", ".join([*parts, location["speaker"]] if "speaker" in location else parts)
