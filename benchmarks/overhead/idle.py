"""A fedshift method that sends the model both ways and trains nothing."""

from fedshift.common.method import Client, IncrementalMethod, Update


class IdleClient(Client):
    def train(self) -> Update:
        return self.update()


class Idle(IncrementalMethod):
    client = IdleClient
