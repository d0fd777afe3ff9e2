"""A method's inference, written once. It serves evaluation, `predict` and ONNX, on the workers or as one module."""

import operator
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from distcl.common.arrays import CPU
from distcl.data.split import Split
from distcl.models.classifier import Readout, infer
from distcl.runtime.pool import Future, Pool, Unit, gather
from distcl.runtime.requests import Recipe

CACHED_VALUES = 2**26


class Member(NamedTuple):
    """One network of a model."""

    network: Recipe[nn.Module]
    """It takes images [N, C, H, W] from 0 to 1."""
    readout: Recipe[Readout] | None = None
    """What follows the network, if it changes while the network stays."""
    home: str | None = None
    """To keep the member on one worker. Otherwise all workers take a share of the images."""


@dataclass(frozen=True)
class Predictor:
    members: list[Member]
    combine: Callable[[Sequence[Tensor]], Tensor] = operator.itemgetter(0)
    """From the members' outputs to the logits [N, classes seen]."""


class Ensemble(nn.Module):
    """A predictor as one module on the CPU."""

    def __init__(self, predictor: Predictor) -> None:
        super().__init__()
        self.combine, self.members = predictor.combine, nn.ModuleList()
        for network, readout, _ in predictor.members:
            self.members.append(nn.Sequential(network.build(CPU), readout.build(CPU) if readout else nn.Identity()))

    def forward(self, images: Tensor) -> Tensor:
        return self.combine([member(images) for member in self.members])


class Inference:
    """A member on a worker."""

    readout: Readout | None = None

    def __init__(self, device: torch.device, network: Recipe[nn.Module]) -> None:
        self.device, self.network = device, network.build(device)
        self.cache: dict[str, Tensor] = {}
        self.cached_values = 0

    def use_readout(self, readout: Recipe[Readout]) -> None:
        self.readout = None  # first, so that two are never held
        self.readout = readout.build(self.device)

    def without_readout(self, images: Split) -> np.ndarray:
        return infer(self.network, images.images, self.device).contiguous().cpu().numpy()

    @torch.no_grad()
    def with_readout(self, images: Split) -> np.ndarray:
        assert self.readout is not None
        blocks = self._features(images).split(self.readout.rows_at_once)
        return torch.cat([self.readout(block) for block in blocks]).cpu().numpy()

    def _features(self, images: Split) -> Tensor:
        """Test images come again after every task, so their features are kept."""
        if images.name in self.cache:
            return self.cache[images.name]
        features = infer(self.network, images.images, self.device)
        if images.name and self.cached_values < CACHED_VALUES:
            self.cache[images.name] = features
            self.cached_values += features.numel()
        return features


class HostedMembers:
    """Runs members on the pool. A network stays on the workers until no purpose needs it any more."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self._in_use: dict[Hashable, list[Unit[Inference]]] = {}
        self._units: weakref.WeakValueDictionary[Hashable, Unit[Inference]] = weakref.WeakValueDictionary()
        self._readouts: weakref.WeakKeyDictionary[Unit[Inference], Recipe[Readout]] = weakref.WeakKeyDictionary()

    def outputs(self, purpose: Hashable, members: list[Member], images: Split) -> list[np.ndarray]:
        """Each member's, for all the images. The members replace those that the `purpose` had."""
        units = self._in_use[purpose] = [self._host(member) for member in members]
        futures: list[list[Future[np.ndarray]]] = []
        for member, unit in zip(members, units):
            method = Inference.with_readout if member.readout else Inference.without_readout
            futures.append([unit.call(method, shard) for shard in images.shards])
        return [np.concatenate(gather(shards)) for shards in futures]

    def _host(self, member: Member) -> Unit[Inference]:
        identity = member.home, member.network.identity
        unit = self._units.get(identity) or self.pool.host(Inference, member.network).placed(member.home)
        self._units[identity] = unit
        if member.readout and (unit not in self._readouts or self._readouts[unit].identity != member.readout.identity):
            self._readouts[unit] = member.readout
            unit.reset(Inference.use_readout, member.readout)
        return unit
