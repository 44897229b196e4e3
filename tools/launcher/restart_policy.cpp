#include "tools/launcher/restart_policy.hpp"

#include <algorithm>

#include "recovery/control/leader_elector.hpp"
#include "src/base/log.hpp"
#include "src/base/units.hpp"

namespace regroup::tools {

using namespace std::chrono_literals;

constexpr Duration first_back_off = 100ms;
constexpr Duration longest_back_off = 5s;

RestartPolicy::Request RestartPolicy::request(std::string death, bool was_evicted) {
  Request request{std::move(death), Clock::now(), was_evicted && !arguments_.is_only_node()};
  // A node that is cut off loses all of its workers at once, and that costs the job one restart.
  if (request.is_cut_off && cut_off_at_ &&
      (!may_rejoin_ || request.since < *cut_off_at_ + job_.latest.heartbeat_timeout)) {
    request.is_shared = true;
  } else if (!may_restart()) {
    request.is_granted = false;
  } else if (arguments_.is_only_node()) {
    --restarts_left_;
    request.is_granted = true;
  } else if (request.is_cut_off) {
    cut_off_at_ = request.since;
    may_rejoin_.reset();
  }
  return request;
}

void RestartPolicy::poll(Request& request, bool has_members) {
  const auto verdict = request.is_shared ? may_rejoin_ : ask_coordinator(request, has_members);
  if (!verdict) return;
  if (request.is_cut_off) may_rejoin_ = verdict;
  request.is_granted = *verdict && can_use_workers();
  if (*request.is_granted && !request.is_shared) --restarts_left_;
}

/// Returns the verdict, or nothing while an answer may still come.
std::optional<bool> RestartPolicy::ask_coordinator(Request& request, bool has_members) const {
  if (!request.reply.valid()) {
    if (Clock::now() < request.ask_at) return std::nullopt;
    using Verb = protocol::Command::Verb;
    request.reply = coordinator_.ask({.verb = Verb::restart, .rank = arguments_.max_restarts});
  }
  if (request.reply.wait_for(0s) != std::future_status::ready) return std::nullopt;
  const std::optional<protocol::Answer> answer = request.reply.get();
  if (answer && !answer->is_premature) return answer->granted && may_restart();
  // Until one of its workers has joined the job, the node counts restarts by itself.
  if (!job_.latest.joined || !may_restart()) return may_restart();
  // A failover may be under way. Asking again makes sense if a living worker or the lease store
  // can name the new coordinator.
  const bool has_lease_store = !options_.rendezvous.empty() || may_use_folder_store(options_);
  Duration timeout = has_lease_store || has_members ? 3 * job_.latest.heartbeat_timeout + 5s : 0s;
  if (answer || (has_lease_store && request.is_cut_off)) timeout = options_.join_timeout;
  request.ask_at = Clock::now() + first_back_off;
  return Clock::now() < request.since + timeout ? std::nullopt : std::optional(false);
}

Duration RestartPolicy::announce(const Request& request, int early_deaths) const {
  const int factor = early_deaths == 0 ? 0 : 1 << std::min(early_deaths - 1, 8);
  const Duration delay = std::min(longest_back_off, first_back_off * factor);
  log::info("{}; starting another{}{}", request.death,
            early_deaths == 0 ? "" : " in " + format_duration(delay),
            arguments_.is_only_node() ? fmt::format(" ({} restarts left)", restarts_left_) : "");
  return delay;
}

}  // namespace regroup::tools
