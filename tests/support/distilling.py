"""Jobs that distill one tiny model into another."""

from support.prefixes import related_rows
from support.tiny_model import Project, write_model

JOB = (
    *('loss=distill { teacher = model "./teacher" }', "precision=fp32", "data.holdout=2"),
    *("train.global_batch=6", "train.steps=3", "execution.micro_batch_tokens=130"),
)
# Wider than the student, and padded to a vocabulary that is no multiple of 8.
TEACHER = {"hidden_size": 96, "vocab_size": 325, "num_hidden_layers": 2}


def taught_project(folder, rows=None, teacher=None, **student):
    """Unless they are given, its rows begin alike. Also gives the teacher's config."""
    project = Project(folder, rows or related_rows("sft"), **student)
    return project, write_model(project.folder / "teacher", **(TEACHER if teacher is None else teacher))
