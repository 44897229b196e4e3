#include "src/collective/nccl/mismatch_checker.hpp"

#include <fmt/core.h>

#include <utility>

#include "src/collective/group_state.hpp"

namespace regroup::collective {
namespace {

Buffer bytes_of(Signature& signature) { return {&signature, sizeof signature, DataType::uint8}; }

}  // namespace

void MismatchChecker::add(Claim claim) {
  const std::lock_guard lock(noted_mutex_);
  noted_.push_back(std::move(claim));
}

bool MismatchChecker::advance() {
  const std::lock_guard lock(open_mutex_);
  std::vector<Claim> fresh;
  {
    const std::lock_guard noted_lock(noted_mutex_);
    fresh.swap(noted_);
  }
  for (Claim& claim : fresh) start(open_.emplace_back(Open{std::move(claim)}));
  for (auto open = open_.begin(); open != open_.end();) {
    open = settle(*open) ? open_.erase(open) : std::next(open);
  }
  return open_.empty();
}

bool MismatchChecker::idle() const {
  const std::scoped_lock lock(open_mutex_, noted_mutex_);
  return open_.empty() && noted_.empty();
}

void MismatchChecker::clear() {
  const std::scoped_lock lock(open_mutex_, noted_mutex_);
  noted_.clear();
  open_.clear();
}

void MismatchChecker::start(Open& open) {
  Claim& claim = open.claim;
  Batch batch(claim.channel);
  open.work = claim.outgoing ? batch.send(bytes_of(claim.signature), claim.peer).start()
                             : batch.recv(bytes_of(open.heard), claim.peer).start();
}

bool MismatchChecker::settle(Open& open) {
  if (!open.work.done()) return false;
  open.work.wait();
  const Claim& claim = open.claim;
  if (claim.outgoing || open.heard == claim.signature) return true;
  const bool looks_alike = to_string(claim.signature) == to_string(open.heard);
  throw Disagreement(fmt::format(
      "ranks disagree on an operation of group {}: rank {} has {}, but rank {} has {}{}",
      claim.channel->name(), claim.self, to_string(claim.signature), claim.peer,
      to_string(open.heard),
      looks_alike ? " in another batch, or with another REGROUP_ORDERED_REDUCTIONS" : ""));
}

}  // namespace regroup::collective
