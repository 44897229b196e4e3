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

/// A launcher's access to the coordinator, which may run in this process or elsewhere. Each command
/// runs on a short-lived thread of its own, so only the destructor blocks: it waits for commands
/// under way, which have timeouts. It is for the launcher's thread, except where a method says
/// otherwise.
class CoordinatorHandle {
 public:
  /// Empty if the coordinator could not be reached.
  using Reply = std::future<std::optional<protocol::Answer>>;

  /// `service` is the coordinator, if that runs in this process.
  CoordinatorHandle(Options options, std::unique_ptr<Service> service);

  /// The coordinator's last known address. With etcd, it is empty until a worker has reported it.
  const std::string& address() const noexcept { return options_.coordinator; }
  void follow(const std::string& address);

  /// The options that send_command() needs to reach the coordinator. Any thread.
  Options located() const;

  /// Null unless the coordinator runs in this process.
  Service* service() noexcept { return service_.get(); }

  Reply ask(protocol::Command command) const;
  /// Sends a command whose answer does not matter.
  void send(protocol::Command command) { in_flight_.push_back(ask(std::move(command))); }

 private:
  /// Guards the address in `options_`, which follow() writes while the metrics threads read it.
  mutable std::mutex mutex_;
  Options options_;
  std::unique_ptr<Service> service_;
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
