"""Adapters for the frameworks that own the training loop. `regroup.auto` installs them.

To use one by name, call its `install()`, and then `init_process_group("regroup")`, before the
script makes its trainer.
"""
