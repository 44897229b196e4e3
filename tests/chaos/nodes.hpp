#pragma once

#include <gtest/gtest.h>

#include <csignal>
#include <map>

#include "tests/chaos/scenario.hpp"

namespace regroup::chaos {

/// A scenario with a launcher for each node. The config's `flags` go to all launchers.
class Nodes : public Scenario {
 public:
  /// `workers` are those of one node, and `nnodes` is N or MIN:MAX.
  Nodes(std::string nnodes, Config first)
      : Scenario(std::move(first)), nnodes_(std::move(nnodes)) {}

  Process& launch_node(int node, const Words& prefix = {}) {
    Process& process =
        start(prefix +
              Words{program("regroup"), "run", "--nnodes", nnodes_, "--node-rank",
                    std::to_string(node), "--nproc-per-node", std::to_string(config.workers),
                    "--max-restarts", std::to_string(config.restarts), "--run-dir", "run"} +
              config.flags + Words{"--"} + config.program + config.extra_args);
    nodes_[node] = &process;
    return process;
  }

  Process& operator[](int node) { return *nodes_.at(node); }

  /// Kills the node's launcher and all of its workers, as if at one instant.
  void crash(int node) {
    const std::vector<pid_t> pids = (*this)[node].session();
    ASSERT_FALSE(pids.empty());
    for (const int number : {SIGSTOP, SIGKILL}) {
      for (const pid_t pid : pids) ::kill(pid, number);
    }
  }

  void expect_exits(const std::vector<int>& nodes, int status) {
    for (const int node : nodes) {
      EXPECT_EQ((*this)[node].wait(), status) << "on node " << node;
      EXPECT_EQ((*this)[node].session(), std::vector<pid_t>{}) << "on node " << node;
    }
  }

  /// Lets the job end, and expects that those nodes take it to the bits of a run with no fault.
  void expect_success_on(const std::vector<int>& nodes) {
    finish();
    expect_exits(nodes, 0);
    expect_injections_fired();
    expect_sound_history();
    expect_reference_result();
  }

 private:
  std::string nnodes_;
  std::map<int, Process*> nodes_;
};

}  // namespace regroup::chaos
