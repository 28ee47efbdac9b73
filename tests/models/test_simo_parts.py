"""SiMO's static forms, each against the plain form that it stands for."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from models.simo_helpers import assert_same_boxes, run_eager
from torch.nn import functional

from edgerun.models.cameras import fit_calibration, project
from edgerun.models.data.fleet import lidar2ego
from edgerun.models.data.sample import rigid, yaw_rotation
from edgerun.models.simo.alignment import distance
from edgerun.models.simo.batches import BatchSource
from edgerun.models.simo.collaboration import AttentionFusion, PyramidFusion, Warp, cell_centres_m
from edgerun.models.simo.config import CONFIGS
from edgerun.models.simo.lamma import Lamma
from edgerun.models.simo.lidar import LidarEncoder
from edgerun.models.simo.losses import match_anchors
from edgerun.models.simo.model import Detector, load_simo
from edgerun.models.simo.sources import frame_inputs, model_points, open_scenes

TINY = CONFIGS["simo-tiny"]


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def scene():
    return open_scenes(TINY, None, count=1, seed=0, training=False)[0]


def test_lamma_is_one_block_applied_to_each_sensors_keys():
    lamma = Lamma(TINY)
    for parameter in lamma.parameters():
        parameter.add_(0.1 * torch.randn_like(parameter))

    def block(tokens, source):
        query, key, value = lamma.query(tokens), lamma.key(source), lamma.value(source)
        heads = zip(*(part.chunk(TINY.attention_heads, -1) for part in (query, key, value)), strict=True)
        attended = torch.cat([(q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v for q, k, v in heads], -1)
        hidden = lamma.first_norm(lamma.output(attended) + tokens)
        return lamma.last_norm(hidden + lamma.mlp(hidden))

    def plain(camera, lidar):
        tokens = torch.cat([camera, lidar], 1)
        return sum((block(tokens, camera) + block(tokens, lidar)).chunk(2, 1))

    camera, lidar = torch.randn(2, 2, *lamma.part_shape)
    torch.testing.assert_close(lamma.mix_both(camera, lidar), plain(camera, lidar), atol=1e-4, rtol=0)
    for pair in ((camera, 0 * lidar), (0 * camera, lidar)):
        torch.testing.assert_close(lamma.mix_one(*pair), plain(*pair), atol=1e-4, rtol=0)


def test_pyramid_fusion_is_a_softmax_of_the_scores_that_are_not_zero():
    fusion, maps = PyramidFusion(TINY), torch.randn(4, 1, 32, *TINY.map_size)
    scores = torch.rand(4, 1, 1, *TINY.map_size) * (torch.rand(4, 1, 1, *TINY.map_size) < 0.5)
    present, pools = torch.tensor([True, False, True, True]), fusion.start(maps, 1)[:1]
    for slot in range(4):
        pools = fusion.add(pools, [maps[slot], scores[slot]], present[slot], torch.tensor(slot == 0))
    weights = scores[present].masked_fill(scores[present] == 0, -torch.inf).softmax(0).nan_to_num()
    assert (weights.sum(0) == 0).any()
    torch.testing.assert_close(pools[0].mean, (weights * maps[present]).sum(0))


def test_attention_fusion_is_the_egos_row_of_self_attention():
    fusion, maps = AttentionFusion(replace(TINY, fusion="attention")), 4 * torch.randn(3, 1, 32, *TINY.map_size)
    maps[2] = 1.01 * maps[0]
    pools = fusion.start(maps, 1)
    for slot in range(3):
        pools = fusion.add(pools, [maps[slot]], torch.tensor(True), torch.tensor(slot == 0))
    cells = maps[:, 0].permute(2, 3, 0, 1)
    expected = functional.scaled_dot_product_attention(cells, cells, cells)[:, :, 0].permute(2, 0, 1)
    torch.testing.assert_close(fusion.finish(pools)[0], expected, atol=1e-4, rtol=0)


def test_a_warped_map_shows_each_place_where_the_ego_has_it():
    config = replace(TINY, range_low_m=(-12.8, -6.4, -3.0), range_high_m=(38.4, 19.2, 1.0))
    centres_m, move = cell_centres_m(config, config.map_size), torch.tensor(rigid(yaw_rotation(0.5), (6, -2, 0)))[None]
    maps = functional.pad(centres_m, (0, 1), value=1).permute(2, 0, 1)[None]
    x, y, covered = Warp(config, config.map_size)(maps, move.float())[0]
    inside = covered > 0.99999
    assert 0.3 < inside.float().mean() < 0.9 and (covered == 0).any()
    moved_m = torch.stack([x, y], -1)[inside].double() @ move[0, :2, :2].T + move[0, :2, 3]
    torch.testing.assert_close(moved_m.float(), centres_m[inside], atol=1e-3, rtol=0)


def test_a_pillar_is_the_maximum_over_its_points(scene):
    encoder, points = LidarEncoder(TINY).eval(), torch.tensor(model_points(scene[0]))[::7]
    encoder.backbone = torch.nn.Identity()
    found = encoder(torch.cat([points, torch.ones(9, 4)])[None], torch.tensor([len(points)]))[0]
    low, high, size = (torch.tensor(each) for each in (TINY.range_low_m, TINY.range_high_m, TINY.grid.pillar_m))
    points = points[((points[:, :3] >= low) & (points[:, :3] < high)).all(1)]
    places, expected = ((points[:, :3] - low) / size).floor(), torch.zeros_like(found)
    for place in places.unique(dim=0):
        own = points[(places == place).all(1)]
        xyz, scaled = own[:, :3], own / torch.tensor([25.6, 25.6, 1, 1])
        rows = torch.cat([scaled, xyz - low - (place + 0.5) * size, xyz - xyz.mean(0)], 1)
        expected[:, int(place[1]), int(place[0])] = encoder.point_layer(rows).amax(0)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_a_lifted_point_lands_in_the_cell_at_its_depth(scene):
    camera, lidar2img = Detector(TINY, joint=False).camera, torch.tensor(scene[0].lidar2img)
    cells, grid = camera._cells(lidar2img[None]).reshape(TINY.cameras, -1), TINY.grid
    inside = cells < grid.cell_count
    centres_m = cell_centres_m(TINY, (grid.rows, grid.columns)).flatten(0, 1)[cells * inside]
    projections = fit_calibration(lidar2img, TINY.camera_size, TINY.input_size)
    pixels, depths_m = project(projections, functional.pad(centres_m, (0, 1)))
    wanted_u = camera.pixels[:, 0].repeat_interleave(TINY.depth_bins)
    assert inside.float().mean() > 0.5
    assert (depths_m - camera.depths_m.repeat(len(camera.pixels)))[inside].abs().max() < 0.41
    assert ((pixels[..., 0] - wanted_u) * depths_m / 96)[inside].abs().max() < 0.81


def test_matched_anchors_decode_to_their_boxes():
    head = Detector(TINY, joint=False).head
    boxes = torch.tensor([[4 * i - 20, 7.0 * (i % 3 - 1), -1.8, 4.4, 1.9, 1.5, 0.6 * i - 3.1] for i in range(11)])
    positive, negative, matched = match_anchors(head, boxes)
    assert len(matched.unique(dim=0)) == len(boxes) and not (positive & negative).any()
    offsets, directions = torch.zeros(len(positive), 7), torch.zeros(len(positive), 2)
    offsets[positive], bins = head.encode(matched, head.anchors[positive])
    offsets[:, 6] += torch.pi  # which the loss does not see
    directions[positive] = functional.one_hot(bins, 2).float()
    torch.testing.assert_close(head.decode(offsets, directions)[positive], matched, atol=1e-4, rtol=0)
    assert match_anchors(head, boxes[:0])[1].all()


@pytest.mark.parametrize("method", ["simo", "joint"])
def test_a_padded_training_batch_predicts_what_a_frame_does(scene, method):
    model, scenes = load_simo("simo-tiny"), [scene, scene[:2]]
    batch, detector = BatchSource(scenes, TINY, 3)((4,), np.random.default_rng(1)), model.detector(method)
    assert set(batch.present.sum(0).tolist()) == {2, 4}
    camera = detector.camera_aligner(detector.camera(batch.images, batch.lidar2img)[0])
    maps = detector.fuse_sensors(camera, detector.lidar(batch.points, batch.point_counts))
    predictions, _ = detector.predict(maps, batch.lidar2ego, batch.present)
    for frame, count in enumerate(batch.present.sum(0)):
        team = [scenes[index][member] for index, member in batch.keys[frame::3][:count]]
        np.testing.assert_array_equal(batch.lidar2ego[frame::3][:count], lidar2ego(team))
        expected = run_eager(model, frame_inputs(team, TINY), 4, method)
        found = detector.head.detect([part[frame:] for part in predictions], torch.ones(TINY.map_size, dtype=bool))
        assert expected["valid"].any()
        assert_same_boxes(expected | {name: value.numpy() for name, value in found.items()}, expected)


def test_procrustes_distance_ignores_a_turn_of_the_features():
    maps, turn = torch.randn(1, 8, 20, 20), torch.linalg.qr(torch.randn(8, 8))[0]
    assert distance(maps, 3 * torch.einsum("ij,bjhw->bihw", turn, maps) + 1) < 1e-6
    assert distance(maps, torch.randn_like(maps)) > 0.9
    assert distance(maps, torch.ones_like(maps)) == 1
