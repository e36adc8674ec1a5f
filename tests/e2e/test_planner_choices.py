"""Whatever is chosen or pinned trains as the plain plan does, even with every transfer delayed."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.random_jobs import KINDS, RandomJob

SEEDS = range(int(os.environ.get("QLC_RANDOM_JOBS", 8)))


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    return [RandomJob(tmp_path_factory.mktemp("job"), seed, on_gpu=False) for seed in SEEDS]


@pytest.fixture(scope="module")
def comparisons(jobs):
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return [pool.submit(lambda job: job.compile().assert_matches_plain_plan(), job) for job in jobs]


@pytest.mark.parametrize("seed", SEEDS)
def test_the_chosen_plan_matches_the_plain_one(comparisons, seed):
    comparisons[seed].result()


def test_the_jobs_take_every_kind_of_choice(jobs, comparisons):
    assert set().union(*(job.kinds() for job in jobs)) >= KINDS
