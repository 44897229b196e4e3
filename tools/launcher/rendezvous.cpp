#include "tools/launcher/rendezvous.hpp"

#include <algorithm>
#include <thread>

#include "recovery/control/client.hpp"
#include "src/base/check.hpp"
#include "src/base/log.hpp"
#include "src/base/units.hpp"

namespace regroup::tools {
namespace {

using namespace std::chrono_literals;

/// One node's part in the rendezvous. A request whose answer is lost is sent again, so none of them
/// minds being applied twice.
class Rendezvous {
 public:
  Rendezvous(const RunArguments& arguments, const Options& options)
      : arguments_(arguments), options_(options) {}

  /// Throws UsageError if another node has given other flags.
  void compare_flags() {
    const std::string own = fmt::format("--rdzv-id {} --nnodes {}:{} --nproc-per-node {}",
                                        quote(arguments_.torchrun.rdzv_id), arguments_.min_nodes,
                                        arguments_.max_nodes, arguments_.workers);
    const std::string first = ask(StoreOp::compare_set, "flags", own);
    require(first == own, "the job at {} has {}, but this node has {}", options_.coordinator, first,
            own);
  }

  /// Returns this node's place among those that do not host the coordinator, from 1.
  int arrive() {
    const std::string token = random_key();
    const std::vector<std::string> tokens = distinct(ask(StoreOp::append, "nodes", token + ' '));
    return static_cast<int>(std::ranges::find(tokens, token) - tokens.begin()) + 1;
  }

  void close() {
    std::optional<Clock::time_point> last_call;
    while (true) {
      const int nodes = 1 + static_cast<int>(distinct(ask(StoreOp::get, "nodes")).size());
      if (nodes >= arguments_.min_nodes && !last_call) {
        last_call = std::min(Clock::now() + arguments_.torchrun.last_call_timeout, deadline_ - 1s);
      }
      if (nodes >= arguments_.max_nodes || (last_call && Clock::now() >= *last_call)) {
        ask(StoreOp::set, "size", std::to_string(std::min(nodes, arguments_.max_nodes)));
        return;
      }
      pause(fmt::format("{} of {} nodes have come", nodes,
                        last_call ? arguments_.max_nodes : arguments_.min_nodes));
    }
  }

  int await_size() {
    std::string size;
    while ((size = ask(StoreOp::get, "size")).empty()) pause("not all nodes have come");
    return static_cast<int>(parse_integer(size, 1, max_ranks));
  }

 private:
  using Clock = std::chrono::steady_clock;

  static std::vector<std::string> distinct(std::string_view list) {
    std::vector<std::string> tokens;
    for (const std::string_view token : split(list, ' ')) {
      if (std::ranges::count(tokens, token) == 0) tokens.emplace_back(token);
    }
    return tokens;
  }

  std::string ask(StoreOp op, const std::string& key, const std::string& value = {}) {
    const protocol::Command command{.verb = protocol::Command::Verb::store,
                                    .request = {op, "regroup/rendezvous/" + key, value}};
    while (true) {
      protocol::Answer answer;
      try {
        answer = send_command(options_, command);
      } catch (const std::runtime_error& error) {
        answer = {false, error.what()};
      }
      if (answer.granted) return answer.text;
      pause(answer.text);
    }
  }

  void pause(const std::string& why) {
    const Clock::time_point now = Clock::now();
    if (now >= deadline_) {
      throw std::runtime_error(fmt::format("the rendezvous has timed out after {}: {}",
                                           format_duration(options_.join_timeout), why));
    }
    if (now >= next_notice_) {
      log::info("waiting for the rendezvous: {}", why);
      next_notice_ = now + 1min;
    }
    // Every request is a new connection, so large jobs ask less often.
    std::this_thread::sleep_for(50ms + 2ms * arguments_.min_nodes);
  }

  const RunArguments& arguments_;
  const Options& options_;
  const Clock::time_point deadline_ = Clock::now() + options_.join_timeout;
  Clock::time_point next_notice_ = Clock::now() + 5s;
};

}  // namespace

void meet_other_nodes(RunArguments& arguments, const Options& options, bool is_host) {
  Rendezvous rendezvous(arguments, options);
  rendezvous.compare_flags();
  const int place = is_host ? 0 : rendezvous.arrive();
  if (is_host) rendezvous.close();
  arguments.min_nodes = rendezvous.await_size();
  arguments.node_rank =
      std::min(place, std::max(arguments.min_nodes, max_ranks / arguments.workers - 1));
}

}  // namespace regroup::tools
