import os

import libkvpress as kv
import pytest
from samples import CONFORMANCE, REAL_MODEL


@pytest.fixture
def beside_assets(monkeypatch):
    monkeypatch.chdir(CONFORMANCE)


@pytest.fixture(scope="session")
def real_pipeline():
    try:
        return kv.Pipeline.load(REAL_MODEL, dtype="float32", device="cpu")
    except kv.InputError as error:
        if os.environ.get("KVPRESS_REQUIRE_MODEL"):
            raise
        pytest.skip(f"there are no real weights: {error}")
