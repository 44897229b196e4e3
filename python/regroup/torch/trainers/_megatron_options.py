"""The options of Megatron-LM's that cannot work under Regroup, or only in part."""

from __future__ import annotations

import functools
from datetime import timedelta
from typing import Any

from regroup import Options, UsageError
from regroup.torch.trainers._loop import warn_on_rank_zero

# For each part of Megatron's configuration, the options that must be off.
_REFUSED = {
    "train": "rampup_batch_size step_batch_size_schedule decrease_batch_size_if_needed "
    "iterations_to_skip freeze_all_layers gpu_sniff_test_interval vision_pretraining_type "
    "exit_signal_handler_for_training",
    "validation": "full_validation multiple_validation_sets",
    "checkpoint": "async_save ckpt_convert_format",
    "logger": "log_energy tensor_metrics moe_routing_trace_path",
    "profiling": "use_nsys_profiler use_pytorch_profiler",
    "straggler": "log_straggler",
    "dist": "lazy_mpu_init fake_process_group use_sharp distributed_timeout_seconds_after_init",
    "ddp": "use_megatron_fsdp nccl_ub",
    "fault_tolerance": "adlr_autoresume enable_ft_package",
    "fault_tolerance.fault_injector": "fault_injector_ranks fault_injector_num_ranks",
    "rerun_state_machine": "error_injection_rate",
    "model.transformer": "dynamic_context_parallel hierarchical_context_parallel_sizes qk_clip "
    "sequence_packing_scheduler moe_expert_rank_capacity_factor tp_comm_overlap",
    "": "distillation offline_distillation",
    "args": "use_torch_fsdp2 inprocess_restart moe_use_upcycling phase_transition_iterations "
    "log_packed_sequence_stats dataloader_save",
}
# Those that must have one of these values.
_ONLY = {
    "checkpoint.non_persistent_ckpt_type": (None, "global"),
    "data.dataloader.dataloader_type": (None, "single", "cyclic"),
    "ddp.num_distributed_optimizer_instances": (1,),
    "model.transformer.cuda_graph_impl": ("none",),
    "model.transformer.gtp_weight_remat_size": (1,),
    "model.transformer.expert_gtp_weight_remat_size": (1,),
    "rerun_state_machine.rerun_mode": ("disabled", "validate_results"),
}


def refuse_unsupported(config: Any, args: Any) -> None:
    def value(path: str) -> Any:
        names = [each for each in path.split(".") if each]
        root, names = (args, names[1:]) if names[0] == "args" else (config, names)
        return functools.reduce(lambda owner, name: getattr(owner, name, None), names, root)

    paths = [f"{part}.{name}" for part, names in _REFUSED.items() for name in names.split()]
    found = [path for path in paths if value(path)]
    found += [f"{path}={value(path)}" for path, only in _ONLY.items() if value(path) not in only]
    if config.checkpoint.save and config.checkpoint.ckpt_format != "torch_dist":
        found.append(f"ckpt_format={config.checkpoint.ckpt_format}")
    if found:
        names = ", ".join(each.rpartition(".")[2] for each in found)
        raise UsageError(f"Regroup cannot protect Megatron-LM with {names}")


def hand_over(config: Any) -> None:
    """Turns off what Regroup does in Megatron's place, and says so."""
    if config.rerun_state_machine.rerun_mode != "disabled":
        warn_on_rank_zero(
            "a result that Megatron rejects makes Regroup redo the step, in place of a rerun"
        )
        config.rerun_state_machine.rerun_mode = "disabled"
    if config.train.exit_signal_handler:
        warn_on_rank_zero(
            "on SIGTERM the job saves a checkpoint of Regroup's, and none of Megatron's. Give it a "
            "--checkpoint-dir, so that the same command resumes from there"
        )
        config.train.exit_signal_handler = False
    if config.optimizer.use_distributed_optimizer and config.checkpoint.save:
        warn_on_rank_zero("the optimizer's state is saved in Megatron's format fully_reshardable")
        config.checkpoint.dist_ckpt_optim_fully_reshardable = True
        config.checkpoint.distrib_optim_fully_reshardable_mem_efficient = False


def adjust(config: Any, options: Options) -> None:
    """Fits the job's options to the script."""
    timeout = timedelta(minutes=config.dist.distributed_timeout_minutes)
    options.op_timeout = max(options.op_timeout, timeout)
    model, strategies = config.model.transformer, options.strategies
    # These need the same number of passes on every rank, which a shrink does not give.
    needs_even_shares = (
        model.expert_model_parallel_size > 1
        or model.virtual_pipeline_model_parallel_size
        or "global_aux_loss" in model.moe_router_load_balancing_type
    )
    if needs_even_shares and strategies.elastic:
        warn_on_rank_zero(
            "with this model's parallelism the job cannot resize, and waits for replacements"
        )
        # An elastic job takes replacements by growing. One of a fixed size needs `recover`.
        strategies.elastic, strategies.recover = False, True
        options.strategies = strategies
