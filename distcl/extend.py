"""What a method of your own is built from; docs/extending.md shows how."""

from distcl.common.randomness import numpy_rng
from distcl.methods.base import Method
from distcl.methods.shared.predictor import Member, Predictor
from distcl.methods.single_network import SingleNetwork
from distcl.models.classifier import Readout, trained_classifier, trained_extractor
from distcl.runtime.requests import Recipe
from distcl.settings import MethodConfig, NetworkConfig, TrainConfig
from distcl.training.supervised import ClassifierTraining

__all__ = [
    "ClassifierTraining",
    "Member",
    "Method",
    "MethodConfig",
    "NetworkConfig",
    "Predictor",
    "Readout",
    "Recipe",
    "SingleNetwork",
    "TrainConfig",
    "numpy_rng",
    "trained_classifier",
    "trained_extractor",
]
