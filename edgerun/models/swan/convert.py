"""Weights from other layouts: the published SWAN checkpoints, and ImageNet's Swin-T."""

import re
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from edgerun.errors import InputError
from edgerun.models.swan.config import SwanConfig
from edgerun.models.swan.layer_names import LAYER_BUDGETS

Rules = Sequence[tuple[str, str]]

_IGNORED = r"controller\.(cls|mask_buffer)$|.*(index_lookup|relative_position_index)$"
_DECODER = r"pts_bbox_head\.transformer\.decoder"
# Each rule is applied in turn to the start of a name, or anywhere if it begins with a dot.
_PUBLISHED: Rules = (
    (r"pts_voxel_encoder\.vfe_layers", "pillars.layers"),
    (r"pts_middle_encoder\.block_list\.(\d+)\.block\.(\d+)", r"flatformer.layers.\1:\2"),
    (r"pts_backbone\.blocks", "bev_neck.stages"),
    (r"pts_neck\.deblocks", "bev_neck.joins"),
    (r"img_backbone\.patch_embed\.projection", "swin.patches"),
    (r"img_backbone\.patch_embed\.norm", "swin.patch_norm"),
    (r"img_backbone\.stages\.(\d+)\.blocks\.(\d+)", r"swin.blocks.\1:\2"),
    (r"img_backbone\.stages\.(\d+)\.downsample", r"swin.merges.\1"),
    (r"img_backbone\.norm2", "swin.fine_norm"),
    (r"img_backbone\.norm3", "swin.coarse_norm"),
    (r"img_neck\.lateral_convs\.0\.conv", "camera_neck.fine"),
    (r"img_neck\.lateral_convs\.1\.conv", "camera_neck.coarse"),
    (r"img_neck\.fpn_convs\.0\.conv", "camera_neck.output"),
    (r"controller\.voxel_extractor", "controller.lidar"),
    (r"controller\.voxel_adapter", "controller.lidar_summary"),
    (r"controller\.img_extractor", "controller.camera"),
    (r"controller\.img_adapter", "controller.camera_summary"),
    (r"controller\.output_head", "controller.scores"),
    (r"controller\.noise_output", "controller.corruption"),
    (r"early_exit_(\w+)\.noise_proj", r"\1_gate.context"),
    (r"early_exit_(\w+)\.output_head", r"\1_gate.decide"),
    (r"early_exit_(\w+)\.sinusoidal_embeds", r"\1_gate.count_codes"),
    (r"img_pruner", "camera_pruner"),
    (r"pts_bbox_head\.shared_conv\.conv", "head.bev.0"),
    (r"pts_bbox_head\.shared_conv\.bn", "head.bev.1"),
    (r"pts_bbox_head\.reference_points\.weight", "head.references"),
    (r"pts_bbox_head\.bev_embedding", "head.ground_code"),
    (r"pts_bbox_head\.rv_embedding", "head.ray_code"),
    (rf"{_DECODER}\.post_norm", "head.norm"),
    (rf"{_DECODER}\.layers", "head.layers"),
    (r"pts_bbox_head\.task_heads\.0", "head.branches"),
    (r"\.cls_logits", ".classes"),
    (r"\.attn\.w_msa\.relative_position_bias_table", ".position_bias"),
    (r"\.attn\.(attn|w_msa)", ".attention"),
    (r"\.attentions\.0\.attn", ".self_attention"),
    (r"\.attentions\.1\.attn", ".cross_attention"),
    (r"\.in_proj_", ".qkv."),
    (r"\.(out_)?proj\.", ".output."),
    (r"\.(fc1|ffn(s\.0)?\.layers\.0\.0)", ".feed_forward.0"),
    (r"\.(fc2|ffn(s\.0)?\.layers\.1)", ".feed_forward.2"),
)
_IMAGENET: Rules = (
    (r"swin\.embeddings\.patch_embeddings\.projection", "swin.patches"),
    (r"swin\.embeddings\.norm", "swin.patch_norm"),
    (r"swin\.encoder\.layers\.(\d+)\.blocks\.(\d+)", r"swin.blocks.\1:\2"),
    (r"swin\.encoder\.layers\.(\d+)\.downsample", r"swin.merges.\1"),
    (r"swin\.layernorm", "swin.coarse_norm"),
    (r"\.attention\.self\.relative_position_bias_table", ".position_bias"),
    (r"\.attention\.self", ".attention"),
    (r"\.attention\.output\.dense", ".attention.output"),
    (r"\.intermediate\.dense", ".feed_forward.0"),
    (r"\.output\.dense", ".feed_forward.2"),
    (r"\.layernorm_before", ".norm1"),
    (r"\.layernorm_after", ".norm2"),
)


def _renamed(name: str, rules: Rules, config: SwanConfig) -> str:
    for pattern, replacement in rules:
        name = re.sub(pattern if pattern.startswith(r"\.") else f"^{pattern}", replacement, name)
    # A stage and a block within it become one running number.
    depths = config.camera_depths if name.startswith("swin") else (4, 4)
    return re.sub(r"(\d+):(\d+)", lambda found: str(sum(depths[: int(found[1])]) + int(found[2])), name)


def _relaid(name: str, tensor: Tensor, config: SwanConfig) -> Iterator[tuple[str, Tensor]]:
    if ".qkv." in name:
        for part, rows in zip(("query", "key", "value"), tensor.chunk(3), strict=True):
            yield name.replace("qkv", part), rows
    elif name.startswith("head.branches."):
        # One grouped convolution holds that branch of every decoder layer.
        for layer, rows in enumerate(tensor.squeeze(-1).chunk(config.decoder_layers)):
            yield name.replace("branches", f"branches.{layer}"), rows
    elif name.startswith("swin.merges."):
        # Published: channel, then row, then column of the four patches. Here: column, row, channel.
        yield name, tensor.unflatten(-1, (-1, 2, 2)).transpose(-1, -3).flatten(-3)
    elif name == f"bev_neck.joins.{len(config.bev_widths) - 1}.0.weight":
        # A transposed 1x1 convolution is a plain one with its axes swapped.
        yield name, tensor.transpose(0, 1)
    else:
        yield name, tensor


def from_published(published: Mapping[str, Tensor], config: SwanConfig) -> dict[str, Tensor]:
    """Every tensor under its name here. One that no rule knows keeps its name, so strict loading reports it."""
    tensors: dict[str, Tensor] = {}
    for name, tensor in published.items():
        if not re.match(_IGNORED, name):
            try:
                tensors.update(_relaid(_renamed(name, _PUBLISHED, config), tensor, config))
            except (RuntimeError, ValueError, IndexError) as error:
                raise InputError(f"{name} has shape {list(tensor.shape)}, which is not the published one") from error
    vectors = [f"controller.layer_token_dict.{budget}" for budget in LAYER_BUDGETS]
    if all(name in tensors and tensors[name].numel() == 2 * config.control_width for name in vectors):
        tensors["controller.budgets"] = torch.stack([tensors.pop(name).flatten() for name in vectors])
    # A published checkpoint has one controller, so the straight-through baseline starts as a copy of it.
    return tensors | {f"ste_{name}": tensor for name, tensor in tensors.items() if name.startswith("controller.")}


def swin_from_imagenet(imagenet: Mapping[str, Tensor], config: SwanConfig) -> dict[str, Tensor]:
    """The tensors of `Swan.swin` from the Hugging Face file, all but `fine_norm`, which a classifier lacks."""
    tensors = {
        _renamed(name, _IMAGENET, config).removeprefix("swin."): tensor
        for name, tensor in imagenet.items()
        if name.startswith("swin.") and not re.match(_IGNORED, name)
    }
    # ImageNet's network saw RGB.
    tensors["patches.weight"] = tensors["patches.weight"].flip(1)
    return tensors
