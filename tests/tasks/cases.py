"""Factories for small datasets and for the tasks on them."""

import numpy as np

from tfreq.data.examples.sampling import StatelessRandom
from tfreq.data.preprocessing.settings import Data
from tfreq.data.readers.loading import load_log
from tfreq.data.readers.source import Source
from tfreq.tasks.batches import TrainingStep
from tfreq.tasks.click.settings import Click
from tfreq.tasks.click.task import ClickTask
from tfreq.tasks.next_item.settings import NextItem
from tfreq.tasks.next_item.task import NextItemTask


def prepare_dataset(log, features=None, clicks_only=False, **settings):
    """Returns the training dataset of the data frame `log`. `settings` are those of `Data`."""
    interaction_log = load_log(Source(features=features), log)
    return Data(**settings).prepare_training(interaction_log, clicks_only=clicks_only)


def prepare_randomly_split_dataset(log, directory):
    """Returns the dataset of `log`, from files in `directory` that split its rows at random.

    Held-out events then lie between the training events of a user.
    """
    split_names = np.random.default_rng(0).choice(["train", "train", "valid", "test"], len(log))
    for split_name, rows in log.groupby(split_names):
        rows.to_csv(directory / f"{split_name}.csv", index=False)
    return Data().prepare_training(load_log(Source(str(directory))))


def create_first_step():
    """Creates the first training step of a run with seed 0."""
    return TrainingStep(StatelessRandom(0, 0), 0)


def create_click_task(dataset, **settings):
    """Creates a click task on `dataset`. `settings` are those of `Click`."""
    return ClickTask(dataset, Click(**settings))


def create_next_item_task(dataset, **settings):
    """Creates a next-item task on `dataset`. `settings` are those of `NextItem`."""
    return NextItemTask(dataset, NextItem(**settings))
