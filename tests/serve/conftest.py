import pytest

from tau_probe import embed_pool


@pytest.fixture(scope="session")
def stored(data, backbone, tmp_path_factory):
    features = tmp_path_factory.mktemp("stored") / "pool.npz"
    embed_pool(data.pool, features, backbone=backbone)
    return features
