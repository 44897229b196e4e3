#pragma once

#include "tools/run_command.hpp"

namespace regroup::tools {

/// Gives a node its rank, as torchrun's rendezvous does, through the coordinator's key-value store.
///
/// The node that hosts the coordinator gets rank 0, and closes the rendezvous: once `max_nodes`
/// have come, or a last call after `min_nodes` have. This sets `node_rank`, and sets `min_nodes` to
/// the number of nodes that were there. A node that comes later gets a higher rank, so that its
/// workers join the running job. Throws UsageError, or std::runtime_error after the join timeout.
void meet_other_nodes(RunArguments& arguments, const Options& options, bool is_host);

}  // namespace regroup::tools
