from tests.gpu.device import KIND  # before torch  # noqa: I001

import pytest
import torch

collect_ignore = [] if KIND == "fake" else ["test_opinfo.py"]


def pytest_configure():
    if KIND == "cuda" and not torch.cuda.is_available():
        pytest.exit(f"torch {torch.__version__} sees no GPU. `make test` runs these tests without one.", 1)


def pytest_itemcollected(item):
    if KIND == "cpu" and item.path.name in ("test_ranks.py", "test_graphs.py"):  # `make test` has them on fake CUDA
        item.add_marker(pytest.mark.long)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
