"""The state of what a LightningModule has logged, and of its torchmetrics, on one rank."""

from __future__ import annotations

import sys
from typing import Any

import torch

from regroup.torch.trainers._attributes import PlainAttributes, plain

_SETTINGS = (
    "fx name prog_bar logger on_step on_epoch enable_graph add_dataloader_idx dataloader_idx"
)
_TOTALS = "value cumulated_batch_size has_reset _forward_cache _computed _update_count"


class Metrics:
    """Lightning makes an accumulator when a name is first logged. A replacement may have to reduce
    one before it has logged anything, so `put` makes those that are missing."""

    def __init__(self, trainer: Any, result_module: Any) -> None:
        self._trainer, self._module = trainer, result_module
        self._results = trainer.fit_loop.epoch_loop._results
        self._connector = PlainAttributes(trainer._logger_connector)
        kind = getattr(sys.modules.get("torchmetrics"), "Metric", ())
        modules = trainer.lightning_module.named_modules()
        self._metrics = {name: each for name, each in modules if isinstance(each, kind)}

    def get(self) -> list[Any]:
        metrics = {
            name: plain({key: vars(each)[key] for key in (*each._defaults, "_update_count")})
            for name, each in self._metrics.items()
        }
        logged = {key: _describe(each) for key, each in self._results.items()}
        return [self._connector.get(), metrics, logged]

    def put(self, saved: list[Any]) -> None:
        connector, metrics, logged = saved
        self._connector.put(connector)
        for name, values in metrics.items():
            vars(self._metrics[name]).update(values, _computed=None, _is_synced=False, _cache=None)
        self._results.clear()
        for key, (settings, sync, is_tensor, totals) in logged.items():
            settings["reduce_fx"] = getattr(torch, settings["reduce_fx"])
            meta = self._module._Metadata(**settings)
            meta.sync = self._module._Sync(fn=self._trainer.strategy.reduce, **sync)
            result = self._results[key] = self._module._ResultMetric(meta, is_tensor)
            vars(result).update(totals)
            if not is_tensor:
                result.value = self._trainer.lightning_module.get_submodule(meta.metric_attribute)


def _describe(result: Any) -> list[Any]:
    meta = result.meta
    settings = {name: getattr(meta, name) for name in (*_SETTINGS.split(), "metric_attribute")}
    settings["reduce_fx"] = meta.reduce_fx.__name__
    sync = {"_should": meta.sync.should, "rank_zero_only": meta.sync.rank_zero_only}
    totals = {name: vars(result)[name] for name in _TOTALS.split() if name in vars(result)}
    if not result.is_tensor:
        totals.pop("value", None)
    return [settings, sync, result.is_tensor, totals]
