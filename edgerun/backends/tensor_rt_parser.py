"""Where TensorRT's ONNX parser departs from ONNX without an error, and the attributes that bring it back."""

import onnx_ir as ir

# A stage leaves defaults out. For these the parser of 10.3 assumes 0.
_DEFAULTS = {"Trilu": ("upper", 1), "QuantizeLinear": ("axis", 1), "DequantizeLinear": ("axis", 1)}
# It knows only the names from before opset 20, and samples the nearest pixel for any other.
_GRID_SAMPLE_MODES = {"linear": "bilinear", "cubic": "bicubic"}


def spell_out(model: ir.Model) -> ir.Model:
    for node in model.graph:
        if node.op_type in _DEFAULTS:
            name, default = _DEFAULTS[node.op_type]
            # A single scale has no axis, and the data may have none to name.
            scale = node.inputs[1] if name == "axis" else None
            if scale is None or scale.const_value is None or scale.const_value.size > 1:
                node.attributes.setdefault(name, ir.AttrInt64(name, default))
        elif node.op_type == "GridSample" and (mode := _GRID_SAMPLE_MODES.get(node.attributes.get_string("mode", ""))):
            node.attributes["mode"] = ir.AttrString("mode", mode)
    return model
