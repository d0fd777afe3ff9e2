"""Learning without Forgetting (Li and Hoiem, arXiv 1606.09282), with one head for each task."""

from torch import Tensor
from torch.nn import functional as F

from distcl.methods.baselines.config import LwfConfig
from distcl.methods.single_network import Lesson, LessonMethod


def distillation(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    return F.cross_entropy(student / temperature, (teacher / temperature).softmax(1))


class LwfLesson(Lesson[LwfConfig]):
    def loss(self, images: Tensor, rows: Tensor) -> Tensor:
        logits = self.model(images).float()
        loss = F.cross_entropy(logits[:, self.rivals_from :], self.labels[rows] - self.rivals_from)
        if self.teacher is None:
            return loss
        targets = self.teacher(images).float()
        for classes in filter(None, self.tasks):  # a domain may have brought none
            head = slice(classes.start, classes.stop)
            distilled = distillation(logits[:, head], targets[:, head], self.method.temperature)
            loss = loss + self.method.distillation * distilled
        return loss


class Lwf(LessonMethod[LwfConfig]):
    lesson = LwfLesson
