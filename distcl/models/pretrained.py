"""A frozen pretrained trunk from timm. The driver fetches it once; it then travels and is stored as a tree."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from torch import Tensor, nn

from distcl.arrays import Tree, load_weights, weights_of
from distcl.data.frames import Fit, Frame
from distcl.data.pixels import Picture
from distcl.data.split import Inputs, Split
from distcl.errors import InputError, suggest
from distcl.models.backbones import Standardise
from distcl.models.classifier import infer, place
from distcl.models.products import FastLinearLayers
from distcl.settings import DataConfig, TrunkConfig

FITS: dict[str, Fit] = {"center": "crop", "squash": "stretch", "border": "pad"}
"""By timm's `crop_mode`."""


def fetch(config: TrunkConfig, data: DataConfig) -> tuple[Tree, Frame]:
    name, file = config.pretrained, config.pretrained_file
    if not _is_architecture(name):
        raise InputError(f"method.pretrained: timm has no model '{name}'; {suggest(name, timm.list_pretrained())}")
    if file and not Path(file).is_file():
        raise InputError(f"method.pretrained_file: {file} does not exist")
    try:
        known: Any = timm.get_pretrained_cfg(name)
        frame = frame_for(known, data)
        options: dict[str, Any] = {"img_size": _sides(frame)} if known.fixed_input_size else {}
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
        "mean": list(known.mean),
        "std": list(known.std),
        "insert": config.inserts,
        "features": getattr(network, "head_hidden_size", network.num_features),
    }
    if trunk["insert"]:
        _check_insertion(network, config)
    return trunk, frame


def frame_for(known: timm.models.PretrainedCfg, data: DataConfig) -> Frame:
    """timm's own transform, unless that would crop a user's images about the centre or `data.fit` names another."""
    height, width = known.input_size[1:] if data.image_size == "auto" else (data.image_size,) * 2
    fit, crop = FITS[known.crop_mode], known.crop_pct
    if data.fit not in ("auto", fit):
        fit, crop = data.fit, 1.0
    elif data.fit == "auto" and fit == "crop" and not data.named:
        fit, crop = "stretch", 1.0
    red, green, blue = (round(255 * mean) if fit == "pad" else 0 for mean in known.mean)
    return Frame((3, height, width), fit, known.interpolation, crop, (red, green, blue))


def _sides(frame: Frame) -> int | list[int]:
    """Some architectures take one number only."""
    _, height, width = frame.shape
    return height if height == width else [height, width]


def _is_architecture(name: str) -> bool:
    """With a colon, timm would fetch a config from wherever the name says."""
    return ":" not in name and timm.is_model(name)


class Trunk(nn.Module):
    """Images from 0 to 1 in, features [N, D, 1, 1] out.

    For an insert it stops before the last block's feed-forward part, and gives the class token.
    """

    def __init__(self, trunk: Tree) -> None:
        super().__init__()
        if not _is_architecture(trunk["name"]) or trunk["options"].keys() - {"img_size"}:  # it may be anyone's run
            raise InputError(f"the stored backbone, {trunk['name']!r}, is not a plain model of this version of timm")
        self.standardise = Standardise(Inputs((3, 1, 1), tuple(trunk["mean"]), tuple(trunk["std"])))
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
            f"method.backbone: an insert needs a plain ViT with a class token, which {config.pretrained} is not"
        )
    if config.latent != network.embed_dim:
        raise InputError(f"method.latent: with an insert it must be the ViT's width, {network.embed_dim}")


class Embedder:
    """The trunk on a worker."""

    def __init__(self, device: torch.device, trunk: Tree) -> None:
        self.device, self.trunk = device, place(Trunk(trunk), device)

    def embed(self, images: Split) -> np.ndarray:
        with FastLinearLayers():
            return infer(self.trunk, images.images, self.device).cpu().numpy()

    def read(self, pictures: list[Picture], frame: Frame) -> list[tuple[np.ndarray, int] | None]:
        """Decodes here too. It gives each picture's feature and digest, or None if the picture is broken."""
        decoded = {}
        for position, picture in enumerate(pictures):
            with suppress(InputError):
                decoded[position] = frame.decode(picture, "")
        features = self.embed(Split.of(np.stack([each.pixels for each in decoded.values()]))) if decoded else ()
        found = {position: (feature, each.digest) for (position, each), feature in zip(decoded.items(), features)}
        return [found.get(position) for position in range(len(pictures))]
