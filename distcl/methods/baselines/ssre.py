"""SSRE: self-sustaining representation expansion (Zhu et al., CVPR 2022)."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import parametrize

from distcl.methods.baselines.config import SsreConfig
from distcl.methods.baselines.prototypes import PrototypeLesson
from distcl.methods.single_network import Learned, LessonMethod


class SideBranch(nn.Module):
    """A 1×1 convolution beside a frozen one is that one with a changed centre cell. A linear layer is all centre."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.side = nn.Parameter(weight.new_zeros(*weight.shape[:2], *[1] * (weight.ndim - 2)))

    def forward(self, weight: Tensor) -> Tensor:
        return weight + F.pad(self.side, [pad for size in weight.shape[:1:-1] for pad in (size // 2, (size - 1) // 2)])


class SsreLesson(PrototypeLesson[SsreConfig]):
    def expand(self) -> None:
        if self.teacher is not None:
            for layer in list(self.network.extractor.eval().requires_grad_(False).modules()):
                # A pretrained model's frozen weights are no parameters, and stay as they are.
                if isinstance(layer, nn.Conv2d | nn.Linear) and isinstance(layer.weight, nn.Parameter):
                    parametrize.register_parametrization(layer, "weight", SideBranch(layer.weight))

    def shares(self, features: Tensor) -> tuple[Tensor, Tensor]:
        similarity = (F.normalize(features) @ F.normalize(self.known["means"]).T).amax(1)
        distils = (similarity > self.method.threshold).to(torch.float32)
        return 1 - distils, distils

    def result(self) -> Learned:
        for layer in list(self.network.modules()):
            if parametrize.is_parametrized(layer):
                parametrize.remove_parametrizations(layer, "weight")  # folds the branch in
        return super().result()


class Ssre(LessonMethod[SsreConfig]):
    lesson = SsreLesson
