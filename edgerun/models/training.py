"""A trainer for models that learn in stages. `accelerate launch` spreads it over GPUs and machines.

Every step draws its batch and its noise from (seed, stage, step, process), so a resumed run continues exactly.
"""

import json
import math
import time
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.utils import send_to_device
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm

from edgerun.errors import CheckError, InputError
from edgerun.models.weights import load_strictly, read_weights, write_weights

CHECKPOINT_PERIOD_S = 120.0
WARM_UP_SHARE = 0.04
WEIGHT_DECAY = 0.01
MAX_GRADIENT_NORM = 35.0


@dataclass(frozen=True)
class Stage:
    name: str
    steps: int
    learning_rate: float
    modules: Sequence[nn.Module]  # all else is frozen, batch statistics included
    draw_batch: Callable[[np.random.Generator], Any]
    losses: Callable[[Any, float], dict[str, Tensor]]  # (batch, share of the stage done) -> terms to add up


class _Objective(nn.Module):
    """Distributed training averages gradients only for what runs inside one module's forward."""

    def __init__(self, model: nn.Module, stage: Stage) -> None:
        super().__init__()
        self.model, self.stage = model, stage

    def forward(self, batch: Any, progress: float) -> dict[str, Tensor]:
        return self.stage.losses(batch, progress)


class _Batches(Dataset[tuple[int, Any]]):
    def __init__(self, stage: Stage, seed: int, process: int) -> None:
        self.draw_batch, self.key = stage.draw_batch, [seed, zlib.crc32(stage.name.encode()), process]

    def __getitem__(self, step: int) -> tuple[int, Any]:
        rng = np.random.default_rng([*self.key, step])
        return int(rng.integers(2**62)), self.draw_batch(rng)


@contextmanager
def _flushing_denormals() -> Iterator[None]:
    """Nearly closed gates give gradients so small that a CPU slows down on them."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


def learning_rate_share(progress: float) -> float:
    """A short linear rise, then a linear fall to nearly zero."""
    return max(min(progress / WARM_UP_SHARE, (1 - progress) / (1 - WARM_UP_SHARE)), 0.01)


class Trainer:
    """Runs stages in order, keeping a checkpoint to resume from. `record` must match for a run to resume."""

    def __init__(
        self, model: nn.Module, checkpoint: Path, record: Mapping[str, Any], *, seed: int = 0, workers: int = 0
    ) -> None:
        self.model, self.checkpoint, self.seed, self.workers = model, checkpoint, seed, workers
        self.record = {**record, "seed": seed}
        # Dropped layers get no gradient.
        self.accelerator = Accelerator(kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=True)])

    def run(self, stages: Sequence[Stage], *, resume: bool = False) -> dict[str, dict[str, float]]:
        """Returns the running mean of each loss term at the end of each stage that took a step."""
        self.record["steps"] = [[stage.name, stage.steps] for stage in stages]
        first_stage, first_step, moments = self._restore() if resume else (0, 0, {})
        if not resume and self.checkpoint.exists():
            raise InputError(f"{self.checkpoint} holds an unfinished run; pass --resume, or delete it")
        self.accelerator.wait_for_everyone()
        if not resume:
            # An output that cannot be written should fail now, not after the first hours.
            self._save(0, 0, {})
        self.model.to(self.accelerator.device)
        losses = {}
        for index in range(first_stage, len(stages)):
            with _flushing_denormals():
                losses[stages[index].name] = self._run_stage(index, stages[index], first_step, moments)
            first_step, moments = 0, {}
            self._save(index + 1, 0, {})
        self.model.eval().requires_grad_(True)
        return losses

    def _run_stage(self, index: int, stage: Stage, first_step: int, moments: dict[int, Any]) -> dict[str, float]:
        accelerator = self.accelerator
        self.model.eval().requires_grad_(False)
        for module in stage.modules:
            module.train().requires_grad_(True)
        parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(parameters, stage.learning_rate, weight_decay=WEIGHT_DECAY, fused=True)
        optimizer.load_state_dict({**optimizer.state_dict(), "state": moments})
        objective, optimizer = accelerator.prepare(_Objective(self.model, stage), optimizer)
        steps = range(first_step, stage.steps)
        batches = _Batches(stage, self.seed, accelerator.process_index)
        loader = DataLoader(batches, batch_size=None, sampler=steps, num_workers=self.workers)
        quiet = not accelerator.is_main_process
        bar = tqdm(loader, stage.name, stage.steps, initial=first_step, mininterval=2, disable=quiet)
        means: dict[str, float] = {}
        saved_s = time.monotonic()
        for step, (noise_seed, batch) in enumerate(bar, first_step):
            torch.manual_seed(noise_seed)
            for group in optimizer.param_groups:
                group["lr"] = stage.learning_rate * learning_rate_share((step + 0.5) / stage.steps)
            terms = objective(send_to_device(batch, accelerator.device), step / stage.steps)
            for name, term in terms.items():
                if not math.isfinite(value := term.item()):
                    raise CheckError(f"the {name} loss is {value} at step {step} of '{stage.name}'")
                means[name] = 0.98 * means.get(name, value) + 0.02 * value
            accelerator.backward(sum(terms.values()))
            accelerator.clip_grad_norm_(parameters, MAX_GRADIENT_NORM)
            optimizer.step()
            optimizer.zero_grad()
            bar.set_postfix(means, refresh=False)
            if time.monotonic() - saved_s >= CHECKPOINT_PERIOD_S:
                self._save(index, step + 1, optimizer.state_dict()["state"])
                saved_s = time.monotonic()
        accelerator.free_memory()
        return means

    def _save(self, stage: int, step: int, moments: Mapping[int, Mapping[str, Tensor]]) -> None:
        if self.accelerator.is_main_process:
            tensors = {f"optimizer/{i}/{name}": value for i, state in moments.items() for name, value in state.items()}
            record = {**self.record, "stage": stage, "step": step}
            write_weights(self.checkpoint, {**self.model.state_dict(), **tensors}, record)

    def _restore(self) -> tuple[int, int, dict[int, Any]]:
        if not self.checkpoint.exists():
            raise InputError(f"there is no run to resume: {self.checkpoint} does not exist")
        tensors, record = read_weights(self.checkpoint)
        if changed := [
            name for name, value in self.record.items() if json.dumps(record.get(name)) != json.dumps(value)
        ]:
            raise InputError(f"{self.checkpoint} is from a run with different {', '.join(changed)}; repeat its options")
        moments: dict[int, Any] = {}
        for name in [name for name in tensors if name.startswith("optimizer/")]:
            _, parameter, moment = name.split("/")
            moments.setdefault(int(parameter), {})[moment] = tensors.pop(name)
        load_strictly(self.model, tensors, self.checkpoint)
        return record["stage"], record["step"], moments
