#include "src/collective/nccl/link_test.hpp"

#include <algorithm>
#include <array>

#include "src/device/backoff.hpp"
#include "src/device/memory.hpp"

namespace regroup::collective {

LinkTest::LinkTest(DeviceEngine& engine, Group host, const std::set<Rank>& partners)
    : engine_(engine), host_(std::move(host)) {
  for (const Rank peer : partners) links_.push_back({peer});
}

void LinkTest::run() {
  connect();
  const CommContext::Settings& settings = engine_.settings();
  const Duration limit = std::min(settings.abort_timeout, settings.op_timeout / 2);
  const auto is_open = [](const Link& link) { return link.stage < Link::Stage::passed; };
  for (const device::Backoff backoff;
       std::ranges::any_of(links_, is_open) && backoff.elapsed() < limit; backoff.pause()) {
    for (Link& link : links_) try {
        if (is_open(link)) advance(link);
      } catch (const device::NcclError&) {
        link.stage = Link::Stage::failed;
      }
    engine_.check_running();
  }
}

void LinkTest::connect() {
  Batch ids = host_.batch();
  for (Link& link : links_) {
    const CudaStream stream = engine_.stream_for({CommunicatorKey::link_test, link.peer});
    const std::array<std::int32_t, 2> words{self_, -1};
    link.memory = device::allocate_cuda(sizeof words, stream);
    link.words = Buffer(link.memory.get(), words.size(), DataType::int32).on(stream);
    device::copy(words, link.words);
    if (self_ < link.peer) link.id = device::Communicator::fresh_id();
    self_ < link.peer ? ids.send(link.id, link.peer) : ids.recv(link.id, link.peer);
  }
  ids.run();
  for (Link& link : links_) try {
      link.communicator = engine_.make_communicator({CommunicatorKey::link_test, link.peer});
      link.communicator->connect(link.id, 2, self_ < link.peer ? 0 : 1);
    } catch (const device::NcclError&) {
      link.stage = Link::Stage::failed;
    }
}

void LinkTest::advance(Link& link) const {
  if (!link.communicator->ready()) return;
  const CudaStream stream = link.words.stream();
  if (link.stage == Link::Stage::connecting) {
    const Rank other = self_ < link.peer ? 1 : 0;
    const std::array calls{Operation{Kind::send, link.words.slice(0, 1), {}, {}, other},
                           Operation{Kind::recv, {}, link.words.slice(1, 1), {}, other}};
    link.communicator->issue(calls, stream);
    link.stage = Link::Stage::launching;
  } else if (link.stage == Link::Stage::launching) {
    link.event.emplace(stream);
    link.stage = Link::Stage::running;
  } else if (link.event.value().has_happened()) {
    std::int32_t received = -1;
    device::copy(link.words.slice(1, 1), {&received, 1});
    link.stage = received == link.peer ? Link::Stage::passed : Link::Stage::failed;
  }
}

std::vector<Rank> LinkTest::failed() const {
  std::vector<Rank> peers;
  for (const Link& link : links_) {
    if (link.stage != Link::Stage::passed) peers.push_back(link.peer);
  }
  return peers;
}

}  // namespace regroup::collective
