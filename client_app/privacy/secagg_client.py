"""A client's part in one masked sum. common/privacy/protocol.py explains the steps."""

import hashlib
import json
import secrets
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from cryptography.exceptions import InvalidTag

from fedshift.client_app.privacy.identity import Identity
from fedshift.client_app.privacy.ledgers import Membership, Sums
from fedshift.common.errors import RefusalError
from fedshift.common.privacy import primitives
from fedshift.common.privacy.primitives import SEED_BYTES
from fedshift.common.privacy.protocol import STEPS, Answer, Call, Keys, MaskingStep, Wire
from fedshift.common.storage.files import write_atomically


class _Attempt(Wire):
    """It is on disk, so that any worker can take the next step, and none can take a step twice."""

    terms: str
    done: MaskingStep
    seal_seed: bytes
    pair_seed: bytes
    self_seed: bytes
    keys: dict[str, Keys]
    shares: dict[str, bytes] = {}  # of each client's pair seed, followed by that of its self seed
    content: str = ""
    survivors: list[str] = []


@dataclass
class SecAggClient:
    name: str
    identity: Identity
    folder: Path
    run: str
    place: str  # the sum's place in the run
    promises: str  # what else all clients must agree on, such as the noise that each adds
    least: int
    consents: bool

    def answer(self, call: Call) -> Answer:
        steps = {"keys": self._keys, "shares": self._shares, "confirm": self._confirm, "unmask": self._unmask}
        return steps[call.step](call)

    def _keys(self, call: Call) -> Answer:
        if call.threshold < self.least:
            raise RefusalError(f"it sends nothing to a sum over fewer than {self.least} sites")
        seal, pair, own = (secrets.token_bytes(SEED_BYTES) for _ in range(3))
        earlier = Sums.read(self.folder).by_place.get(self.place)
        keys = Keys(
            seal=primitives.public_key(seal),
            mask=primitives.public_key(pair),
            consents=self.consents,
            bound_to=earlier.members if earlier else None,
        )
        terms = self._terms(call)
        keys.signature = self.identity.sign(_about_keys(terms, self.name, keys))
        self._save(
            _Attempt(terms=terms, done="keys", seal_seed=seal, pair_seed=pair, self_seed=own, keys={self.name: keys})
        )
        return Answer(keys=keys)

    def _shares(self, call: Call) -> Answer:
        attempt = self._resume(call)
        names = sorted(call.keys)
        if call.keys.get(self.name) != attempt.keys[self.name]:
            raise RefusalError("the server has changed its keys")
        if not len(names) / 2 < call.threshold <= len(names):
            raise RefusalError(f"a threshold of {call.threshold} is no majority of {len(names)} sites")
        if len({key for keys in call.keys.values() for key in (keys.seal, keys.mask)}) < 2 * len(names):
            raise RefusalError("two sites have the same key")
        for name, keys in call.keys.items():
            self.identity.verify(name, _about_keys(attempt.terms, name, keys), keys.signature)

        attempt.keys = call.keys
        seeds = (attempt.pair_seed, attempt.self_seed)
        pair_shares, self_shares = (primitives.split_secret(seed, call.threshold, len(names)) for seed in seeds)
        shares = {name: pair + own for name, pair, own in zip(names, pair_shares, self_shares, strict=True)}
        attempt.shares = {self.name: shares.pop(self.name)}
        view = _view(attempt)
        self._save(attempt)
        return Answer(
            sealed={
                name: primitives.seal(attempt.seal_seed, call.keys[name].seal, _route(view, self.name, name), share)
                for name, share in shares.items()
            }
        )

    def mask(self, call: Call, vector: np.ndarray, subject: bytes, content: str) -> np.ndarray:
        """The input step. All clients must have the same `subject`. `content` is a hash of what is being asked."""
        attempt = self._resume(call, "input")
        view = _view(attempt)
        for name, sealed in call.sealed.items():
            if name == self.name or name not in attempt.keys:
                raise RefusalError("the server relays shares from a site that has sent no keys")
            try:
                route = _route(view, name, self.name)
                attempt.shares[name] = primitives.unseal(attempt.seal_seed, attempt.keys[name].seal, route, sealed)
            except InvalidTag:
                raise RefusalError(f"the shares from {name} cannot be opened") from None
        attempt.content = content
        self._group(attempt, sorted(attempt.shares), call.threshold)
        self._save(attempt)
        primitives.add_self_mask(vector, attempt.self_seed, 1)
        for name in call.sealed:
            sign = 1 if self.name < name else -1
            primitives.add_pair_mask(vector, attempt.pair_seed, attempt.keys[name].mask, subject, sign)
        return vector

    def _confirm(self, call: Call) -> Answer:
        attempt = self._resume(call)
        attempt.survivors = sorted(set(call.survivors))
        if self.name not in attempt.survivors or not set(attempt.survivors) <= attempt.shares.keys():
            raise RefusalError("the server's list of the sites that have sent their input is wrong")
        self._group(attempt, attempt.survivors, call.threshold)
        self._save(attempt)
        return Answer(signature=self.identity.sign(_about_survivors(attempt)))

    def _unmask(self, call: Call) -> Answer:
        if call.signatures:
            attempt = self._resume(call)
            if len(call.signatures) < call.threshold or not call.signatures.keys() <= set(attempt.survivors):
                raise RefusalError("too few sites have confirmed who is in the sum")
            for name, signature in call.signatures.items():
                self.identity.verify(name, _about_survivors(attempt), signature)
        else:
            attempt = self._resume(call, "confirm")
            attempt.survivors = sorted(attempt.keys)
            if attempt.shares.keys() != attempt.keys.keys():
                raise RefusalError("a site has dropped out, and none has confirmed who is in the sum")

        group = self._group(attempt, attempt.survivors, call.threshold)
        sums = Sums.read(self.folder)
        sums.by_place[self.place] = group
        sums.by_content.setdefault(attempt.content, group)
        sums.write(self.folder)
        self._file.unlink()
        return Answer(
            shares={
                name: both[SEED_BYTES:] if name in attempt.survivors else both[:SEED_BYTES]
                for name, both in attempt.shares.items()
            }
        )

    def _group(self, attempt: _Attempt, members: list[str], threshold: int) -> Membership:
        """Refuse a sum over these members, unless it exposes none."""
        if len(members) < threshold:
            raise RefusalError(f"it sends nothing to a sum over fewer than {threshold} sites")
        group = Membership(members=members, consenting=[name for name, keys in attempt.keys.items() if keys.consents])
        Sums.read(self.folder).check(self.place, attempt.content, group, self.least, self.name)
        return group

    def _terms(self, call: Call) -> str:
        return json.dumps([self.place, self.promises, call.attempt, call.threshold])

    @property
    def _file(self) -> Path:
        return self.folder / f"attempt-{self.run}.json"

    def _resume(self, call: Call, step: MaskingStep | None = None) -> _Attempt:
        """Each step is taken once, in order, under the terms of the first. Masks that were used twice would cancel."""
        step = step or call.step
        attempt = _Attempt.model_validate_json(self._file.read_bytes()) if self._file.exists() else None
        if attempt is None or attempt.terms != self._terms(call) or STEPS.index(attempt.done) != STEPS.index(step) - 1:
            raise RefusalError(f"the step '{step}' of a masked sum is out of turn")
        attempt.done = step
        return attempt

    def _save(self, attempt: _Attempt) -> None:
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        write_atomically(self._file, attempt.model_dump_json().encode())


def _about_keys(terms: str, name: str, keys: Keys) -> bytes:
    return json.dumps(["keys", terms, name, keys.model_dump(mode="json", exclude={"signature"})]).encode()


def _view(attempt: _Attempt) -> str:
    """A hash of the terms and of everyone's keys. Clients that were told different things cannot work together."""
    told = b"".join(_about_keys(attempt.terms, name, keys) for name, keys in sorted(attempt.keys.items()))
    return hashlib.sha256(told).hexdigest()


def _route(view: str, sender: str, recipient: str) -> bytes:
    return json.dumps([view, sender, recipient]).encode()


def _about_survivors(attempt: _Attempt) -> bytes:
    return json.dumps(["survivors", _view(attempt), attempt.survivors]).encode()
