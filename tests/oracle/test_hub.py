"""The cache is shared with huggingface_hub in both directions."""

import json
from pathlib import Path

import pytest
from huggingface_hub import _CACHED_NO_EXIST, hf_hub_download, scan_cache_dir, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError
from support.mock_hub import COMMIT, MODEL, MockHub
from support.programs import DEMO_MODEL, ROOT, lua

FILES = {"config.json": b"{}", "model.safetensors": b"weights", "nested/notes.txt": b"notes"}


def fetch(model, *names, env):
    return json.loads(lua(ROOT / "tests/support/fetch.lua", json.dumps(model), *names, env=env).stdout)


def test_huggingface_hub_reads_our_cache(tmp_path):
    with MockHub(FILES) as hub:
        fetch({"id": MODEL}, *FILES, "absent.json", env=hub.environment(tmp_path))
    cache = tmp_path / "hub"
    for name, contents in FILES.items():
        assert (
            Path(hf_hub_download(MODEL, name, cache_dir=cache, local_files_only=True)).read_bytes()
            == contents
        )
    assert try_to_load_from_cache(MODEL, "absent.json", cache_dir=cache) is _CACHED_NO_EXIST
    scan = scan_cache_dir(cache)
    assert (scan.warnings, scan.size_on_disk) == ([], sum(map(len, FILES.values())))


def test_we_read_the_cache_of_huggingface_hub(tmp_path):
    with MockHub(FILES) as hub:
        options = {"cache_dir": tmp_path / "hub", "endpoint": hub.url(), "token": False}
        paths = {name: hf_hub_download(MODEL, name, **options) for name in FILES}
        with pytest.raises(EntryNotFoundError):
            hf_hub_download(MODEL, "absent.json", **options)
        hub.requests.clear()
        report = fetch({"id": MODEL}, *FILES, "absent.json", env=hub.environment(tmp_path))
        assert [(request.method, request.name) for request in hub.requests] == [("HEAD", "config.json")]
    assert report == {
        **paths,
        "absent.json": None,
        "commit": COMMIT,
        "folder": str(Path(paths["config.json"]).parent),
    }


def test_the_demo_model_from_the_real_hub(tmp_path):
    theirs = Path(hf_hub_download(DEMO_MODEL, "tokenizer.json"))
    report = fetch({"id": DEMO_MODEL}, "tokenizer.json", env={"HF_HUB_CACHE": tmp_path})
    ours = Path(report["tokenizer.json"])
    assert (report["commit"], ours.read_bytes()) == (theirs.parent.name, theirs.read_bytes())
    assert ours.resolve().parent.parent.parent == tmp_path
