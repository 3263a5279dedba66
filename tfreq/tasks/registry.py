"""Finds a task class by its name or by its model."""

from tfreq.tasks.click.task import ClickTask
from tfreq.tasks.next_item.task import NextItemTask
from tfreq.tasks.task import Task

TASKS: dict[str, type[Task]] = {task.name: task for task in (NextItemTask, ClickTask)}


def find_task_class(model_class: type) -> type[Task] | None:
    """Returns the task class, next-item or click, that trains `model_class`, or else None."""
    for task_class in TASKS.values():
        if issubclass(model_class, task_class.model_base):
            return task_class
    return None
