"""SWAN the plain way, to hold the static model against: `unique`, sorts, boolean masks and matrix inverses.

It shares no code with the model, and its tensors have the published checkpoint's names and shapes.
"""

import math

import torch
from torch import nn
from torch.nn import functional as F


def module(**parts):
    holder = nn.Module()
    for name, part in parts.items():
        setattr(holder, name, part)
    return holder


def several(count, make):
    return nn.ModuleList(make(index) for index in range(count))


def two_layers(inputs, hidden, outputs, bias=True):
    return nn.Sequential(nn.Linear(inputs, hidden, bias), nn.ReLU(), nn.Linear(hidden, outputs, bias))


def feed_forward(width, activation):
    first = nn.Sequential(nn.Linear(width, 4 * width), activation)
    return module(layers=nn.Sequential(first, nn.Linear(4 * width, width)))


def with_norm(convolution, *between, eps=1e-3):
    return [convolution, nn.BatchNorm2d(convolution.out_channels, eps), *between, nn.ReLU()]


def waves(angles):
    return torch.where(torch.arange(angles.shape[-1]) % 2 == 0, angles.sin(), angles.cos())


class DynamicSwan(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.c, self.low, self.high = c, torch.tensor(c.range_low_m), torch.tensor(c.range_high_m)
        self.columns, self.rows = (round((c.range_high_m[i] - c.range_low_m[i]) / c.pillar_m[i]) for i in (0, 1))
        self._build_lidar(c.lidar_width, c.head_width)
        self._build_camera(c.head_width)
        self._build_decisions(c.control_width)
        self._build_head(c.head_width)
        with torch.no_grad():
            for name, tensor in self.state_dict().items():
                if "norm" in name or "running" in name or name.endswith("bias"):
                    tensor += (0.1 * torch.randn(tensor.shape)).to(tensor.dtype)
                elif name.startswith(("pts_backbone", "pts_neck", "controller")) and tensor.dim() > 1:
                    tensor *= 2.4  # keeps the signal alive through stacks of ReLU
        self.eval().requires_grad_(False)

    def _build_lidar(self, width, out):
        c = self.c
        sizes = [(11, c.point_width), (2 * c.point_width, width)]
        self.pts_voxel_encoder = module(
            vfe_layers=several(
                2, lambda i: module(linear=nn.Linear(*sizes[i], False), norm=nn.BatchNorm1d(sizes[i][1], 1e-3))
            )
        )

        def layer(_):
            return module(
                attn=module(attn=nn.MultiheadAttention(width, c.lidar_heads, batch_first=True)),
                fc1=nn.Linear(width, 2 * width),
                fc2=nn.Linear(2 * width, width),
                norm1=nn.LayerNorm(width),
                norm2=nn.LayerNorm(width),
            )

        self.pts_middle_encoder = module(block_list=several(2, lambda _: module(block=several(4, layer))))
        widths = [width, *c.bev_widths]

        def stage(i):
            convolutions = [nn.Conv2d(widths[i], widths[i + 1], 3, 2, 1, bias=False)]
            convolutions += [nn.Conv2d(widths[i + 1], widths[i + 1], 3, 1, 1, bias=False) for _ in range(3)]
            return nn.Sequential(*(part for convolution in convolutions for part in with_norm(convolution)))

        self.pts_backbone = module(blocks=several(2, stage))
        joins = [nn.Conv2d(widths[1], out, 2, 2, bias=False), nn.ConvTranspose2d(widths[2], out, 1, bias=False)]
        self.pts_neck = module(deblocks=several(2, lambda i: nn.Sequential(*with_norm(joins[i]))))

    def _build_camera(self, out):
        c = self.c

        def stage(i):
            width = c.camera_width * 2**i

            def block(_):
                table = nn.Parameter(torch.randn((2 * c.camera_window - 1) ** 2, c.camera_heads * 2**i))
                attention = module(
                    qkv=nn.Linear(width, 3 * width), proj=nn.Linear(width, width), relative_position_bias_table=table
                )
                return module(
                    norm1=nn.LayerNorm(width),
                    attn=module(w_msa=attention),
                    norm2=nn.LayerNorm(width),
                    ffn=feed_forward(width, nn.GELU()),
                )

            merge = module(norm=nn.LayerNorm(4 * width), reduction=nn.Linear(4 * width, 2 * width, False))
            return module(blocks=several(c.camera_depths[i], block), downsample=merge if i < 3 else None)

        width = c.camera_width
        self.img_backbone = module(
            patch_embed=module(projection=nn.Conv2d(3, width, 4, 4), norm=nn.LayerNorm(width)),
            stages=several(4, stage),
            norm2=nn.LayerNorm(4 * width),
            norm3=nn.LayerNorm(8 * width),
        )
        self.img_neck = module(
            lateral_convs=several(2, lambda i: module(conv=nn.Conv2d(4 * width * 2**i, out, 1))),
            fpn_convs=several(1, lambda _: module(conv=nn.Conv2d(out, out, 3, padding=1))),
        )

    def _build_decisions(self, width):
        c = self.c
        lidar = [nn.Conv2d(c.lidar_width, width, 3, 3), nn.Conv2d(width, 1, 3, 3)]
        camera = [nn.Conv2d(3, width, 3, 3), nn.Conv2d(width, width, 3, 3), nn.Conv2d(width, 3, (8, 16), (8, 16))]
        self.controller = module(
            voxel_extractor=nn.Sequential(
                *(part for conv in lidar for part in with_norm(conv, nn.MaxPool2d(2), eps=1e-5))
            ),
            voxel_adapter=nn.Linear((self.rows // 36) * (self.columns // 36), width),
            img_extractor=nn.Sequential(*(part for conv in camera for part in with_norm(conv, eps=1e-5))),
            img_adapter=nn.Linear(c.cameras * 3 * (c.input_size[0] // 72) * (c.input_size[1] // 144), width),
            layer_token_dict=nn.ParameterDict({str(budget): torch.randn(2 * width) for budget in range(4, 17, 2)}),
            output_head=two_layers(4 * width, width, 20, bias=False),
            noise_output=two_layers(4 * width, width, 8),
            cls=nn.Parameter(torch.zeros(1, width)),
        )
        angles = torch.arange(13)[:, None] * 13 ** (-torch.arange(width // 4) / (width // 4))
        for sensor, pruner, inputs in (("lidar", "lidar", 2 * c.head_width), ("camera", "img", c.head_width)):
            gate = module(noise_proj=nn.Linear(4 * width, width), output_head=two_layers(4 * width, width, 1))
            gate.register_buffer("sinusoidal_embeds", torch.cat([angles.sin(), angles.cos()], 1))
            self.add_module(f"early_exit_{sensor}", gate)
            layers = (
                nn.Conv2d(inputs, 16, 3, 1, 1),
                nn.InstanceNorm2d(16, affine=True),
                nn.ReLU(),
                nn.Conv2d(16, 1, 3, 1, 1),
            )
            self.add_module(f"{pruner}_pruner", nn.Sequential(*layers, nn.Sigmoid()))

    def _build_head(self, width):
        c, depth = self.c, self.c.decoder_layers

        def layer(_):
            return module(
                attentions=several(2, lambda _: module(attn=nn.MultiheadAttention(width, c.head_heads))),
                ffns=several(1, lambda _: feed_forward(width, nn.ReLU())),
                norms=several(3, lambda _: nn.LayerNorm(width)),
            )

        def branch(size):
            first = nn.Conv1d(depth * width, depth * 64, 1, groups=depth, bias=False)
            return nn.Sequential(
                first, nn.LayerNorm(depth * 64), nn.ReLU(), nn.Conv1d(depth * 64, depth * size, 1, groups=depth)
            )

        sizes = {"center": 2, "height": 1, "dim": 3, "rot": 2, "vel": 2, "cls_logits": len(c.classes)}
        self.pts_bbox_head = module(
            shared_conv=module(conv=nn.Conv2d(2 * width, width, 3, padding=1, bias=False), bn=nn.BatchNorm2d(width)),
            reference_points=nn.Embedding.from_pretrained(torch.rand(c.queries, 3)),
            bev_embedding=two_layers(2 * width, width, width),
            rv_embedding=two_layers(192, 4 * width, width),
            transformer=module(decoder=module(layers=several(depth, layer), post_norm=nn.LayerNorm(width))),
            task_heads=several(1, lambda _: module(**{name: branch(size) for name, size in sizes.items()})),
        )

    def forward(self, images, lidar2img, points, budget):
        c, controller = self.c, self.controller
        scale = c.input_size[1] / c.camera_size[1]
        scaled = F.interpolate(images.permute(0, 3, 1, 2).float(), scale_factor=scale, mode="bilinear")
        cut = scaled.shape[2] - c.input_size[0]
        mean, std = torch.tensor([[103.530, 116.280, 123.675], [57.375, 57.120, 58.395]])[..., None, None]
        images = (scaled[:, :, cut:] - mean) / std
        lidar2img = torch.tensor([[scale, 0, 0, 0], [0, scale, -cut, 0], [0, 0, 1, 0], [0, 0, 0, 1]]) @ lidar2img

        features, x, y = self.pillars(points)
        lidar_quality = controller.voxel_adapter(controller.voxel_extractor(self.scatter(features, x, y)).flatten())
        camera_quality = controller.img_adapter(controller.img_extractor(images).flatten())
        self.context = torch.cat([lidar_quality, camera_quality, controller.layer_token_dict[str(budget)]])
        self.selected = torch.zeros(20, dtype=torch.bool)
        self.selected[controller.output_head(self.context).topk(budget).indices] = True
        self.ran = []

        bev, views = self.lidar_branch(features, x, y), self.camera_branch(images)
        masks = (self.lidar_pruner(bev) + 0.35).round(), (self.img_pruner(views) + 0.35).round()
        kept = torch.cat([mask.flatten() for mask in masks]) > 0
        outputs = self.head(bev * masks[0], views * masks[1], kept, lidar2img)
        return {**outputs, "selected": self.selected, "kept": kept}

    def pillars(self, points):
        points = points[((points[:, :3] >= self.low) & (points[:, :3] < self.high)).all(1)]
        size = torch.tensor(self.c.pillar_m)
        place = ((points[:, :3] - self.low) / size).floor()
        cells, owner, counts = (place[:, 1] * self.columns + place[:, 0]).long().unique(True, True, True)

        def mean(values):
            return torch.zeros(len(cells), values.shape[1]).index_add(0, owner, values) / counts[:, None]

        xyz, (first, second) = points[:, :3], self.pts_voxel_encoder.vfe_layers
        hidden = torch.cat([points, xyz - mean(xyz)[owner], xyz - self.low - (place + 0.5) * size], 1)
        hidden = first.norm(first.linear(hidden)).relu()
        hidden = second.norm(second.linear(torch.cat([hidden, mean(hidden)[owner]], 1))).relu()
        return mean(hidden), cells % self.columns, cells // self.columns

    def scatter(self, features, x, y):
        canvas = torch.zeros(1, features.shape[1], self.rows, self.columns)
        canvas[0, :, y, x] = features.T
        return canvas

    def runs(self, sensor, index, summary):
        mine, other = self.selected.split([8, 12])[:: 1 if sensor == "lidar" else -1]
        gate = self.get_submodule(f"early_exit_{sensor}")
        code = gate.sinusoidal_embeds
        parts = (
            summary,
            code[other.sum()],
            gate.noise_proj(self.context),
            code[index],
            torch.ones_like(code[0]),
            code[mine[index:].sum()],
        )
        runs = bool(mine[index] and 3 * gate.output_head(torch.cat(parts)).tanh() >= 0)
        self.ran += [f"{sensor}_{index}"] * runs
        return runs

    def lidar_branch(self, hidden, x, y):
        c, count, window, group = self.c, len(hidden), self.c.lidar_window, self.c.lidar_group
        divisors = 10000 ** (2 * (torch.arange(c.lidar_width // 2) // 2) / (c.lidar_width // 2))
        positions = torch.cat([waves(x[:, None] / divisors), waves(y[:, None] / divisors)], 1)
        slots = torch.arange(math.ceil(count / group) * group)
        slots[count:] -= group
        for index in range(8):
            a, b = (x, y) if index % 4 < 2 else (y, x)
            a, b = a + index % 2 * window // 2, b + index % 2 * window // 2
            sign, inner_sign = (-1) ** (b // window), (-1) ** (a % window)
            between = 92 * (b // window) + sign * (a // window)
            order = (1024 * between + sign * (32 * (a % window) + inner_sign * (b % window))).argsort()
            if self.runs("lidar", index, hidden[order[: c.gate_tokens], : c.control_width].sum(0) / c.gate_tokens):
                layer = self.pts_middle_encoder.block_list[index // 4].block[index % 4]
                h, p = (part[order][slots].unflatten(0, (-1, group)) for part in (hidden, positions))
                h = layer.norm1(h + layer.attn.attn(h + p, h + p, h, need_weights=False)[0])
                hidden[order] = layer.norm2(h + layer.fc2(F.gelu(layer.fc1(h)))).flatten(0, 1)[:count]
        first = self.pts_backbone.blocks[0](self.scatter(hidden, x, y))
        return torch.cat(
            [self.pts_neck.deblocks[0](first), self.pts_neck.deblocks[1](self.pts_backbone.blocks[1](first))], 1
        )

    def window_attention(self, attention, hidden, shift):
        size, (views, rows, columns, width) = self.c.camera_window, hidden.shape
        padded = F.pad(hidden, (0, 0, 0, -columns % size, 0, -rows % size)).roll((-shift, -shift), (1, 2))

        def windows(maps):
            return maps.unflatten(2, (-1, size)).unflatten(1, (-1, size)).transpose(2, 3).flatten(3, 4).flatten(1, 2)

        regions = torch.zeros(1, *padded.shape[1:3], 1)
        bands = [slice(0, -size), slice(-size, -shift), slice(-shift, None)] if shift else []
        for number, (down, across) in enumerate((down, across) for down in bands for across in bands):
            regions[:, down, across] = number
        mask = -100.0 * (windows(regions) != windows(regions).mT)[:, :, None]
        places = torch.cartesian_prod(torch.arange(size), torch.arange(size))
        dy, dx = (places[:, None] - places + size - 1).unbind(2)
        bias = attention.relative_position_bias_table[dy * (2 * size - 1) + dx].permute(2, 0, 1)
        q, k, v = attention.qkv(windows(padded)).unflatten(3, (3, len(bias), -1)).permute(3, 0, 1, 4, 2, 5)
        mixed = attention.proj(
            ((q @ k.mT / q.shape[-1] ** 0.5 + bias + mask).softmax(-1) @ v).transpose(2, 3).flatten(3)
        )
        mixed = (
            mixed.reshape(views, padded.shape[1] // size, -1, size, size, width).transpose(2, 3).reshape(padded.shape)
        )
        return mixed.roll((shift, shift), (1, 2))[:, :rows, :columns]

    def camera_branch(self, images):
        backbone, neck, outputs, index = self.img_backbone, self.img_neck, [], 0
        hidden = backbone.patch_embed.norm(backbone.patch_embed.projection(images).permute(0, 2, 3, 1))
        for stage in backbone.stages:
            for position, block in enumerate(stage.blocks):
                if self.runs("camera", index, hidden[..., : self.c.control_width].mean((0, 1, 2))):
                    shift = position % 2 * (self.c.camera_window // 2)
                    hidden = hidden + self.window_attention(block.attn.w_msa, block.norm1(hidden), shift)
                    hidden = hidden + block.ffn.layers(block.norm2(hidden))
                index += 1
            outputs.append(hidden)
            if stage.downsample:
                merged = F.unfold(hidden.permute(0, 3, 1, 2), 2, stride=2).mT.unflatten(1, (hidden.shape[1] // 2, -1))
                hidden = stage.downsample.reduction(stage.downsample.norm(merged))
        fine = neck.lateral_convs[0].conv(backbone.norm2(outputs[2]).permute(0, 3, 1, 2))
        coarse = neck.lateral_convs[1].conv(backbone.norm3(outputs[3]).permute(0, 3, 1, 2))
        return neck.fpn_convs[0].conv(fine + F.interpolate(coarse, fine.shape[2:]))

    def head(self, bev, views, kept, lidar2img):
        c, head, span = self.c, self.pts_bbox_head, self.high - self.low

        def ground_code(x, y):
            divisors = 1 + 2 * (torch.arange(c.head_width) // 2) / c.head_width
            return head.bev_embedding(torch.cat([waves(2 * math.pi * v[:, None] / divisors) for v in (y, x)], 1))

        def ray_code(u, v, matrix):
            depth = (1 + torch.arange(64) * (c.range_high_m[0] - 1) / 64).expand(len(u), -1)
            points = torch.stack([u[:, None] * depth, v[:, None] * depth, depth, torch.ones_like(depth)], 2)
            points = (points.double() @ matrix.double().inverse().T)[..., :3].float()
            return head.rv_embedding(((points - self.low) / span).flatten(1))

        row, column = torch.cartesian_prod(*map(torch.arange, bev.shape[2:])).T
        codes = [ground_code((column + 0.5) / bev.shape[3], (row + 0.5) / bev.shape[2])]
        row, column = torch.cartesian_prod(*map(torch.arange, views.shape[2:])).T
        codes += [ray_code(16 * column, 16 * row, matrix) for matrix in lidar2img]
        bev = head.shared_conv.bn(head.shared_conv.conv(bev)).relu()
        memory = torch.cat([maps.permute(0, 2, 3, 1).flatten(0, 2) for maps in (bev, views)])[kept]
        keys = memory + torch.cat(codes)[kept]

        references = head.reference_points.weight
        queries = ground_code(references[:, 0], references[:, 1])
        for matrix in lidar2img:
            u, v, depth, _ = matrix @ F.pad(self.low + references * span, (0, 1), value=1).T
            u, v = u / depth, v / depth
            seen = (depth > 0) & (u >= 0) & (u < c.input_size[1]) & (v >= 0) & (v < c.input_size[0])
            queries[seen] += ray_code(u[seen], v[seen], matrix)
        hidden, layers = torch.zeros_like(queries), []
        for layer in head.transformer.decoder.layers:
            within, across = (part.attn for part in layer.attentions)
            hidden = layer.norms[0](hidden + within(hidden + queries, hidden + queries, hidden, need_weights=False)[0])
            hidden = layer.norms[1](hidden + across(hidden + queries, keys, memory, need_weights=False)[0])
            hidden = layer.norms[2](hidden + layer.ffns[0].layers(hidden))
            layers.append(head.transformer.decoder.post_norm(hidden))

        out = {}
        for name, (first, norm, _, last) in head.task_heads[0].named_children():
            grouped = F.layer_norm(first(torch.cat(layers, 1).T).T.unflatten(1, (-1, 64)), [64], eps=1e-6).flatten(1)
            out[name] = last((grouped * norm.weight + norm.bias).relu().T).T.chunk(len(layers), 1)[-1]
        anchored = self.low + (torch.cat([out["center"], out["height"]], 1) + references.logit(1e-5)).sigmoid() * span
        scores, index = out["cls_logits"].sigmoid().flatten().topk(c.max_boxes)
        chosen = torch.cat([anchored, out["dim"], out["rot"], out["vel"]], 1)[index // len(c.classes)]
        x, y, length, width, z, height, sin, cos, vx, vy = chosen.T
        boxes = torch.stack(
            [x, y, z - height.exp() / 2, length.exp(), width.exp(), height.exp(), sin.atan2(cos), vx, vy], 1
        )
        return {"boxes": boxes, "scores": scores, "labels": index % len(c.classes)}
