"""Normalisations that engines run better, or only, as other operators."""

from edgerun.compiler.builder import Builder
from edgerun.compiler.program import Value
from edgerun.compiler.rewrites.table import Call, rewrites


@rewrites("BatchNormalization")
def _batch_normalization(build: Builder, call: Call) -> list[Value]:
    """Folded to a scale and a shift, since a variance often does not fit FP16; into a convolution where possible."""
    if call.attributes.get("training_mode"):
        raise build.refuse(call.type, "is in training mode; export the model in evaluation mode")
    data, gain, bias, mean, variance = (build.cast(value, call.inputs[0].dtype) for value in call.inputs)
    epsilon = build.constant(call.attributes.get("epsilon", 1e-5), data.dtype)
    scale = build.op("Div", gain, build.op("Sqrt", build.op("Add", variance, epsilon)))
    shift = build.op("Sub", bias, build.op("Mul", mean, scale))

    def along_channels(value: Value, trailing_axes: int) -> Value:
        return build.reshape(value, (value.size, *[1] * trailing_axes))

    conv = data.made_by("Conv")
    if conv and build.made_here(conv) and not call.first_input_has_other_readers:
        source, weight, *conv_bias = conv.operands
        if all(value.constant is not None for value in (weight, shift, *conv_bias)):
            weight = build.op("Mul", weight, along_channels(scale, len(weight.shape) - 1))
            if conv_bias:
                shift = build.op("Add", build.op("Mul", conv_bias[0], scale), shift)
            return [build.op("Conv", source, weight, shift, **conv.attributes)]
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
