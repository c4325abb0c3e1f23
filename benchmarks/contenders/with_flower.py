"""The workload as a stock Flower app. speed.py starts it with `flwr run`; run as a script, it is the tuned form."""

import os
from collections.abc import Iterable

from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MessageType, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from workload import EPOCHS, Shard, arrays, mark_round, network, sgd, step

client_app = ClientApp()
server_app = ServerApp()


@client_app.train()
def train(message: Message, context: Context) -> Message:
    model, shard = network(), Shard(int(str(message.content["config"]["client"])))
    model.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict())
    optimizer = sgd(model.parameters())
    for _ in range(EPOCHS):
        for x, y in shard.batches():
            step(model, optimizer, x, y)
    metrics = MetricRecord({"num-examples": len(shard)})
    return Message(RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics}), reply_to=message)


class Scheduled(FedAvg):
    """It trains the same clients as the other contenders, in place of its own sample."""

    def configure_train(
        self, server_round: int, weights: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        clients = arrays()["schedule"][server_round - 1].tolist()
        while len(nodes := list(grid.get_node_ids())) < len(clients):
            pass
        if os.environ["SPEED_TUNED"] != "1":
            clients.sort()
        contents = [RecordDict({"arrays": weights, "config": ConfigRecord({"client": client})}) for client in clients]
        return [Message(content, node, MessageType.TRAIN) for content, node in zip(contents, nodes, strict=False)]


@server_app.main()
def main(grid: Grid, context: Context) -> None:
    def mark(number: int, weights: ArrayRecord) -> None:
        if number:
            mark_round()

    start = ArrayRecord(network().state_dict())
    Scheduled(fraction_evaluate=0.0).start(grid, start, num_rounds=len(arrays()["schedule"]), evaluate_fn=mark)


if __name__ == "__main__":
    from flwr.simulation import run_simulation

    run_simulation(server_app, client_app, 10, backend_config={"client_resources": {"num_cpus": 1, "num_gpus": 0.0}})
