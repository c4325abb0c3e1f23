"""Real sites, played in this process."""

import json
from functools import partial

from fedshift.client_app.runtime.site_config import SiteConfig
from fedshift.common.config.resolve import Job, plan
from fedshift.common.privacy.keys import public_key_text
from fedshift.deploy.operator import bundles
from fedshift.launch.engines.inline import InlineGrid
from fedshift.server_app.reporting.observer import Observer
from fedshift.server_app.run import ask_if_tiny, serve
from fedshift.strategies import find_method
from tests.support.helpers import Finished, configure, short_settings
from tests.support.rig import copy_domains

ONE_EACH = {"plain": ["plain"], "slanted": ["slanted"], "tinted": ["tinted"]}
TWO_AND_ONE = {"a": ["plain", "tinted"], "b": ["slanted"]}


class AlteringGrid(InlineGrid):
    def push_messages(self, messages):
        for message in (messages := list(messages)):
            self.alter(message)
        return super().push_messages(messages)


class Sites:
    """The tests' sites are tiny. So unless `with_defaults` is called, neither they nor their runs have any limit."""

    def __init__(self, digits, folder, holdings):
        self.folder, self.data = folder, copy_domains(digits, folder / "data", holdings)
        self.configs = {
            name: {"site": name, "data": str(data), "state": str(folder / name), "threads": 1, "device": "cpu"}
            | {"min-shard": 0, "min-group": 2}
            for name, data in self.data.items()
        }
        self.settings = {"secure-aggregation": False, "min-group": 2}
        self.grid = None

    def with_keys(self, **policy):
        """Give each site a bundle, a key that the others know, and this policy."""
        bundles.create(self.folder / "federation", "localhost", 8443, list(self.configs))
        for name, config in self.configs.items():
            config |= {key.replace("_", "-"): value for key, value in policy.items()}
            config["bundle"] = str(self.folder / "federation/sites" / name)
            self.keyring(name).make_key()
        keys = {name: public_key_text(self.keyring(name).key().public_key()) for name in self.configs}
        for name in self.configs:
            self.keyring(name).learn(keys)
        return self

    def with_defaults(self, **policy):
        self.settings = {}
        for config in self.configs.values():
            del config["min-shard"], config["min-group"]
        return self.with_keys(**policy)

    def keyring(self, name):
        return SiteConfig.model_validate(self.configs[name]).keyring

    def run(self, method, settings=None, out="run", resume=False, alter=lambda message: None, **grid):
        """`alter` may change each message before a site gets it."""
        given = {"engine": "deployment", "sites": list(self.configs), "round-timeout": 0.01}
        given |= self.settings | (settings or {})
        self.grid = AlteringGrid(dict(enumerate(self.configs.values(), 2)), **grid)
        self.grid.alter = alter
        serve(self.grid, Job(configure(**short_settings(method, given)), self.folder / out, resume), Observer())
        return Finished(self.folder / out)

    def carry_out(self, request):
        grid = InlineGrid(dict(enumerate(self.configs.values(), 2)))
        serve(grid, plan(request, find_method, partial(ask_if_tiny, grid, Observer())), Observer())

    def sent(self, name):
        return [json.loads(line) for line in (self.folder / name / "sent.jsonl").read_text().splitlines()]
