"""`ReplicaOptimizer`: an optimizer whose state is sharded, with copies of each shard."""
