"""FedLwF: clients keep their predictions close to those of the previous task's global model.

Li and Hoiem, "Learning without Forgetting", ECCV 2016.
"""

from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from fedshift.common.method import Batch, Client, IncrementalMethod, MethodOptions, Server, Tensors, Update, frozen_copy


class Options(MethodOptions):
    distil_weight: float = Field(1.0, ge=0)
    temperature: float = Field(2.0, gt=0)


def distillation_loss(logits: Tensor, teacher_logits: Tensor, temperature: float) -> Tensor:
    """T² × KL(teacher ‖ student), both softened by T."""
    student, teacher = ((each / temperature).log_softmax(1) for each in (logits, teacher_logits))
    return temperature**2 * F.kl_div(student, teacher, reduction="batchmean", log_target=True)


class LwFClient(Client[Options]):
    def train(self) -> Update:
        self.teacher = frozen_copy(self.model, self.received["teacher"]) if "teacher" in self.received else None
        return super().train()

    def loss(self, batch: Batch) -> Tensor:
        logits = self.model(batch.x)
        loss = F.cross_entropy(logits, batch.y)
        if self.teacher is None:
            return loss
        taught = self.teacher(batch.x)
        if self.settings.class_tasks:  # The teacher knows only the classes of the earlier tasks.
            known = [label for label, task in enumerate(self.settings.class_tasks) if task < self.turn.task]
            logits = logits[:, known]
            taught = taught[:, known]
        distillation = distillation_loss(logits, taught, self.options.temperature)
        return loss + self.options.distil_weight * distillation


class LwFServer(Server):
    """The server keeps the teacher, so that clients who join later have it too."""

    def begin_task(self) -> None:
        if self.turn.task:
            self.state["teacher"] = self.weights

    def broadcast(self) -> dict[str, Tensors]:
        return self.state


class FedLwF(IncrementalMethod):
    """Distillation from the previous task's model."""

    name = "fedlwf"
    mixed_precision = True
    options = Options
    server = LwFServer
    client = LwFClient
