#pragma once

#include <algorithm>
#include <future>
#include <list>
#include <mutex>
#include <optional>
#include <string>

#include "recovery/control/service.hpp"
#include "regroup/options.hpp"

namespace regroup::tools {

/// A launcher's dealings with the coordinator, whether it runs that itself or not. Nothing blocks
/// but the destructor, which gives commands that are under way their bounded time.
class CoordinatorHandle {
 public:
  /// Empty if the coordinator could not be reached.
  using Reply = std::future<std::optional<protocol::Answer>>;

  /// Runs the coordinator at `listen`, if that is given.
  CoordinatorHandle(Options options, const std::optional<Address>& listen);

  /// Where the coordinator was last known to be. With etcd, empty until a worker has said.
  const std::string& address() const noexcept { return options_.coordinator; }
  void follow(const std::string& address);

  /// For send_command(). Any thread.
  Options located() const;

  /// Null unless this launcher runs it.
  Service* service() noexcept { return service_ ? &*service_ : nullptr; }

  Reply ask(protocol::Command command) const;
  void send(protocol::Command command) { in_flight_.push_back(ask(std::move(command))); }

 private:
  mutable std::mutex mutex_;
  Options options_;
  std::optional<Service> service_;
  std::list<Reply> in_flight_;
};

/// Finds out, without blocking, whether the job is training without a stopped worker. A launcher
/// has one for each slot, so a query can outlive the worker that it was about. One thread.
class EvictionCheck {
 public:
  /// Calls `ask` for the job's status, unless a query is under way. Returns nothing until the
  /// answer has come, and then whether the answer proves that the job has dropped `member`.
  std::optional<bool> poll(MemberId member, auto ask) {
    if (!reply_.valid()) {
      reply_ = ask();
      asked_about_ = member;
    }
    if (reply_.wait_for(Duration::zero()) != std::future_status::ready) return std::nullopt;
    const std::optional<protocol::Answer> answer = reply_.get();
    // An answer to a query about the slot's previous worker may date from before `member` joined.
    // That it does not list `member` then proves nothing.
    if (!answer || !answer->granted || asked_about_ != member) return false;
    const trace::Status status = trace::parse_status(answer->text);
    return status.state == "training" &&
           std::ranges::count(status.members, member, &trace::Status::Member::member) == 0;
  }

 private:
  CoordinatorHandle::Reply reply_;
  MemberId asked_about_ = MemberId::none;
};

}  // namespace regroup::tools
