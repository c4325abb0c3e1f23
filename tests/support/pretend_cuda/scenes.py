"""What test_pretend_cuda.py runs in the process that has the pretend GPU."""

from collections import Counter
from unittest.mock import patch

from typer.testing import CliRunner

from fedshift.cli import app
from fedshift.common.method import Client
from fedshift.datasets.folders.class_folders import image_files
from fedshift.model.predict import Predictor
from tests.support.helpers import short_run
from tests.support.pretend_cuda import waits


def train(method, settings, out):
    """Return the results, how many steps were taken, and where a step made the host wait."""
    fit, steps, in_steps = Client.fit, [], Counter()

    def watched(batches):
        for batch in batches:
            before = waits.copy()
            yield batch
            steps.append(len(batch.x))
            in_steps.update(waits - before)

    def watched_fit(client, loss, optimizer=None, batches=None):
        fit(client, loss, optimizer, watched(client.batches() if batches is None else batches))

    with patch.object(Client, "fit", watched_fit):
        results = short_run(method, settings, out).results
    return results, len(steps), dict(in_steps)


def predict(run, data):
    predictor = Predictor(run, site="plain")
    return predictor.device.type, predictor.probabilities(image_files(data)[::6]).numpy()


def command(*words):
    """Return the exit status, the output, and whether anything was copied to or from the GPU."""
    before = waits.total()
    done = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    return done.exit_code, done.output, waits.total() > before
