"""What the service counts, for Prometheus. No label comes from a client."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

VERDICTS = ("normal", "anomalous")


class Metrics:
    """One service's own figures."""

    def __init__(self, threshold: float) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.verdicts = Counter(
            "principals_verdicts", "Pictures judged.", ["verdict"], registry=registry
        )
        self.refusals = Counter(
            "principals_refusals", "Requests answered with an error.", ["status"], registry=registry
        )
        self.seconds = Histogram(
            "principals_request_seconds",
            "From the end of an upload to its verdict, with the wait for the model.",
            registry=registry,
        )
        self.pending = Gauge(
            "principals_pending_requests", "Pictures being received or judged.", registry=registry
        )
        self.last_score = Gauge("principals_last_score", "The latest score.", registry=registry)
        Gauge("principals_threshold", "Higher scores are flagged.", registry=registry).set(
            threshold
        )
        for verdict in VERDICTS:
            self.verdicts.labels(verdict)  # so that each is there from the start, at 0

    def count(self, score: float, anomalous: bool) -> None:
        """Note one verdict."""
        self.verdicts.labels(VERDICTS[anomalous]).inc()
        self.last_score.set(score)
