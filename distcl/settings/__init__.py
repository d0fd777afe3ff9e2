"""A run's settings: their sections, and how they are read. Nothing here, or in a method's config, imports torch."""

from distcl.settings.methods import (
    Backbone,
    BuiltInBackbone,
    Chart,
    MethodConfig,
    NetworkConfig,
    TrunkConfig,
    method,
    registered_methods,
)
from distcl.settings.sections import (
    ARCHIVES,
    DATA_SETS,
    IN_PYTHON,
    READING_KEYS,
    ClusterConfig,
    DataConfig,
    ScenarioConfig,
    Section,
    Share,
    TrainConfig,
)

__all__ = [
    "ARCHIVES",
    "DATA_SETS",
    "IN_PYTHON",
    "READING_KEYS",
    "Backbone",
    "BuiltInBackbone",
    "Chart",
    "ClusterConfig",
    "DataConfig",
    "MethodConfig",
    "NetworkConfig",
    "ScenarioConfig",
    "Section",
    "Share",
    "TrainConfig",
    "TrunkConfig",
    "method",
    "registered_methods",
]
