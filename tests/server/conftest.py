import pytest
from support import client_of, copy_model, serve


@pytest.fixture(scope="session")
def server():
    """Without a press. Tests that count its cached tokens bring a salt of their own."""
    with serve() as running:
        yield running


@pytest.fixture
def client(server):
    return client_of(server)


@pytest.fixture(scope="session")
def endless_model(tmp_path_factory):
    """Its answers can go on for longer than any test."""
    return copy_model(tmp_path_factory.mktemp("endless"), max_position_embeddings=1 << 20)
