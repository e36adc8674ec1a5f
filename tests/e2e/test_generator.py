"""The sampling routine against the forward pass that it was copied from, which has no cache."""

import pytest
from support.draws import assert_draws_are_fair
from support.serving import START, answers, evaluate, generate, least_memory
from support.tiny_families import STATEFUL
from support.tiny_model import Project, make_rows, write_rows

ROWS = (*START, "--split", "train", "--max-new-tokens", 16)


def assert_likeliest(project, lines, *settings):
    rows = [
        {
            "input_ids": line["prompt_ids"] + line["answer_ids"],
            "labels": [-100] * len(line["prompt_ids"]) + line["answer_ids"],
        }
        for line in lines
    ]
    write_rows(project.folder / "answers.jsonl", rows)
    scored = evaluate(project, *START, settings=["data.eval=answers.jsonl", *settings])
    assert scored["eval_mean_token_accuracy"] == 1


@pytest.mark.parametrize("family", [*STATEFUL, "qwen3", "gpt_oss"])
def test_answers_are_the_likeliest_in_refilled_places_and_from_packed_weights(tmp_path, family):
    """One prompt has a single token, and another takes two passes."""
    rows = [{"input_ids": [9] * length + [7], "labels": [-100] * length + [7]} for length in (1, 300)]
    project = Project(tmp_path, [*make_rows(3), *rows, *make_rows(2, seed=3)], family=family)
    lines = generate(project, *ROWS, "--batch", 3)
    assert_likeliest(project, lines)
    assert answers(
        generate(project, *ROWS, *least_memory(project, "generate", "recipe.lua", *ROWS))
    ) == answers(lines)


def test_adapters_of_unlike_ranks_and_scales_share_a_packed_matmul(tmp_path):
    project = Project(tmp_path, make_rows(2), {"modules": ("q_proj", "v_proj", "up_proj")})
    below = 'lora { name = "below", from = "start", trainable = false, scale = 3 }'
    stack = f'adapters={{ {below}, lora {{ from = "start" }} }}'
    least = least_memory(project, "generate", "recipe.lua", *ROWS, "--set", stack)
    assert_likeliest(project, generate(project, *ROWS, *least, settings=[stack]), stack)


def test_an_answer_that_stops_hands_on_its_place_and_rows(tmp_path):
    project, flags = Project(tmp_path, make_rows(12)), (*ROWS, "--temperature", 1)
    (tmp_path / "model/generation_config.json").write_text(f'{{"eos_token_id": {list(range(0, 320, 8))}}}')
    lines = generate(project, *flags, "--batch", 4)
    assert len({len(answer) for answer in answers(lines)}) > 4
    assert all(token % 8 for answer in answers(lines) for token in answer[:-1])
    assert lines == generate(project, *flags, "--batch", 1) == generate(project, *flags, "--batch", 12)


def test_draws_at_every_position_follow_the_models_distribution(tmp_path):
    assert_draws_are_fair(tmp_path)
