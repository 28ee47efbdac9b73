"""The networks: SiMO, and the jointly trained baseline that shares everything with it but the fusion of sensors."""

from functools import partial

from torch import Tensor, nn

from edgerun.models.loading import BuiltInModel, load_model
from edgerun.models.simo.blocks import ConvNextBlock
from edgerun.models.simo.camera import CameraEncoder
from edgerun.models.simo.collaboration import AttentionFusion, PyramidFusion
from edgerun.models.simo.config import CONFIGS, SimoConfig
from edgerun.models.simo.head import Head, Predictions
from edgerun.models.simo.lamma import Concatenation, Lamma
from edgerun.models.simo.lidar import LidarEncoder


class Detector(nn.Module):
    def __init__(self, config: SimoConfig, *, joint: bool) -> None:
        super().__init__()
        self.config, by_pyramid = config, config.fusion == "pyramid"
        self.lidar, self.camera = LidarEncoder(config), CameraEncoder(config)
        # With pyramid fusion the LiDAR's features are the common space, so only the cameras' are aligned.
        self.lidar_aligner, self.camera_aligner = (
            nn.Sequential(*(ConvNextBlock(config.map_width) for _ in range(config.aligner_blocks if aligned else 0)))
            for aligned in (not by_pyramid, True)
        )
        self.sensor_fusion = Concatenation(config) if joint else Lamma(config)
        self.vehicle_fusion = PyramidFusion(config) if by_pyramid else AttentionFusion(config)
        self.head = Head(config)

    def aligned_maps(self, images: Tensor, lidar2img: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
        """One vehicle's maps, from its cameras and from its LiDAR."""
        camera, _ = self.camera(images, lidar2img[None])
        lidar = self.lidar(points[None], points.new_tensor([len(points)]))
        return self.camera_aligner(camera), self.lidar_aligner(lidar)

    def fuse_sensors(self, camera: Tensor | None, lidar: Tensor | None) -> Tensor:
        """One map from the aligned maps of a batch of vehicles that all have the same sensors."""
        parts = [self.sensor_fusion.part(maps) for maps in (camera, lidar) if maps is not None]
        if len(parts) == 1:
            parts.insert(int(lidar is None), parts[0].new_zeros(()).expand_as(parts[0]))
        fused: Tensor = self.sensor_fusion(*parts, camera is not None and lidar is not None)
        return fused

    def predict(self, maps: Tensor, lidar2ego: Tensor, present: Tensor) -> tuple[Predictions, list[Tensor]]:
        """A batch's predictions, and each vehicle's occupancy logits.

        `present` is (vehicles, batch), with the egos first. The other two have those axes flattened.
        """
        fusion, batch = self.vehicle_fusion, present.shape[1]
        messages, occupancy = fusion.share(maps, lidar2ego)
        pools = fusion.start(maps, batch)
        for slot, sent in enumerate(zip(*(message.split(batch) for message in messages), strict=True)):
            pools = fusion.add(pools, sent, present[slot, :, None, None, None], present.new_tensor(slot == 0))
        return self.head(fusion.finish(pools)), occupancy


class Simo(BuiltInModel):
    """What a weights file holds: every method, and the stages that they have been through."""

    config: SimoConfig

    def __init__(self, config: SimoConfig) -> None:
        super().__init__()
        self.config = config
        self.simo, self.joint = Detector(config, joint=False), Detector(config, joint=True)
        self.joint_drop = Detector(config, joint=True)
        self.trained_stages = set()

    def detector(self, method: str) -> Detector:
        return {"simo": self.simo, "joint": self.joint, "joint-drop": self.joint_drop}[method]


load_simo = partial(load_model, Simo, CONFIGS)
