#pragma once

#include <list>
#include <set>
#include <vector>

#include "src/collective/nccl/device_engine.hpp"

namespace regroup::collective {

/// Exchanges a word with each of some partners over NCCL, on a new communicator for each. NCCL's
/// errors name no peer, and its links are seldom those that the host's probes test. One thread.
///
/// The communicators have the key CommunicatorKey::link_test. Discard them before this is
/// destroyed.
class LinkTest {
 public:
  /// `partners` are ranks of `host`, which carries the ids. Each must test this member too.
  LinkTest(DeviceEngine& engine, Group host, const std::set<Rank>& partners);

  /// For the `enqueue` of DeviceEngine::run(). It takes up to the abort timeout.
  void run();

  /// The partners with which the exchange has failed, given a wrong word, or not ended.
  std::vector<Rank> failed() const;

 private:
  struct Link {
    enum class Stage : std::uint8_t { connecting, launching, running, passed, failed };

    Rank peer = 0;
    device::Communicator::Id id = {};
    std::shared_ptr<device::Communicator> communicator = {};
    std::shared_ptr<void> memory = {};
    Buffer words = {};  // The one to send, and the one received.
    std::optional<device::Event> event = {};
    Stage stage = Stage::connecting;
  };

  void connect();
  void advance(Link& link) const;

  DeviceEngine& engine_;
  const Group host_;
  const Rank self_ = host_.rank();
  std::list<Link> links_;
};

}  // namespace regroup::collective
