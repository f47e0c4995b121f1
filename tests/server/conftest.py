import openai
import pytest

from tests.server.support import serving


@pytest.fixture(scope="module")
def server(model_folder):
    with serving(model_folder) as running:
        yield running


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as own:
        yield own
