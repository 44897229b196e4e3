"""The fork server, from which `regroup run` starts replacements with their slow imports done.

A worker that has begun to train sends a `description` of itself to the launcher. The launcher starts
a `server`, which makes the `imports` of the program's `prologue`, and forks a standby. When a worker
dies, the standby becomes the `replacement`. tools/launcher/fork_server.hpp is the launcher's half.
"""
