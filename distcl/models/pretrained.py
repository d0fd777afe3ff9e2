"""A frozen pretrained trunk from timm. The driver fetches it once; it then travels and is stored as a tree."""

from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from torch import Tensor, nn

from distcl.arrays import Tree, load_weights, weights_of
from distcl.data.images import Frame, Picture, decode
from distcl.data.split import Inputs, Split
from distcl.errors import InputError, suggest
from distcl.models.backbones import Standardise
from distcl.models.classifier import infer, place
from distcl.settings import TrunkConfig


def fetch(config: TrunkConfig, size: int | str) -> Tree:
    name, file = config.pretrained, config.pretrained_file
    if not timm.is_model(name) or ":" in name:
        raise InputError(f"method.pretrained: timm has no model '{name}'; {suggest(name, timm.list_pretrained())}")
    if file and not Path(file).is_file():
        raise InputError(f"method.pretrained_file: {file} does not exist")
    try:
        known: Any = timm.get_pretrained_cfg(name)
        side = size if isinstance(size, int) else known.input_size[1]
        options: dict[str, Any] = {"img_size": side} if known.fixed_input_size else {}
        overlay = {"file": file, "custom_load": False} if file else None
        network = timm.create_model(name, pretrained=True, pretrained_cfg_overlay=overlay, num_classes=0, **options)
    except Exception as error:  # timm, the hub's client and each file format have their own
        reason = (str(error).strip() or repr(error)).splitlines()[0][:300]
        hint = "" if file else "\nTo work offline, give its weights as method.pretrained_file."
        raise InputError(f"could not load the weights of {name}: {reason}{hint}") from None
    trunk = {
        "name": name,
        "options": options,
        "weights": weights_of(network),
        "frame": [[3, side, side], known.interpolation, min(1.0, known.crop_pct)],
        "mean": list(known.mean),
        "std": list(known.std),
        "insert": config.backbone == "insert",
    }
    if trunk["insert"]:
        _check_insertion(network, config)
    return trunk


def frame_of(trunk: Tree) -> Frame:
    shape, resampling, crop = trunk["frame"]
    return Frame(tuple(shape), resampling, crop)


class Trunk(nn.Module):
    """Images from 0 to 1 in, features [N, D, 1, 1] out.

    For the `insert` backbone it stops before the last block's feed-forward part, and gives the class token.
    """

    def __init__(self, trunk: Tree) -> None:
        super().__init__()
        self.standardise = Standardise(Inputs(frame_of(trunk).shape, tuple(trunk["mean"]), tuple(trunk["std"])))
        network: Any = timm.create_model(trunk["name"], num_classes=0, **trunk["options"])
        load_weights(network, trunk["weights"])
        if trunk["insert"]:
            network.blocks[-1].mlp, network.norm = _Nothing(), nn.Identity()
        self.network = network
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        return self.network(self.standardise(images))[:, :, None, None]


class _Nothing(nn.Module):
    def forward(self, tokens: Tensor) -> Tensor:
        return torch.zeros_like(tokens)


def last_feed_forward(trunk: Tree) -> dict[str, np.ndarray]:
    """The weights that `Trunk` leaves out, as those of `backbones.FeedForward`."""
    weights = trunk["weights"]
    block = f"blocks.{max(int(name.split('.')[1]) for name in weights if name.startswith('blocks.'))}"
    layers = {"norm": f"{block}.norm2", "up": f"{block}.mlp.fc1", "down": f"{block}.mlp.fc2", "final": "norm"}
    found = {
        f"{ours}_{kind}": weights[f"{theirs}.{kind}"] for ours, theirs in layers.items() for kind in ("weight", "bias")
    }
    return found | {"gain": weights.get(f"{block}.ls2.gamma", np.ones_like(found["down_bias"]))}


def _check_insertion(network: Any, config: TrunkConfig) -> None:
    mlp: Any = network.blocks[-1].mlp if type(network) is timm.models.VisionTransformer else None
    plain = type(mlp) is timm.layers.Mlp and "GELU" in type(mlp.act).__name__ and network.global_pool == "token"
    if not (plain and mlp.fc1.out_features == 4 * network.embed_dim):
        raise InputError(
            f"method.backbone: 'insert' needs a plain ViT with a class token, which {config.pretrained} is not"
        )
    if config.latent != network.embed_dim:
        raise InputError(f"method.latent: with 'insert' it must be the ViT's width, {network.embed_dim}")


class Embedder:
    """The trunk on a worker."""

    def __init__(self, device: torch.device, trunk: Tree) -> None:
        self.device, self.frame, self.trunk = device, frame_of(trunk), place(Trunk(trunk), device)

    def embed(self, images: Split) -> np.ndarray:
        return infer(self.trunk, images.images, self.device).cpu().numpy()

    def read(self, pictures: list[tuple[Picture, str]]) -> np.ndarray:
        """Decodes here too. Each picture comes with its origin."""
        return self.embed(Split.of(np.stack([decode(picture, self.frame, origin) for picture, origin in pictures])))
