"""Answering a message in a process that is replaced when it dies."""

from flwr.app import Context, Message

from fedshift.client_app.app import app
from fedshift.common.training.devices import exit_if_the_gpu_is_lost


def answer_in_a_worker(message: Message, context: Context) -> Message:
    reply = app(message, context)
    if reply.has_error():
        exit_if_the_gpu_is_lost()
    return reply
