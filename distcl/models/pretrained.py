"""Pretrained networks from timm. The driver fetches one once, and any worker builds it from the stored `Trunk`."""

import re
from pathlib import Path
from typing import Any, Self

import numpy as np
import timm
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from distcl.common.arrays import CPU, Weights, read_only_tensor, weights_of
from distcl.data.frames import Fit, Frame
from distcl.errors import InputError, suggest
from distcl.models.adaptformer import add_adaptformer
from distcl.models.low_rank import add_adapters
from distcl.models.trunk import Trunk, TrunkModule
from distcl.settings import DataConfig, NetworkConfig, TrunkConfig

FITS: dict[str, Fit] = {"center": "crop", "squash": "stretch", "border": "pad"}
"""By timm's `crop_mode`."""
LR_FACTORS = {"all": 0.01, "last": 0.1, "lora": 1.0}
"""By what learns. At the rate that suits new weights, a pretrained model's first layers soon lose what they know."""
TOKEN_BLOCKS = slice(-1, -6, -2)
"""The last, third last and fifth last."""


def fetch(config: TrunkConfig, data: DataConfig) -> tuple[Trunk, Frame]:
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
        network: Any = timm.create_model(
            name, pretrained=True, pretrained_cfg_overlay=overlay, num_classes=0, **options
        )
    except Exception as error:  # timm, the hub's client and each file format have their own
        reason = (str(error).strip() or repr(error)).splitlines()[0][:300]
        hint = "" if file else "\nTo work offline, give its weights as method.pretrained_file."
        raise InputError(f"could not load the weights of {name}: {reason}{hint}") from None
    trainable, lora_rank, adaptformer = [], 0, False
    if isinstance(config, NetworkConfig):
        if config.inserts:
            _check_insertion(network, config)
        trainable = _trainable_weights(network, config)
        lora_rank = config.lora_rank if config.trainable == "lora" else 0
        adaptformer = config.trainable == "adaptformer"
    is_vit = type(network) is timm.models.VisionTransformer
    if adaptformer and not (is_vit and type(network.blocks[0]) is timm.models.vision_transformer.Block):
        raise InputError(f"method.trainable: adaptformer needs a plain ViT, which {name} is not")
    token_blocks, features = [], getattr(network, "head_hidden_size", network.num_features)
    if config.features == "tokens" and is_vit and network.cls_token is not None and not config.inserts:
        token_blocks = sorted(range(len(network.blocks))[TOKEN_BLOCKS])
        features = 2 * len(token_blocks) * network.embed_dim
    trunk = Trunk(
        name=name,
        options=options,
        weights=weights_of(network),
        mean=list(known.mean),
        std=list(known.std),
        insert=config.inserts,
        features=features,
        trainable=trainable,
        lora_rank=lora_rank,
        adaptformer=adaptformer,
        token_blocks=token_blocks,
        bfloat16=config.bfloat16,
    )
    return trunk, frame


def _trainable_weights(network: Any, config: NetworkConfig) -> list[str]:
    if config.trainable == "all":
        return [name for name, _ in network.named_parameters()]
    if config.trainable != "last":
        return []
    # timm groups a network's weights by depth. Its blocks are numbered, unlike a final norm or projection.
    groups = [names for _, names in sorted(timm.models.group_parameters(network, network.group_matcher()).items())]
    blocks = [depth for depth, names in enumerate(groups) if depth and any(re.search(r"\d\.", name) for name in names)]
    if config.last_blocks > len(blocks):
        raise InputError(f"method.last_blocks: {config.pretrained} has {len(blocks)} blocks; or set trainable=all")
    return [name for names in groups[blocks[-config.last_blocks] :] for name in names]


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


class TimmTrunk(TrunkModule):
    """It always computes as in evaluation: batch-norm statistics would otherwise drift towards the newest task."""

    def __init__(self, trunk: Trunk) -> None:
        super().__init__()
        if not _is_architecture(trunk.name) or trunk.options.keys() - {"img_size"}:  # it may be anyone's run
            raise InputError(f"the stored backbone, {trunk.name!r}, is not a plain model of this version of timm")
        options: dict[str, Any] = trunk.options
        network: Any = timm.create_model(trunk.name, num_classes=0, **options)
        if not next(network.parameters()).is_meta:  # where it is only measured
            network.load_state_dict({name: read_only_tensor(array, CPU) for name, array in trunk.weights.items()})
        self.usual_lr_factor = LR_FACTORS["last" if trunk.trainable else "lora"]
        if len(trunk.trainable) == len(list(network.parameters())):
            self.usual_lr_factor = LR_FACTORS["all"]
        _hide_frozen_weights(network, set(trunk.trainable))
        if trunk.lora_rank:
            add_adapters(network, trunk.lora_rank)
        if trunk.adaptformer:
            add_adaptformer(network.blocks, network.embed_dim)
        if trunk.insert:
            network.blocks[-1].mlp, network.norm = _Nothing(), nn.Identity()
        self.network, self.token_blocks = network, trunk.token_blocks
        self.eval()

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def forward(self, images: Tensor) -> Tensor:
        if not self.token_blocks:
            return self.network(images)
        blocks = self.network.forward_intermediates(
            images, self.token_blocks, return_prefix_tokens=True, norm=True, output_fmt="NLC", intermediates_only=True
        )
        parts = [part.float() for patches, prefix in blocks for part in (prefix[:, 0], patches.mean(1))]
        return torch.cat([F.normalize(part) for part in parts], 1)


def _hide_frozen_weights(network: nn.Module, trainable: set[str]) -> None:
    """Makes them buffers that are not saved, so that no optimiser, message or checkpoint ever has them."""
    for name, tensor in [*network.named_parameters(), *network.named_buffers()]:
        if name not in trainable and not name.endswith("num_batches_tracked"):  # batch norm insists on loading that
            path, _, attribute = name.rpartition(".")
            layer = network.get_submodule(path)
            delattr(layer, attribute)
            layer.register_buffer(attribute, tensor.detach(), persistent=False)


class _Nothing(nn.Module):
    def forward(self, tokens: Tensor) -> Tensor:
        return torch.zeros_like(tokens)


def last_feed_forward(trunk: Trunk) -> Weights:
    """The weights that a trunk with an insert leaves out, as those of `backbones.FeedForward`."""
    weights = trunk.weights
    block = f"blocks.{max(int(name.split('.')[1]) for name in weights if name.startswith('blocks.'))}"
    layers = {"norm": f"{block}.norm2", "up": f"{block}.mlp.fc1", "down": f"{block}.mlp.fc2", "final": "norm"}
    found = {
        f"{ours}_{kind}": weights[f"{theirs}.{kind}"] for ours, theirs in layers.items() for kind in ("weight", "bias")
    }
    return found | {"gain": weights.get(f"{block}.ls2.gamma", np.ones_like(found["down_bias"]))}


def _check_insertion(network: Any, config: NetworkConfig) -> None:
    mlp: Any = network.blocks[-1].mlp if type(network) is timm.models.VisionTransformer else None
    plain = type(mlp) is timm.layers.Mlp and "GELU" in type(mlp.act).__name__ and network.global_pool == "token"
    if not (plain and mlp.fc1.out_features == 4 * network.embed_dim):
        raise InputError(
            f"method.backbone: an insert needs a plain ViT with a class token, which {config.pretrained} is not"
        )
    if config.latent != network.embed_dim:
        raise InputError(f"method.latent: with an insert it must be the ViT's width, {network.embed_dim}")
