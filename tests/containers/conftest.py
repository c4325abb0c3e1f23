import pytest

from tests.support.containers import IMAGE
from tests.support.programs import need_docker


@pytest.fixture(scope="package", autouse=True)
def engine():
    need_docker(IMAGE)
