"""One frame, as it is exported: the driving pass, the explanation and the history."""

import torch
from torch import Tensor, nn

from edgerun.models.decoder import NO_TOKEN, Decoder
from edgerun.models.vla.history import History, Observation, advance
from edgerun.models.vla.model import Vla
from edgerun.models.vla.vocabulary import END
from edgerun.nn import check, gated, top_mask

# Here float32 still resolves under a centimetre.
FARTHEST_M = 100_000.0
STATE = {f"last_{field}": f"next_{field}" for field in History._fields}


class VlaFrame(nn.Module):
    action_layers: Tensor

    def __init__(self, model: Vla) -> None:
        super().__init__()
        self.model, config = model, model.config
        self.decoder = Decoder(model.language, config.prompt_tokens + config.max_new_tokens)
        self.register_buffer("action_layers", torch.tensor(config.action_layers), persistent=False)

    def forward(
        self,
        image: Tensor,
        speed_m_s: Tensor,
        targets_m: Tensor,
        pose: Tensor,
        time_ns: Tensor,
        adaptive: Tensor,
        explain: Tensor,
        budget: Tensor,
        last_scene: Tensor,
        last_route_m: Tensor,
        last_speed_m: Tensor,
        last_pose: Tensor,
        last_time_ns: Tensor,
        last_started: Tensor,
        last_route_deviation_m: Tensor,
        last_speed_deviation_m_s: Tensor,
    ) -> dict[str, Tensor]:
        model, config = self.model, self.model.config
        check(pose.abs() < FARTHEST_M, f"pose must be finite and within {FARTHEST_M:.0f} m; subtract a nearby origin")
        check(targets_m.abs() < 1e3, "targets_m must be finite, in the ego frame, and within 1000 m")
        check(speed_m_s.abs() < 100, "speed_m_s must be finite, and under 100")
        # uint8 can only be cast, so that comes first.
        seen = Observation(image.float()[None], speed_m_s[None], targets_m[None], pose[None], time_ns[None])
        history = History(
            last_scene,
            last_route_m,
            last_speed_m,
            last_pose,
            last_time_ns,
            last_started,
            last_route_deviation_m,
            last_speed_deviation_m_s,
        )

        prompt = model.prompt(seen)
        assessed, attended = model.assess(prompt, history)
        wanted = self.action_layers.index_select(0, model.scheduler(model.budget_features(assessed)).argmax(1))
        layers = torch.where(adaptive, torch.minimum(wanted, budget), budget).clamp(config.prefix_layers, config.layers)
        tokens, scores = model.route(assessed, layers)
        chosen = top_mask(scores, layers - config.prefix_layers)
        plan = model.waypoints(model.through_chosen(tokens, chosen))
        selected = torch.cat([chosen.new_ones(config.prefix_layers), chosen[0]])

        silence = torch.full((config.max_new_tokens,), NO_TOKEN, device=image.device)
        return {
            "route_m": plan.route_m[0],
            "speed_m": plan.speed_m[0],
            "wanted_layers": wanted[0],
            "selected": selected,
            "explanation": gated(
                explain, self._explain, prompt.tokens, selected, name="explain", otherwise=silence, optional=True
            ),
            **dict(zip(STATE.values(), advance(history, seen, attended, plan), strict=True)),
        }

    def _explain(self, prompt: Tensor, selected: Tensor) -> Tensor:
        decoder = self.decoder
        hidden, caches = decoder.layers(
            decoder.span(prompt), prompt, decoder.empty_caches(prompt), selected, name="prompt"
        )
        length, most = torch.tensor(prompt.shape[1], device=prompt.device), self.model.config.max_new_tokens
        return decoder.generate(hidden[:, -1:], length, caches, selected, max_tokens=most, stop_tokens=[END])[0]
