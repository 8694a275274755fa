"""What the operator sees of each request: a line in the log, and Prometheus's metrics.

Neither holds anything that a client wrote.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from fewbits.runtime.job import Job
from fewbits.server.models import Served

_SECONDS = 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000


class Work(NamedTuple):
    """A request's tokens, and its seconds in each stage."""

    prompt: int = 0
    cached: int = 0
    generated: int = 0
    reasoning: int = 0
    queue: float = 0
    prefill: float = 0
    decode: float = 0

    @property
    def prefill_rate(self) -> float | None:
        return (self.prompt - self.cached) / self.prefill if self.prefill else None

    @property
    def decode_rate(self) -> float | None:
        """The first token comes from the prefill."""
        return (self.generated - 1) / self.decode if self.generated > 1 and self.decode else None

    @property
    def timings(self) -> dict[str, float | None]:
        """But for the first, the names are llama.cpp's, which some clients show."""
        found = {
            "queue_ms": 1000 * self.queue,
            "cache_n": self.cached,
            "prompt_n": self.prompt - self.cached,
            "prompt_ms": 1000 * self.prefill,
            "prompt_per_second": self.prefill_rate,
            "predicted_n": self.generated,
            "predicted_ms": 1000 * self.decode,
            "predicted_per_second": self.decode_rate,
        }
        return {name: value and round(value, 2) for name, value in found.items()}


@dataclass
class Record:
    route: str  # One that the server lacks is "other", since a path is a client's text.
    method: str
    address: str
    began: float = field(default_factory=time.monotonic)
    model: str = ""
    status: int = 499  # This is the usual number for a client that went away.
    jobs: Sequence[Job] = ()
    choices: int = 1  # the jobs that share each prompt
    encoding: Any = None  # the job of an embedder or a reranker

    def work(self) -> Work:
        """Of several replies, each time is that of the slowest."""
        if job := self.encoding:
            end = job.ended or time.monotonic()
            started = job.started or end
            return Work(job.tokens, queue=started - job.submitted, prefill=end - started)
        firsts = self.jobs[:: self.choices]
        return Work(
            sum(len(job.prompt) for job in firsts),
            sum(job.cached_tokens for job in firsts),
            sum(len(job.ids) for job in self.jobs),
            sum(job.reasoning_tokens for job in self.jobs),
            *(max(times) for times in zip(*(job.timings for job in self.jobs), strict=True)),
        )


class Monitor:
    def __init__(self, models: Sequence[Served], log: Callable[[str], object]) -> None:
        self._log, self.registry = log, CollectorRegistry()
        ProcessCollector(registry=self.registry)

        def metric(kind: Any, name: str, meaning: str, *labels: str, **more: Any) -> Any:
            return kind(f"fewbits_{name}", meaning, labels, registry=self.registry, **more)

        def seconds(name: str, meaning: str, *labels: str) -> Any:
            return metric(Histogram, f"{name}_seconds", meaning, *labels, buckets=_SECONDS)

        self._requests = metric(Counter, "requests", "Requests.", "route", "model", "status")
        self._durations = seconds("request", "The time of a whole request.", "route")
        self._counts = {
            "prompt": metric(Counter, "prompt_tokens", "Tokens of prompts.", "model"),
            "cached": metric(Counter, "cached_tokens", "Those that were not prefilled.", "model"),
            "generated": metric(Counter, "generated_tokens", "Tokens of replies.", "model"),
        }
        self._times = {
            "queue": seconds("queue", "The wait before a request's first pass.", "model"),
            "prefill": seconds("prefill", "The time from then to its first token.", "model"),
            "decode": seconds("decode", "The time from its first token to its last.", "model"),
        }
        for index, state in enumerate(("running", "waiting")):
            gauge = metric(Gauge, f"requests_{state}", f"Requests that are {state}.", "model")
            for each in models:
                gauge.labels(each.name).set_function(lambda x=each.model, i=index: x.load[i])
        engines = (getattr(each.model, "engine", None) for each in models)
        if engine := next(filter(None, engines), None):
            used = metric(Gauge, "cache_bytes", "The KV caches of all models, with their prefixes.")
            used.set_function(lambda: engine.scheduler.store.usage.nbytes)
            metric(Gauge, "cache_limit_bytes", "The limit on that.").set(engine.cache_memory)

    def finish(self, record: Record) -> None:
        seconds, work = time.monotonic() - record.began, record.work()
        self._requests.labels(record.route, record.model, record.status).inc()
        self._durations.labels(record.route).observe(seconds)
        if record.route in ("/health", "/metrics") and record.status == 200:
            return  # They are polled, and would bury the rest.
        line = [time.strftime("%Y-%m-%dT%H:%M:%S"), record.address, record.method, record.route]
        line += str(record.status), f"{seconds:.2f}s"
        line += [f"model={record.model}"] * bool(record.model)
        if work.prompt:
            for name, counter in self._counts.items():
                counter.labels(record.model).inc(getattr(work, name))
                line += [f"{name}={getattr(work, name)}"] * (name == "prompt" or bool(record.jobs))
            for name, histogram in self._times.items():
                histogram.labels(record.model).observe(getattr(work, name))
            # A request that was cut off may not have prefilled all the tokens that it counts.
            prefill = work.prefill_rate if record.status == 200 else None
            rates = {"prefill": prefill, "decode": work.decode_rate}
            line += f"queue={work.queue:.2f}s", *(f"{k}={x:.1f}/s" for k, x in rates.items() if x)
        self._log(" ".join(line))
