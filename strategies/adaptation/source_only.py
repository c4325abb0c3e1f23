"""Source only: the sources are averaged equally, and the target takes no part in training."""

from fedshift.common.method import AdaptationMethod, Server, Stage, Tensors, Update, average


class SourceOnlyServer(Server):
    def stages(self) -> list[Stage]:
        return [Stage("train", "sources")]

    def aggregate(self, updates: list[Update]) -> Tensors:
        return average([update.weights for update in updates])


class SourceOnly(AdaptationMethod):
    """Federated averaging of the sources, with no adaptation."""

    name = "source-only"
    mixed_precision = True
    server = SourceOnlyServer
