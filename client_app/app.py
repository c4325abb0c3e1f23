"""The ClientApp: it answers the server's messages."""

import hashlib
import json
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from flwr.app import ConfigRecord, Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp

from fedshift.client_app.adaptation.choice import check_knowledge, choose
from fedshift.client_app.adaptation.class_sums import sum_by_class
from fedshift.client_app.evaluate import count_scores, tally
from fedshift.client_app.evidence import examine, summarise
from fedshift.client_app.message_config import MessageConfig
from fedshift.client_app.privacy.outgoing_filter import take_step
from fedshift.client_app.privacy.sent_log import discreet, log_reply
from fedshift.client_app.runtime.base import ClientRuntime
from fedshift.client_app.runtime.delivery import keep_model
from fedshift.client_app.runtime.node_config import introduce, is_a_real_site, site_config
from fedshift.client_app.runtime.real import RealRuntime, keeping_file_names_here
from fedshift.client_app.runtime.simulated import SimulatedRuntime
from fedshift.client_app.runtime.site_config import SiteConfig
from fedshift.client_app.site_head import fit_head
from fedshift.client_app.study import compare_models
from fedshift.client_app.train import run_stage
from fedshift.common.config.checks import check_config
from fedshift.common.config.config import Config
from fedshift.common.config.stored import load_config
from fedshift.common.errors import DiskFullError, RefusalError, UserError
from fedshift.common.flower import codes
from fedshift.common.flower.mods import Mod, with_mods
from fedshift.common.method import Tensors
from fedshift.common.protocol.records import CHOICE, EVIDENCE, SUMMARY, WEIGHTS
from fedshift.common.protocol.site_messages import RunPlan, Software
from fedshift.common.protocol.wire import unpack_all
from fedshift.datasets.partition.site_data import list_site
from fedshift.datasets.partition.tiny_images import are_tiny, has_only_tiny_images
from fedshift.strategies import find_method

Work = Callable[[ClientRuntime, MessageConfig, dict[str, Tensors]], RecordDict]


def build_app(mods: Sequence[Mod] = (), app_folder: Path | None = None) -> ClientApp:
    """`app_folder` is that of the Flower app which it is a part of."""
    built = ClientApp()
    register = {"query": built.query, "train": built.train, "evaluate": built.evaluate}
    for kind in ("query", *_WORK):
        category, _, action = kind.partition(".")
        register[category](action or "default")(_Handler(tuple(mods), app_folder))
    return built


@dataclass(frozen=True)
class _Handler:
    """The mods run inside it. So a real site logs what really leaves, and keeps their errors to itself."""

    mods: tuple[Mod, ...]
    app_folder: Path | None

    def __call__(self, message: Message, context: Context) -> Message:
        request = _request_in(message)
        is_real = is_a_real_site(context.node_config)
        node = None
        try:
            if is_real:
                node = site_config(context.node_config, str(request.get("client")), self.app_folder)
            reply = with_mods(partial(_answer, node=node), self.mods)(message, context)
        except Exception as error:
            reply = Message(discreet(error) if is_real else _in_full(error), reply_to=message)
        if node is not None:
            log_reply(node, request, reply)
        return reply


def _request_in(message: Message) -> dict[str, Any]:
    return dict(message.content.config_records.get("config") or {})


def _answer(message: Message, context: Context, node: SiteConfig | None) -> Message:
    request = _request_in(message)
    kind = message.metadata.message_type.removesuffix(".default")
    if kind == "query" and request.get("about") == "node":
        return Message(RecordDict({"config": ConfigRecord(introduce(context.node_config, node))}), reply_to=message)
    if kind == "query" and request.get("about") == "sizes":
        return Message(_sizes(request, node), reply_to=message)
    site = _site(request, node)
    torch.set_num_threads(site.config.settings.threads)
    if kind == "query":
        return Message(_describe(site, request, context), reply_to=message)
    if isinstance(site, RealRuntime) and site.run_plan is None:
        raise RefusalError("the server asks for work before it has said what the run is")
    received = site.on_device(unpack_all(message.content))
    return Message(_WORK[kind](site, MessageConfig.model_validate(request), received), reply_to=message)


@lru_cache(maxsize=1)
def _prepared(launch: str) -> dict[SiteConfig | None, ClientRuntime]:
    """`launch` differs each time that a server starts, so a long-lived process looks at its files afresh."""
    return {}


def _site(request: dict[str, Any], node: SiteConfig | None) -> ClientRuntime:
    sites = _prepared(request["launch"])
    site = sites.pop(node, None)  # If it cannot be made ready, the next message starts anew.
    if node:
        site = _real_site(site, request, node)
    elif site is None:
        site = SimulatedRuntime(_simulated_config(request), Path(request["store"]).parent)
        check_knowledge(site)
    sites[node] = site
    return site


def _simulated_config(request: dict[str, Any]) -> Config:
    asked = json.loads(request["settings"])
    if asked["engine"] == "deployment":
        raise RefusalError("its node config has no `data`")
    config = load_config(asked, find_method)
    _require_the_servers_code(config, request)
    return config


def _require_the_servers_code(config: Config, request: dict[str, Any]) -> None:
    if config.code_hash() != request["code"]:
        raise RefusalError(
            "Its code of the method or the backbone is not that with which the server began. Restore it."
        )


def _real_site(site: ClientRuntime | None, request: dict[str, Any], node: SiteConfig) -> ClientRuntime:
    run_plan = RunPlan.model_validate_json(request["run-plan"]) if "run-plan" in request else None
    if not isinstance(site, RealRuntime):
        site = RealRuntime(node, _config_at(node, request), run_plan.run if run_plan else None)
    if run_plan and site.run_plan is None:
        terms = hashlib.sha256(json.dumps([request["settings"], request["run-plan"]]).encode()).hexdigest()
        site.join(_config_at(node, request), run_plan, terms)
        with keeping_file_names_here():
            check_knowledge(site)
    return site


def _config_at(node: SiteConfig, request: dict[str, Any]) -> Config:
    asked = json.loads(request["settings"])
    if asked.get("engine") != "deployment":
        raise RefusalError(f"{node.site} is a real site, and takes no part in a simulation. Use `fedshift deploy run`.")
    ours = Software.own()
    theirs = Software.model_validate_json(request["software"])
    if conflict := ours.conflict_with_server(theirs):
        raise RefusalError(conflict)
    table = node.overrule(asked)
    try:
        config = load_config(table, find_method)
        check_config(config)
    except UserError as error:
        versions = f" The site runs fedshift {ours.version}, and the server {theirs.version}."
        raise RefusalError(f"{error}{'' if ours == theirs else versions}") from error
    _require_the_servers_code(config, request)
    node.check_run(config.method.name, config.settings, only_a_target=node.role == "target")
    return config


def _sizes(request: dict[str, Any], node: SiteConfig | None) -> RecordDict:
    if node is None:
        tiny = are_tiny(_simulated_config(request))
    else:
        settings = _config_at(node, request).settings
        with keeping_file_names_here():
            tiny = has_only_tiny_images(list_site(node.site, node.data, node.domains, settings), settings)
    return RecordDict({"config": ConfigRecord({"tiny": tiny})})


def _in_full(error: Exception) -> Error:
    if isinstance(error, UserError | DiskFullError):
        return Error(codes.REFUSED, str(error))
    return Error(codes.CLIENT_RAISED, traceback.format_exc())


def _describe(site: ClientRuntime, config: dict[str, Any], context: Context) -> RecordDict:
    described = site.describe() if config.get("describe", True) else {}
    return RecordDict({"config": ConfigRecord(described | {"partition": context.node_config.get("partition-id", 0)})})


def _keep(site: ClientRuntime, request: MessageConfig, received: dict[str, Tensors]) -> RecordDict:
    if isinstance(site, RealRuntime):
        keep_model(site, request, received[WEIGHTS])
    elif isinstance(site, SimulatedRuntime):
        site.keep(request, received[WEIGHTS])
    return RecordDict()


_WORK: dict[str, Work] = {
    "query.deliver": _keep,
    "query.secure": take_step,
    "train": run_stage,
    "evaluate": tally,
    "evaluate.counts": count_scores,
    f"evaluate.{SUMMARY}": summarise,
    f"evaluate.{EVIDENCE}": examine,
    "evaluate.start": sum_by_class,
    f"evaluate.{CHOICE}": choose,
    "evaluate.heads": fit_head,
    "evaluate.study": compare_models,
}
app = build_app()
