"""One whole frame, from every vehicle's raw sensors to boxes, with every decision in the graph: what gets exported.

The vehicles go through one loop, so each stage is traced, built and held in memory once.
"""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor, nn

from edgerun.models.simo.collaboration import Pool, Warp
from edgerun.models.simo.head import BOX_SIZE
from edgerun.models.simo.model import Detector
from edgerun.nn import check, gated, repeat, switch, top_mask

POSE_TOLERANCE = 0.01
# The cosine of the steepest tilt against the ego at which a vehicle's map still lies on the same ground.
MIN_UPRIGHT = 0.7

Outputs = dict[str, Tensor]
_Carry = tuple[Tensor, list[Pool]]  # the vehicles still waiting, and the pools so far


class SimoFrame(nn.Module):
    slots: Tensor
    identity: Tensor

    def __init__(self, detector: Detector) -> None:
        super().__init__()
        self.detector, self.warp = detector, Warp(detector.config, detector.config.map_size)
        self.register_buffer("slots", torch.arange(detector.config.vehicles))
        self.register_buffer("identity", torch.eye(4))
        self.eval()

    def forward(
        self, has_lidar: Tensor, has_camera: Tensor, lidar2ego: Tensor, budget: Tensor, **sensors: Tensor
    ) -> Outputs:
        """`sensors` holds points_N, points_N_count, images_N and lidar2img_N of each vehicle N that has them."""
        used = self._choose(has_lidar | has_camera, lidar2ego, budget)
        count = min(self.detector.config.max_boxes, len(self.detector.head.anchors))
        nothing = {
            "boxes": lidar2ego.new_zeros(count, BOX_SIZE),
            "scores": lidar2ego.new_zeros(count),
            "valid": used.new_zeros(count),
        }
        detect = partial(self._detect, used, has_lidar, has_camera, lidar2ego, sensors)
        found: Outputs = gated(used.any(), detect, name="detector", otherwise=nothing)
        return {**found, "used": used}

    def _choose(self, present: Tensor, lidar2ego: Tensor, budget: Tensor) -> Tensor:
        """The ego, and the `budget` nearest others in range, of those that have a sensor."""
        is_ego, off_identity = self.slots == 0, (lidar2ego - self.identity).abs()
        turns, places_m = lidar2ego[:, :2, :2], lidar2ego[:, :2, 3]
        upright = turns[:, 0, 0] * turns[:, 1, 1] - turns[:, 0, 1] * turns[:, 1, 0]
        rigid = (upright > MIN_UPRIGHT) & (upright < 1 + POSE_TOLERANCE) & (off_identity[:, 3] < POSE_TOLERANCE).all(1)
        check(
            ~present | (rigid & (places_m.abs() < torch.inf).all(1)),
            "lidar2ego of a vehicle with a sensor is not an upright rigid transform; the shift is its last column",
        )
        check(
            ~present[0] | (off_identity[0] < POSE_TOLERANCE).all(),
            "lidar2ego[0] must be the identity; multiply the poses by the inverse of the ego's",
        )
        squares_m2 = places_m.square().sum(1)
        reachable = present & (squares_m2 <= self.detector.config.radio_range_m**2)
        nearness = torch.where(is_ego, 1.0, torch.where(reachable, -squares_m2, -torch.inf))
        return reachable & top_mask(nearness, budget + 1)

    def _detect(
        self, used: Tensor, has_lidar: Tensor, has_camera: Tensor, lidar2ego: Tensor, sensors: Mapping[str, Tensor]
    ) -> Outputs:
        fusion, head = self.detector.vehicle_fusion, self.detector.head

        def add_vehicle(carry: _Carry) -> tuple[_Carry, Tensor]:
            waiting, pools = carry
            slot = torch.where(waiting, self.slots, len(self.slots) - 1).amin(0, keepdim=True)
            is_it = self.slots == slot
            maps = self._vehicle_maps(slot, (has_lidar & is_it).any(), (has_camera & is_it).any(), sensors)
            messages, _ = fusion.share(maps, lidar2ego.index_select(0, slot))
            waiting = waiting & ~is_it
            return (waiting, fusion.add(pools, messages, used.new_ones(()), is_it[0])), waiting.any()

        _, pools = repeat(add_vehicle, (used, fusion.start(lidar2ego, 1)), max_steps=len(self.slots), name="vehicles")
        # Without the ego's sensors some cells have no features at all, and the heads would guess there.
        covered = (self.warp.covers(lidar2ego) & used[:, None, None]).any(0)
        return head.detect(head(fusion.finish(pools)), covered)

    def _vehicle_maps(
        self, slot: Tensor, has_lidar: Tensor, has_camera: Tensor, sensors: Mapping[str, Tensor]
    ) -> Tensor:
        detector, fusion = self.detector, self.detector.sensor_fusion

        def fetch(sensor: str, *names: str) -> list[Tensor]:
            """Only the chosen arm reads its inputs, so the others' may be left out."""

            def inputs_of(vehicle: int) -> list[Tensor]:
                return [sensors[name.format(vehicle)] for name in names]

            arms = [partial(inputs_of, vehicle) for vehicle in range(len(self.slots))]
            fetched: list[Tensor] = switch(slot, arms, name=f"{sensor}_slot")
            return fetched

        def scan() -> Tensor:
            points, count = fetch("lidar", "points_{}", "points_{}_count")
            return fusion.part(detector.lidar_aligner(detector.lidar(points[None], count[None])))

        def see() -> Tensor:
            images, lidar2img = fetch("camera", "images_{}", "lidar2img_{}")
            return fusion.part(detector.camera_aligner(detector.camera(images, lidar2img[None])[0]))

        absent = self.identity.new_zeros(1, *fusion.part_shape)
        lidar = gated(has_lidar, scan, name="lidar", otherwise=absent)
        camera = gated(has_camera, see, name="camera", otherwise=absent)
        maps: Tensor = fusion(camera, lidar, has_lidar & has_camera)
        return maps
