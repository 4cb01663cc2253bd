import pytest

from examples.loopback import ModelServer, script


@pytest.fixture
def model():
    with ModelServer(script("Hello.")) as server:
        yield server


@pytest.fixture
def shop(box):
    from tests.integrations.shop import Shop  # here, as it loads the frameworks, which other tests do without

    return Shop()
