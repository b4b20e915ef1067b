import pytest

from kvtui.retrieval import registry


@pytest.fixture(autouse=True)
def fresh_registry():
    """What a test registers or installs would be listed in the tests after it."""
    before = dict(registry.RETRIEVERS)
    registry.register_installed.cache_clear()
    yield
    registry.RETRIEVERS.clear()
    registry.RETRIEVERS.update(before)
    registry.register_installed.cache_clear()
