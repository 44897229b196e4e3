"""The `torch.distributed` back end: process groups on the groups of a `regroup.Job`."""
