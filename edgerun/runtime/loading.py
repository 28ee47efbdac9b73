"""From a bundle's path to a warmed executor, and `build`, which does the slow part ahead of time."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TypeVar

from edgerun.backends.base import Engine
from edgerun.backends.cache import EngineCache
from edgerun.bundle import Bundle, open_bundle
from edgerun.errors import CaptureError, CheckError, EngineError, InputError
from edgerun.progress import Progress, silently
from edgerun.runtime.choice import Choice, choices
from edgerun.runtime.graph_executor import GraphExecutor
from edgerun.runtime.host_executor import HostExecutor
from edgerun.runtime.stage_check import StageResult, check_stages
from edgerun.runtime.workspace import Workspace

Executor = GraphExecutor | HostExecutor
T = TypeVar("T")
_log = logging.getLogger("edgerun")


@contextmanager
def opened(choice: Choice, bundle: Bundle, cache: EngineCache, progress: Progress) -> Iterator[Engine]:
    """An engine with every stage built or loaded."""
    engine = choice.open(bundle, cache)
    try:
        with engine.device.active():
            if engine.device.kind == "cuda":
                engine.load_kernels()
            for stage in progress(bundle.plan.stages, f"Preparing {engine.name} engines"):
                engine.prepare(stage)
        yield engine
    finally:
        with engine.device.active():
            engine.device.drain()
            engine.close()
        engine.device.close()


def first_that_works(options: Iterator[Choice], attempt: Callable[[Choice], T], reasons: list[str], strict: bool) -> T:
    failures: list[EngineError] = []
    for choice in options:
        try:
            return attempt(choice)
        except EngineError as error:
            if strict:
                raise
            failures.append(error)
            reasons.append(f"{choice.engine.name} failed: {error}")
    raise failures[0]


def check_built(engine: Engine) -> list[StageResult]:
    """Check the engines against the references. One that misses them is not kept."""
    with engine.device.active():
        results = check_stages(engine)
    failed = [result for result in results if not result.passed]
    for result in failed:
        if path := {**engine.cache.reused, **engine.cache.built}.get(result.stage):
            engine.cache.discard(path)
    if failed:
        remedy = (
            "; use precision fp32, or export with examples like the real data" if engine.precision == "fp16" else ""
        )
        raise CheckError(f"{engine.name} misses the references: {failed[0]}{remedy}")
    engine.cache.mark_checked()
    return results


def start(
    bundle: Bundle,
    *,
    engine: str,
    dispatch: str,
    device: str,
    precision: str,
    strict: bool,
    guarded: bool,
    progress: Progress,
) -> tuple[Workspace, Executor, list[str], ExitStack]:
    """A plan ready to run, the reasons for each choice, and what closes it."""
    if dispatch not in ("auto", "graph", "host"):
        raise InputError(f"there is no dispatch '{dispatch}'; choose auto, graph or host")
    reasons: list[str] = []

    def attempt(choice: Choice) -> tuple[Workspace, Executor, list[str], ExitStack]:
        with ExitStack() as cleanup:
            ready = cleanup.enter_context(opened(choice, bundle, EngineCache(bundle.path, strict=strict), progress))
            if ready.cache.unchecked.keys() & bundle.plan.stages.keys():
                check_built(ready)
            with ready.device.active():
                workspace = Workspace(ready)
                return workspace, _executor(workspace, dispatch, guarded, reasons), reasons, cleanup.pop_all()

    return first_that_works(choices(engine, device, precision, reasons), attempt, reasons, strict)


def _executor(workspace: Workspace, dispatch: str, guarded: bool, reasons: list[str]) -> Executor:
    if dispatch == "graph" or (dispatch == "auto" and workspace.device.kind == "cuda"):
        try:
            return GraphExecutor(workspace, guarded)
        except CaptureError as error:
            if dispatch == "graph":
                raise
            reasons.append(f"host dispatch, because {error}")
            _log.warning(reasons[-1])
    executor = HostExecutor(workspace, guarded)
    executor.warm()
    return executor


@dataclass(frozen=True)
class BuildReport:
    engine: str
    precision: str
    device: str | None  # None where the engines were built without the GPU that would run them, and so not checked
    built: list[str]
    reused: list[str]
    checked: list[StageResult]
    reasons: list[str]


def build(
    path: str | os.PathLike[str],
    *,
    engine: str = "auto",
    precision: str = "auto",
    device: str = "auto",
    progress: Progress = silently,
) -> BuildReport:
    """Build the engines that a bundle lacks for this device, and check them against its references."""
    bundle = open_bundle(path)
    reasons: list[str] = []

    def attempt(choice: Choice) -> BuildReport:
        cache = EngineCache(bundle.path, must_store=True)
        with opened(choice, bundle, cache, progress) as ready:
            runs = ready.device.kind == "cuda" or not ready.needs_gpu
            checked = check_built(ready) if runs else []
            cache.remove_orphans(bundle.manifest.checksums.values())
            where = ready.device.name if runs else None
            return BuildReport(ready.name, ready.precision, where, [*cache.built], [*cache.reused], checked, reasons)

    return first_that_works(
        choices(engine, device, precision, reasons, build_only=True), attempt, reasons, strict=False
    )
