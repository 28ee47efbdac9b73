"""How a backbone asks whether to run a layer."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from edgerun.models.swan.layer_names import LAYER_NAMES
from edgerun.nn import gated

# (slot from 0 to 19, a function that summarises the layer's input) -> the `when` of that layer's gate
Router = Callable[[int, Callable[[], Tensor]], Tensor | bool]


def fixed_router(selected: Tensor) -> Router:
    """Runs the layers in `selected`, which is (20,) or (batch, 20), and may be soft."""
    return lambda slot, summarise: selected[..., slot]


def run_layer(
    router: Router, slot: int, layer: Callable[[Tensor], Tensor], summarise: Callable[[Tensor], Tensor], hidden: Tensor
) -> Tensor:
    result: Tensor = gated(
        router(slot, partial(summarise, hidden)), layer, hidden, name=LAYER_NAMES[slot], optional=True
    )
    return result
