"""What `/metrics` shows to Prometheus."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)


class Metrics:
    def __init__(self) -> None:
        own = self.registry = CollectorRegistry()
        ProcessCollector(registry=own)
        self.requests = Counter("faithsum_requests", "Requests that have ended.", ["route", "status"], registry=own)
        self.in_flight = Gauge("faithsum_requests_in_flight", "Requests that are running or waiting.", registry=own)
        self.tokens = Counter("faithsum_tokens", "Prompt, cached and completion tokens.", ["kind"], registry=own)
        self.slots = Gauge("faithsum_cache_slots", "Tokens that are held, kept or allowed.", ["state"], registry=own)
        self.first_token = Histogram(
            "faithsum_first_token_seconds", "From the queue to the first text.", buckets=SECONDS, registry=own
        )
