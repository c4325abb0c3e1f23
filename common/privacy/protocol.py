"""The messages of secure aggregation.

It is the protocol of Bonawitz et al., "Practical Secure Aggregation for Privacy-Preserving Machine Learning", CCS 2017,
in its form for a server that may cheat. A sum takes five steps:

1. keys: each client makes two key pairs, and signs their public halves.
2. shares: it checks the others' signatures, and sends each a sealed share of its two seeds.
3. input: it sends its vector under a mask of its own, and one for each other client, which cancel in pairs.
4. confirm: it signs the list of those whose vectors have arrived. This is left out if all have. A client then gives no
   share of any pair mask, and signs no other list, which needs a majority.
5. unmask: once enough have signed that list, it gives its shares of their own masks' seeds, and of the pair masks'
   seeds of those who have dropped out; never both for one client.
"""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

KEY = "secure"  # in the config record of a message or a reply
MASKED = "fedshift/masked"  # the record of a masked vector
NUMBERS = "fedshift/numbers"  # within a stage's masked vector, the record of the counts and the loss

MaskingStep = Literal["keys", "shares", "input", "confirm", "unmask"]
STEPS: tuple[MaskingStep, ...] = ("keys", "shares", "input", "confirm", "unmask")


class Wire(BaseModel):
    model_config = ConfigDict(ser_json_bytes="hex", val_json_bytes="hex")


class Keys(Wire):
    seal: bytes = Field(min_length=32, max_length=32)
    mask: bytes = Field(min_length=32, max_length=32)
    consents: bool  # to a later sum of the same values with or without it, which exposes its own
    bound_to: list[str] | None  # the clients with whom it has helped to unmask this sum before
    signature: bytes = b""


class Call(Wire):
    """From the server."""

    step: MaskingStep
    attempt: str
    threshold: int = Field(ge=2)
    keys: dict[str, Keys] = {}
    sealed: dict[str, bytes] = {}  # by sender
    survivors: list[str] = []
    signatures: dict[str, bytes] = {}


class Answer(Wire):
    """From a client."""

    keys: Keys | None = None
    sealed: dict[str, bytes] = {}  # by recipient
    signature: bytes = b""
    shares: dict[str, bytes] = {}  # by whose seed it is
