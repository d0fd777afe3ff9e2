"""The lower and upper bounds of continual learning."""

from collections.abc import Iterator

from distcl.data.split import Task
from distcl.methods.baselines.config import FinetuneConfig
from distcl.methods.shared.footprint import Need, Scale, training_needs
from distcl.methods.single_network import SingleNetwork
from distcl.training.supervised import ClassifierTraining
from distcl.training.workspace import Workspace


class Finetune(SingleNetwork[FinetuneConfig]):
    """`joint` is the same, but that it gets all the data so far, and starts afresh."""

    def needs(self, scale: Scale) -> Iterator[Need]:
        return training_needs(self.config, self.architecture, scale.classes, scale.images)

    def learn(self, task: Task, work: Workspace) -> None:
        config, start = self.config.train, None if self.config.sees_old_data else self.previous_network
        job = work.train(
            "classifier", ClassifierTraining, task.train, config, self.architecture, task.classes.stop, start
        )
        self.network = job.result()
