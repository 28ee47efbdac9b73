"""Latency benchmarks of a bundle, and their reports. It needs only the base install."""

from edgerun.bench.measure import Benchmark, benchmark
from edgerun.bench.report import html_report
from edgerun.bench.schedule import Schedule
from edgerun.bench.summary import summarise
from edgerun.bench.trace import perfetto_trace

__all__ = ["Benchmark", "Schedule", "benchmark", "html_report", "perfetto_trace", "summarise"]
