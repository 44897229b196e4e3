// How a job makes sure of its checkpoint folder, before it has anything to lose.

#include <fmt/core.h>

#include "recovery/state/checkpointer.hpp"
#include "src/base/log.hpp"
#include "src/base/units.hpp"
#include "src/checkpoint/files.hpp"

namespace regroup {
namespace {

/// Each looks at the folder a few times a second, so a large job leaves it to some.
constexpr int most_keepers = 8;

/// What `work` returns, or how the file system has failed it.
std::string problem_of(const std::function<std::string()>& work) {
  try {
    return work();
  } catch (const std::system_error& error) {
    return error.what();
  }
}

void end_on_any(const std::string& problem, const Group& world) {
  Rank witness = problem.empty() ? world.size() : world.rank();
  world.all_reduce({&witness, 1}, ReduceOp::min);
  if (witness == world.size()) return;
  throw Terminated(Terminated::Reason::mismatch, world.broadcast_bytes(problem, witness));
}

}  // namespace

void Checkpointer::take_folder(MemberId member, bool tries, const Group& world) {
  checkpoint::Claim& claim = claim_.value();
  const std::string name = quote(folder().string());
  const auto acquire = [&]() -> std::string {
    try {
      const std::optional<std::string> holder = claim.acquire();
      if (!holder) return "";
      return fmt::format("another job is using the checkpoint folder {}: {}", name, *holder);
    } catch (const std::system_error& error) {
      // It has no links, or no room. If it cannot be written at all, that shows below.
      log::warning("nothing keeps a second job out of {}: {}", name, error.what());
      return "";
    }
  };
  const auto write_probe = [&] {
    checkpoint::make_folder(claim.probe(member).parent_path());
    checkpoint::PendingFile(claim.probe(member)).rename();
    return std::string();
  };
  std::string problem = world.rank() == 0 ? acquire() : "";
  if (!tries) return end_on_any(problem, world);

  if (const std::string failure = problem_of(write_probe); problem.empty() && !failure.empty()) {
    problem = fmt::format("rank {} cannot write and rename files in the checkpoint folder: {}",
                          world.rank(), failure);
  }
  std::vector<std::int64_t> members(world.size());
  world.all_gather(std::array{static_cast<std::int64_t>(member)}, members);
  const Rank next = (world.rank() + 1) % world.size();
  std::error_code error;
  const bool sees_next = exists(claim.probe(static_cast<MemberId>(members[next])), error);
  world.barrier();
  std::filesystem::remove(claim.probe(member), error);
  end_on_any(problem, world);
  end_on_any(sees_next ? ""
                       : fmt::format("the checkpoint folder {} is not shared: rank {} does not see "
                                     "what rank {} has written there",
                                     name, world.rank(), next),
             world);
}

void Checkpointer::keep_folder(int index, Generation generation) {
  keeps_claim_ = claim_ && index < most_keepers;
  if (claim_) claim_->keep(keeps_claim_ ? std::optional(index) : std::nullopt, generation);
}

void Checkpointer::leave_folder(bool job_is_over) {
  if (!claim_ || !std::exchange(keeps_claim_, false)) return;
  job_is_over ? claim_->release() : claim_->keep(std::nullopt, 0);
}

bool Checkpointer::is_taken() const try {
  return claim_ && claim_->is_lost();
} catch (const std::system_error&) {
  return false;
}

bool Checkpointer::is_kept_by_others(Generation generation, Duration patience) try {
  leave_folder(false);
  return claim_ && claim_->is_kept_after(generation, patience);
} catch (const std::system_error&) {
  return false;
}

}  // namespace regroup
