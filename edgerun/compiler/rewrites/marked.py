"""The markers of `edgerun.nn` that are operators. Their first output is a token that nothing reads."""

from edgerun import markers
from edgerun.compiler.builder import Builder
from edgerun.compiler.program import Value
from edgerun.compiler.rewrites.table import Call, rewrites


@rewrites(markers.CHECK)
def _check(build: Builder, call: Call) -> list[Value]:
    build.check(call.inputs[0], call.attributes["message"])
    return [build.constant(True)]


@rewrites(markers.COMPACT)
def _compact(build: Builder, call: Call) -> list[Value]:
    return [build.constant(True), *build.emit(call.type, call.inputs, {}, 3)]
