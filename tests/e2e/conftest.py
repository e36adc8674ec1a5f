import pytest
from support.tiny_model import Project


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "project")
