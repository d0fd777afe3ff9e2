"""The lower and upper bounds of continual learning."""

from collections.abc import Iterator

from distcl.arrays import Weights
from distcl.data.split import Task
from distcl.methods.baselines.config import FinetuneConfig
from distcl.methods.footprint import Need, Scale, training_needs
from distcl.methods.single_network import SingleNetwork
from distcl.methods.workspace import Workspace
from distcl.training.supervised import ClassifierTraining


class Finetune(SingleNetwork[FinetuneConfig]):
    def needs(self, scale: Scale) -> Iterator[Need]:
        return training_needs(self.config, self.inputs, scale.classes, scale.images)

    def learn(self, task: Task, work: Workspace) -> None:
        arguments = task.train, self.config.train, self.architecture, task.classes.stop, self.start()
        self.state["network"] = work.train("classifier", ClassifierTraining, *arguments).result()

    def start(self) -> Weights | None:
        return self.state.get("network")


class Joint(Finetune):
    def start(self) -> None:
        return None
