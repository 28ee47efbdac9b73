"""Normalisations that engines run better, or only, as other operators."""

from edgerun.compiler.builder import Builder
from edgerun.compiler.program import Value
from edgerun.compiler.rewrites.table import Call, rewrites


@rewrites("BatchNormalization")
def _batch_normalization(build: Builder, call: Call) -> list[Value]:
    """Folded to a scale and a shift, since a variance often does not fit FP16; into its layer where possible."""
    if call.attributes.get("training_mode"):
        raise build.refuse(call.type, "is in training mode; export the model in evaluation mode")
    data, gain, bias, mean, variance = (build.cast(value, call.inputs[0].dtype) for value in call.inputs)
    epsilon = build.constant(call.attributes.get("epsilon", 1e-5), data.dtype)
    scale = build.op("Div", gain, build.op("Sqrt", build.op("Add", variance, epsilon)))
    shift = build.op("Sub", bias, build.op("Mul", mean, scale))

    def along_channels(value: Value, trailing_axes: int) -> Value:
        return build.reshape(value, (value.size, *[1] * trailing_axes))

    layer = data.producer
    if layer and build.made_here(layer) and not call.first_input_has_other_readers and shift.constant is not None:
        is_linear = layer.type in ("Gemm", "MatMul") and all(len(value.shape) == 2 for value in layer.operands[:2])
        if (is_linear or layer.type == "Conv") and all(value.constant is not None for value in layer.operands[1:]):
            source, weight, *layer_bias = layer.operands
            channels_last = is_linear and not layer.attributes.get("transB")
            weight = build.op("Mul", weight, along_channels(scale, 0 if channels_last else len(weight.shape) - 1))
            if layer_bias:
                shift = build.op("Add", build.op("Mul", layer_bias[0], scale), shift)
            return [build.op("Gemm" if is_linear else "Conv", source, weight, shift, **layer.attributes)]
    trailing_axes = len(data.shape) - 2
    scaled = build.op("Mul", data, along_channels(scale, trailing_axes))
    return [build.op("Add", scaled, along_channels(shift, trailing_axes))]


@rewrites("GroupNormalization")
def _group_normalization(build: Builder, call: Call) -> list[Value]:
    """Its gain and bias have an entry for each group before opset 21, and for each channel since."""
    data, gain, bias = call.inputs
    batch, groups = data.shape[0], call.attributes["num_groups"]
    normalised = build.op(
        "InstanceNormalization",
        build.reshape(data, (batch, groups, data.size // batch // groups)),
        build.constant([1] * groups, data.dtype),
        build.constant([0] * groups, data.dtype),
        epsilon=call.attributes.get("epsilon", 1e-5),
    )
    rows = build.reshape(normalised, (batch, gain.size, data.size // batch // gain.size))
    scaled = build.op("Mul", rows, build.reshape(gain, (gain.size, 1)))
    return [build.reshape(build.op("Add", scaled, build.reshape(bias, (bias.size, 1))), data.shape)]
