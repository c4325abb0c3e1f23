"""MLflow against its real local store, and Weights & Biases offline."""

import json

import pytest

from tests.support.helpers import go_on, raising_in_round


def test_mlflow_has_each_round_once_in_one_run_after_a_resume(run, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.chdir(tmp_path)
    from mlflow import MlflowClient

    out = tmp_path / "out"
    with pytest.raises(KeyboardInterrupt):
        run("fedavg", {"tracker": "mlflow"}, out=out, intercept=raising_in_round(2, KeyboardInterrupt()))
    finished = go_on(None, out, resume=True)
    client = MlflowClient(f"sqlite:///{out}/mlflow.db")
    (tracked,) = client.search_runs([client.get_experiment_by_name("fedshift").experiment_id])
    assert (tracked.info.status, tracked.data.params["method"]) == ("FINISHED", "fedavg")
    assert "data" not in tracked.data.params
    losses = [(each.step, each.value) for each in client.get_metric_history(tracked.info.run_id, "loss/train")]
    assert losses == [(row["round"], row["stages"][0]["loss"]) for row in finished.metrics]
    assert tracked.data.metrics["final/last"] == finished.results["last"]


def test_wandb_records_each_round_offline(run, monkeypatch, tmp_path):
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    import wandb

    finished = run("fedavg", {"tracker": "wandb"})
    wandb.teardown()
    (file,) = finished.folder.glob("wandb/offline-run-*/*.wandb")
    stored = file.read_bytes()
    assert b"loss/train" in stored
    assert all(json.dumps(row["stages"][0]["loss"]).encode() in stored for row in finished.metrics)
