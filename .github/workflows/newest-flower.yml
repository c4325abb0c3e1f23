# Tries the newest Flower, beyond the bound in pyproject.toml, so that a break is known before users meet it.
name: Newest Flower
on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:
permissions:
  contents: read

jobs:
  tests:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Make room for PyTorch, and provide nginx and DCMTK
        run: |
          sudo rm -rf /usr/local/lib/android /usr/share/dotnet
          sudo apt-get update
          sudo apt-get install --yes nginx-light dcmtk
      - run: make install-dev
      - run: .venv/bin/pip install --upgrade "flwr[simulation]"
      - run: .venv/bin/pytest -n 2 --ignore tests/containers --ignore tests/fedshift/test_packaging.py
