"""Source only: the sources are averaged equally, and the target takes no part in training."""

from fedshift.common.method import AdaptationMethod, Sent, Server, Stage

TRAIN = Stage("train", "sources", returns={"weights": Sent("the model's weights", reduce="equal-mean")})


class SourceOnlyServer(Server):
    declared_stages = (TRAIN,)


class SourceOnly(AdaptationMethod):
    """Federated averaging of the sources, with no adaptation."""

    name = "source-only"
    mixed_precision = True
    server = SourceOnlyServer
