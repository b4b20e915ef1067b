import gc

import pytest


@pytest.fixture(autouse=True)
def quick_collections():
    """Each opening of a cache collects garbage, and would go through all of torch's and transformers' objects."""
    gc.freeze()
    yield
    gc.unfreeze()
