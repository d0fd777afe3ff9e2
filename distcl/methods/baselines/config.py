from distcl.settings import NetworkConfig, TrainConfig


class FinetuneConfig(NetworkConfig):
    """The lower bound: trains on each task in turn, and does nothing against forgetting."""

    implementation = "distcl.methods.baselines.bounds:Finetune"
    scenarios = ("class", "task", "permuted", "rotated")

    train: TrainConfig = TrainConfig(epochs=10, lr=3e-3)


class JointConfig(FinetuneConfig):
    """The upper bound: trains a fresh network on all the data so far."""

    implementation = "distcl.methods.baselines.bounds:Joint"
