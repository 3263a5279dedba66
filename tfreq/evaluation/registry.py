"""Finds the evaluation of a task."""

from typing import Any

from tfreq.evaluation.click_evaluation import ClickEvaluation
from tfreq.evaluation.next_item_evaluation import NextItemEvaluation
from tfreq.evaluation.task_evaluation import TaskEvaluation
from tfreq.tasks.click.task import ClickTask
from tfreq.tasks.next_item.task import NextItemTask
from tfreq.tasks.task import Task

# Subclasses of `TaskEvaluation`, by the name of their task.
EVALUATION_CLASSES: dict[str, Any] = {
    NextItemTask.name: NextItemEvaluation,
    ClickTask.name: ClickEvaluation,
}


def get_evaluation_class(task_class: type[Task]) -> type[TaskEvaluation]:
    """Returns the class that evaluates `task_class`."""
    return EVALUATION_CLASSES[task_class.name]


def create_evaluation(task: Task) -> TaskEvaluation:
    """Creates the object that computes the metrics and baselines of `task` on its dataset."""
    return EVALUATION_CLASSES[task.name](task)
