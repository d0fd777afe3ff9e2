"""Tells a GPU that cannot compute from a fault in the code that runs on it."""

import re

import torch
from torch.nn import functional as F

from distcl.errors import DistclError

HARDWARE_FAULTS = re.compile(
    r"(CUDA|NVML).*(ECC error|NVLink error|unspecified launch failure|unknown error|launch timed out|hardware stack"
    r"|busy or unavailable|no CUDA-capable device|fallen off the bus|GPU is lost)",
    re.IGNORECASE,
)
"""CUDA's messages for what no kernel can cause. An illegal address or a failed assertion would only happen again."""


class GpuFault(DistclError):
    """Its message is CUDA's own."""


def check(device: torch.device) -> None:
    """A GPU may be visible and yet too old for this torch, or have too old a driver."""
    try:
        ones = torch.ones(2, 2, 2, 2, device=device)
        total = (F.conv2d(ones, ones).sum() + (ones @ ones).sum()).item()
    except (RuntimeError, AssertionError) as error:  # the latter from a torch without CUDA
        raise GpuFault(_first_line(error)) from None
    if total != 64:
        raise GpuFault("it computes wrongly")


def raise_if_faulty(error: Exception) -> None:
    if HARDWARE_FAULTS.search(str(error)):
        raise GpuFault(_first_line(error)) from None


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
