#pragma once

#include <fmt/core.h>

#include <map>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "recovery/protocol/messages.hpp"
#include "src/trace/events.hpp"

namespace regroup::protocol {

/// The evidence for a death that the kernel has reported.
inline constexpr const char* process_ended = "its process ended";

/// The outbox of a coordinator or a failover: what its driver must do, in the order of the fields.
struct Effects {
  struct LogLine {
    bool is_warning = false;
    std::string text;
  };

  std::vector<trace::Event> events;  ///< To be written to the journal.
  /// Excluded members that may still be running. The driver kills those that are on its own
  /// machine, and then calls lose() for each one that it has killed.
  std::vector<Peer> kills;
  /// A message that is addressed to MemberId::none goes to all of `initial_members`, because the
  /// first view is too large to copy for every recipient.
  std::vector<std::pair<MemberId, CoordinatorMessage>> messages;
  std::vector<MemberId> initial_members;
  /// Control endpoints to probe. The driver calls lose() if its own machine refuses the connection,
  /// and note_refusal() if another machine does.
  std::map<MemberId, std::string> probes;
  /// To be written to the lease store. The driver calls commit_epoch() once the store has taken the
  /// record, and destroys the coordinator if the store names a later term.
  std::optional<EpochRecord> proposal;
  std::vector<LogLine> log;

  void send(MemberId to, CoordinatorMessage message) {
    messages.emplace_back(to, std::move(message));
  }

  template <class... Args>
  void info(fmt::format_string<Args...> format, Args&&... args) {
    log.push_back({false, fmt::format(format, std::forward<Args>(args)...)});
  }

  template <class... Args>
  void warn(fmt::format_string<Args...> format, Args&&... args) {
    log.push_back({true, fmt::format(format, std::forward<Args>(args)...)});
  }

  /// Writes the end of the job to the log and the journal.
  void record_end(const End& end) {
    if (end.restart) {
      log.push_back({false, end.message});
    } else if (end.reason != End::Reason::finished) {
      log.push_back({end.reason != End::Reason::stopped, "the job ends: " + end.message});
    }
    events.emplace_back(trace::Ended::of(end.reason, end.message));
  }
};

/// The answer to the first message on a connection: the id under which the caller is now a member,
/// or the one reply that it gets before the connection is closed.
using Admission = std::variant<MemberId, CoordinatorMessage>;

}  // namespace regroup::protocol
