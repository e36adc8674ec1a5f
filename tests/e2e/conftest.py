import pytest
from support.tiny_model import Project


@pytest.fixture(autouse=True)
def sleeping_threads(monkeypatch):
    """Threads that spin between tiny ops make a run a hundred times slower on a busy machine."""
    monkeypatch.setenv("OMP_WAIT_POLICY", "passive")


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "project")
