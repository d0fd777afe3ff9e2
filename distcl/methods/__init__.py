"""The registry. It holds each method's config, which names the class that does the work."""

from distcl.methods.baselines.config import FinetuneConfig, JointConfig
from distcl.methods.evocl.config import EvoCLConfig
from distcl.settings import MethodConfig

METHODS: dict[str, type[MethodConfig]] = {
    "evocl": EvoCLConfig,
    "finetune": FinetuneConfig,
    "joint": JointConfig,
}
