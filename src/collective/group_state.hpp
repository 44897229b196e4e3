#pragma once

#include <string>
#include <vector>

#include "src/collective/backend.hpp"
#include "src/collective/host/engine.hpp"

namespace regroup::detail {

/// The state that all Group handles of one group share: its name, its ranks in this generation, and
/// the back ends that run its operations. Any thread; the engine's lock guards whatever can change.
class GroupState {
 public:
  /// `device` is null for a side channel, whose buffers are always on the host.
  GroupState(std::shared_ptr<collective::Engine> engine, int index, std::string name,
             std::shared_ptr<collective::Backend> host,
             std::shared_ptr<collective::Backend> device = nullptr)
      : timeout(engine->settings().op_timeout),
        engine_(std::move(engine)),
        host_(std::move(host)),
        device_(std::move(device)),
        index_(index),
        name_(std::move(name)) {}

  collective::Engine& engine() const noexcept { return *engine_; }
  int index() const noexcept { return index_; }
  const std::string& name() const noexcept { return name_; }

  /// The back end that runs `operation`, which depends only on where its buffers lie.
  collective::Backend& backend_for(const Operation& operation) const noexcept {
    return operation.input.on_device() || operation.output.on_device() ? *device_ : *host_;
  }

  /// Runs a single operation: see Backend::run(). The caller must not hold the engine's lock.
  void run(const Operation& operation, collective::Form form = collective::Form::plain) {
    const bool is_logged = engine_->exchanges().is_open();
    if (is_logged) log(operation, true);
    backend_for(operation).run(*this, operation, form);
    if (is_logged) log(operation, false);
  }

  /// Adds to the ExchangeLog what `operation` is about to send, or else what it has received. The
  /// caller must not hold the engine's lock.
  void log(const Operation& operation, bool is_sent) const;

  // The rest needs the engine's lock.

  /// Sets the group's ranks. `ranks` and `self` (this member) are roster indices.
  void assign(std::vector<Rank> ranks, int self);

  const std::vector<Rank>& ranks() const noexcept { return ranks_; }
  int size() const noexcept { return static_cast<int>(ranks_.size()); }

  /// This member's rank in the group, or -1 if it is not in the group.
  Rank rank() const noexcept { return rank_; }

  /// A hash of ranks(). Peers compare it to detect that they have declared the group differently.
  std::uint32_t membership() const noexcept { return membership_; }

  /// Throws unless `operation` is valid and may start now. Returns it without the buffers that this
  /// rank does not use.
  Operation admit(const Operation& operation) const;

  /// admit() for an operation outside a batch, which may not be a message to this rank itself.
  Operation admit_single(const Operation& operation) const;

  /// The channel in which an admitted operation is ordered. The group's collectives share one.
  /// Messages have one for each pair and direction, so that none waits behind an unrelated one.
  transport::ChannelKey channel_of(const Operation& operation) const noexcept;

  /// The task queue in which an admitted operation on the host runs.
  collective::TaskQueue& queue_for(const Operation& operation) {
    const bool is_cached =
        collective_queue_ != nullptr && !collective::is_point_to_point(operation.kind);
    collective::TaskQueue& queue = is_cached ? *collective_queue_ : find_queue(operation);
    queue.set_timeout(timeout);
    return queue;
  }

  DeviceTuning tuning;
  std::atomic<Duration> timeout;  ///< Of each operation. It needs no lock.

 private:
  collective::TaskQueue& find_queue(const Operation& operation);

  const std::shared_ptr<collective::Engine> engine_;
  const std::shared_ptr<collective::Backend> host_;
  const std::shared_ptr<collective::Backend> device_;
  const int index_;
  const std::string name_;

  std::vector<Rank> ranks_;
  Rank rank_ = -1;
  std::uint32_t membership_ = 0;
  /// The queue of the group's collectives, which saves a look-up in every operation.
  collective::TaskQueue* collective_queue_ = nullptr;
};

}  // namespace regroup::detail
