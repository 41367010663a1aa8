from sr_jax.building import initial_weights, training_task
from sr_jax.building.network import network_of


class Stopped(Exception):
    pass


def stop(record):
    """As `on_epoch`, it ends the training after one epoch."""
    raise Stopped


def task_of(config, info, labels=None):
    """The task of a resolved config, on data that is only described."""
    task = training_task.task_of(config, network_of(config, info), info)
    return task.with_data(info, training_task.class_weights_of(config, info, labels))


def start_from(config, info):
    return initial_weights.start_from(config, network_of(config, info), info)
