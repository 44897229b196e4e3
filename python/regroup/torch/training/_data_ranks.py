"""Which ranks train on samples of their own."""

from torch.distributed import ProcessGroup

import regroup


class DataRanks:
    """The mesh's dp axis, times the ranks that share one sharded model.

    The mesh counts FSDP's shards as tp, because each holds different state. But unlike tensor
    ranks, each of them reads different samples. Only the training thread changes this object.
    """

    def __init__(self, job: regroup.Job) -> None:
        self._job = job
        self.shard_group: ProcessGroup | None = None
        """The ranks that share one model in that way, if an adapter has found any."""

    def rank_and_size(self) -> tuple[int, int]:
        mesh, shards = self._job.mesh, self.shard_group
        rank = mesh.coordinates(self._job.rank).dp
        if shards is None:
            return rank, mesh.dp
        return rank * shards.size() + shards.rank(), mesh.dp * shards.size()

    def possible_sizes(self) -> range:
        """Every number of data ranks that a resize could give this launch."""
        options, mesh, now = self._job.options, self._job.mesh, self.rank_and_size()[1]
        if not options.strategies.elastic:
            return range(now, now + 1)
        model, shards = mesh.world // mesh.dp, now // mesh.dp
        most = max(options.world_size, options.max_world_size) // model
        return range(-(-options.min_world_size // model) * shards, most * shards + 1, shards)

    def differ_in(self, group: regroup.Group) -> bool:
        """Whether the ranks of `group` may train on different samples."""
        if self.shard_group is not None:
            return True
        mesh, ranks = self._job.mesh, group.ranks
        return mesh.coordinates(ranks[0]).dp != mesh.coordinates(ranks[-1]).dp
