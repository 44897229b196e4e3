"""MindSpeed's five flags for high availability, for any script that uses `argparse`."""

from argparse import ArgumentParser, Namespace

from regroup import MindSpeedFlags, Options
from regroup.torch.backend import _session

_FLAGS = {
    "enable_high_availability": "save the last step after a fault; the next three flags need it",
    "enable_hbmfault_repair": "redo a step with the same workers",
    "enable_worker_reboot": "give a lost rank to a spare or a restarted worker",
    "enable_elastic_training": "shrink, and grow again",
    "distributed_optimizer_no_replica": "keep only one copy of the optimizer's shards",
}


def add_arguments(parser: ArgumentParser) -> ArgumentParser:
    group = parser.add_argument_group("high availability", "With none of these, all is enabled.")
    for name, meaning in _FLAGS.items():
        group.add_argument(f"--{name.replace('_', '-')}", action="store_true", help=meaning)
    return parser


def apply_arguments(arguments: Namespace) -> None:
    """Takes the parsed flags. Call it before `init_process_group`."""
    given = {name: True for name in _FLAGS if getattr(arguments, name, False)}
    if given:
        flags = MindSpeedFlags(**given)
        Options().apply(flags)  # It refuses flags that do not go together.
        _session.before_join(lambda options: options.apply(flags))
