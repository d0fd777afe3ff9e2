"""The registry. It holds each method's config, which names the class that does the work."""

from distcl.methods.baselines.config import FinetuneConfig, JointConfig
from distcl.methods.cleas.config import CleasConfig
from distcl.methods.esgr.config import DgrConfig, EsgrConfig, IcarlConfig
from distcl.methods.evocl.config import EvoCLConfig
from distcl.methods.seed.config import SeedConfig
from distcl.settings import MethodConfig

METHODS: dict[str, type[MethodConfig]] = {
    "evocl": EvoCLConfig,
    "seed": SeedConfig,
    "esgr": EsgrConfig,
    "cleas": CleasConfig,
    "dgr": DgrConfig,
    "icarl": IcarlConfig,
    "finetune": FinetuneConfig,
    "joint": JointConfig,
}
