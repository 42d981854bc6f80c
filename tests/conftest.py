import matplotlib
import pytensor
import pytest
from hypothesis import HealthCheck, settings
from threadpoolctl import threadpool_limits

matplotlib.use("agg")
# PyMC is the reference in some tests. Without a C compiler it folds constants at once.
pytensor.config.cxx = ""
settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    max_examples=25,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.fixture(autouse=True, scope="session")
def one_blas_thread():
    """The tests already run one to a core."""
    with threadpool_limits(1):
        yield
