"""One adapter for each parallelism framework. `training/_adapter.py` has their interface."""
