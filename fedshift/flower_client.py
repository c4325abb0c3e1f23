"""The ClientApp under the name that pyproject.toml gives Flower.

Flower loads both apps in two threads at once. A name one level down makes each wait until `fedshift` has extended its
path; with `fedshift.client_app.app`, one thread may look for the folder too early.
"""

from fedshift.client_app.app import app as _app

app = _app
