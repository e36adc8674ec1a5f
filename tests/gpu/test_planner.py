"""What the search chooses under a cap trains as the plain plan does, with real streams and pinned memory."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.programs import HAS_GPU
from support.random_jobs import KINDS, MIXED_KINDS, RandomJob
from support.tiny_model import Project, Result, flatten, make_rows

pytestmark = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU and qlc-cuda.so")

PLANNED, TRAINED = 32, 10
ON_HOST = ("execution.offload=true", "execution.stream_weights=true", "execution.host_embeddings=true")


def most_varied(jobs):
    """Planning is cheaper than training, so only the jobs that add the rarest choices are trained."""
    chosen = []
    for _ in range(TRAINED):
        seen = [kind for job in chosen for kind in job.kinds()]
        others = [job for job in jobs if job not in chosen]
        chosen.append(max(others, key=lambda job: sum(0.1 ** seen.count(kind) for kind in job.kinds())))
    return chosen


def train_in_bf16(project, name):
    project.compile("hardware=local", "precision=bf16", "train.steps=6", *ON_HOST, name=name)
    project.run("--rehearse", name=name)
    return Result(project.folder / "out" / name)


@pytest.fixture(scope="module")
def pool():
    with ThreadPoolExecutor(min(16, os.cpu_count())) as threads:
        yield threads


@pytest.fixture(scope="module")
def jobs(pool, tmp_path_factory):
    folders = [tmp_path_factory.mktemp(f"seed-{seed}-") for seed in range(PLANNED)]
    planned = pool.map(lambda seed: RandomJob(folders[seed], seed, on_gpu=True).compile(), range(PLANNED))
    return most_varied(list(planned))


@pytest.fixture(scope="module")
def comparisons(pool, jobs):
    return [pool.submit(job.assert_matches_plain_plan) for job in jobs]


def test_the_jobs_take_every_kind_of_choice(jobs):
    assert set().union(*(job.kinds() for job in jobs)) == KINDS | MIXED_KINDS


@pytest.mark.parametrize("index", range(TRAINED))
def test_the_chosen_plan_matches_the_plain_one(jobs, comparisons, index):
    print(f"\n{jobs[index].project.folder.name}: {jobs[index].choices}")
    comparisons[index].result()


def test_bf16_repeats_bit_for_bit_with_offload_and_streaming(pool, tmp_path):
    shape = {"hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 4, "dtype": "bfloat16"}
    project = Project(tmp_path, make_rows(14, 150, 450), {"rank": 16, "dropout": 0.1}, **shape)
    first, *others = pool.map(lambda name: train_in_bf16(project, name), ("first", "second", "third"))
    assert (flatten(first.adapter) != flatten(project.start)).any()
    for again in others:
        assert again.series("loss").tolist() == first.series("loss").tolist()
        assert again.adapter_file.read_bytes() == first.adapter_file.read_bytes()
