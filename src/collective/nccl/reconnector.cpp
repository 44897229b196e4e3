#include "src/collective/nccl/reconnector.hpp"

#include <algorithm>
#include <set>

#include "src/base/codec.hpp"
#include "src/collective/nccl/link_test.hpp"
#include "src/device/memory.hpp"

namespace regroup::collective {
namespace {

struct ReportFormat {
  static constexpr int version = 1;
  static constexpr const char* other_version = "a peer runs another version of Regroup";
  static constexpr std::size_t max_bytes = Group::max_string_bytes;
};

/// The ranks next to `self`, which tend to share its machine, and two from the far side of the job.
std::set<Rank> partners_of(Rank self, int size) {
  std::set<Rank> partners;
  for (const int distance : {1, (size - 1) / 2}) {
    partners.insert({(self + distance) % size, (self + size - distance) % size});
  }
  partners.erase(self);
  return partners;
}

}  // namespace

Reconnector::Reconnector(Context context) : context_(std::move(context)) {
  const std::string sent = codec::encode<ReportFormat>(make_report());
  for (const std::string& text : context_.repair_group->on_host().all_gather_bytes(sent)) {
    reports_.push_back(codec::decode<ReportFormat, Report>(text));
  }
  check_versions();
  keeps_ = std::all_of(reports_.begin(), reports_.begin() + context_.world,
                       [](const Report& report) { return report.has_kept; });
  keeps_ = keeps_ && self_ < context_.world;
  if (!keeps_) engine_.discard([](CommunicatorKey) { return true; });
}

Reconnector::Report Reconnector::make_report() const {
  Report report{.has_used_device = engine_.used(),
                .has_kept = engine_.take_kept() && context_.has_same_ranks,
                .uses = engine_.recent_uses()};
  for (const auto& [index, ranks] : context_.groups) report.groups.push_back(index);
  try {
    report.nccl_version = device::Communicator::version();
  } catch (const UsageError&) {
    return report;  // If the program needs NCCL, its first operation says what is wrong.
  }
  // A program that has yet to choose its device must not have one chosen for it.
  report.is_usable = device::runtime::ordinal() && !engine_.hung();
  return report;
}

/// NCCL refuses a communicator on all of its ranks if their versions differ.
void Reconnector::check_versions() {
  std::set<int> versions;
  for (const Report& report : reports_) {
    if (report.has_used_device) versions.insert(report.nccl_version);
  }
  for (Report& report : reports_) {
    const int version = report.nccl_version;
    if (versions.empty() || version == 0 || versions.contains(version)) continue;
    report.is_usable = false;
    if (&report != &own()) continue;
    throw Terminated(Terminated::Reason::refused,
                     fmt::format("the job refused this member: NCCL's version is {}, but {} in "
                                 "the job",
                                 version, *versions.begin()));
  }
}

std::vector<std::pair<Rank, Rank>> Reconnector::find_broken_links() {
  const Group host = context_.repair_group->on_host();
  std::set<Rank> partners = partners_of(self_, host.size());
  std::erase_if(partners, [&](Rank peer) { return !reaches(peer); });
  LinkTest test(engine_, host, partners);
  if (!partners.empty()) run("a test of links", [&] { test.run(); });

  // An abort could spoil a partner's test, so it comes only after all have their results.
  const std::vector<std::string> texts =
      host.all_gather_bytes(codec::encode<ReportFormat>(test.failed()));
  engine_.discard([](CommunicatorKey key) { return key.group == CommunicatorKey::link_test; });
  std::vector<std::pair<Rank, Rank>> broken;
  for (Rank rank = 0; rank < std::ssize(texts); ++rank) {
    for (const Rank peer : codec::decode<ReportFormat, std::vector<Rank>>(texts[rank])) {
      broken.emplace_back(rank, peer);
    }
  }
  return broken;
}

/// The communicators of this member that any member has used in its own group of the same index.
/// So a model copy that is all newcomers gets its communicators too. One that some rank cannot
/// build yet is left to its first use.
std::vector<CommunicatorKey> Reconnector::wanted() const {
  std::set<CommunicatorUse> uses;
  for (const Report& report : reports_) uses.insert(report.uses.begin(), report.uses.end());
  std::vector<CommunicatorKey> keys;
  for (const CommunicatorUse& use : uses) {
    const auto group = context_.groups.find(use.group);
    if (group == context_.groups.end() || use.group == context_.repair_group->index()) continue;
    const std::vector<Rank>& ranks = group->second;
    const auto can_build = [&](Rank rank) {
      return reaches(rank) && std::ranges::binary_search(reports_.at(rank).groups, use.group);
    };
    if (use.size == 0) {
      if (ranks.size() > 1 && std::ranges::all_of(ranks, can_build)) keys.push_back({use.group});
    } else if (use.size == std::ssize(ranks)) {
      const auto [low, high] = std::pair(ranks.at(use.low), ranks.at(use.high));
      if ((self_ != low && self_ != high) || !can_build(low) || !can_build(high)) continue;
      keys.push_back({use.group, self_ == low ? use.high : use.low});
    }
  }
  return keys;
}

void Reconnector::start(std::span<const Rank> repair_peers) {
  const std::vector<CommunicatorKey> keys = keeps_ ? std::vector<CommunicatorKey>() : wanted();
  is_building_ = !keys.empty() || !repair_peers.empty();
  if (!is_building_) return;
  device::release_cache();  // NCCL cannot take its buffers from a caching allocator.
  run("the building of communicators", [&] {
    std::list<DeviceGroup::Request> requests;
    for (const CommunicatorKey key : keys) context_.group(key.group)->request(key.peer, requests);
    for (const Rank peer : repair_peers) context_.repair_group->request(peer, requests);
    for (DeviceGroup::Request& request : requests) DeviceGroup::connect(engine_, request);
  });
}

void Reconnector::finish() {
  if (!is_building_) return;
  run("the building of communicators", [&] { engine_.await_all(); });
}

void Reconnector::discard_repair_group() {
  const int index = context_.repair_group->index();
  engine_.discard([index](CommunicatorKey key) { return key.group == index; });
}

/// Runs `work` as a launch, so that it has a deadline, and its errors are faults. Then drains.
void Reconnector::run(std::string_view operation, const std::function<void()>& work) const {
  const auto launch = context_.repair_group->new_launch(operation, {});
  engine_.prepare(*launch, [&] {
    device::Communicator::load();
    launch->stream = engine_.stream_for({context_.repair_group->index()});
  });
  engine_.run(launch, work);
  engine_.drain();
}

}  // namespace regroup::collective
