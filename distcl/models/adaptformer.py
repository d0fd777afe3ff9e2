"""AdaptFormer (Chen et al., NeurIPS 2022), as RanPAC has it: a narrow MLP beside each block's feed-forward part."""

from torch import Tensor, nn

WIDTH, SCALE = 64, 0.1


class AdaptedFeedForward(nn.Module):
    """The adapter takes the tokens before their layer norm, and starts at zero."""

    def __init__(self, frozen: nn.Module, size: int) -> None:
        super().__init__()
        self.frozen, self.down, self.up = frozen, nn.Linear(size, WIDTH), nn.Linear(WIDTH, size)
        for weight in (self.down.bias, self.up.weight, self.up.bias):
            nn.init.zeros_(weight)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.frozen(tokens) + SCALE * self.up(self.down(tokens).relu())


def add_adaptformer(blocks: nn.Sequential, size: int) -> None:
    """Each of timm's blocks ends with `x + ls2(mlp(norm2(x)))`."""
    for block in blocks:
        frozen = nn.Sequential(*map(block.get_submodule, ("norm2", "mlp", "ls2")))
        block.norm2, block.mlp, block.ls2 = nn.Identity(), AdaptedFeedForward(frozen, size), nn.Identity()
