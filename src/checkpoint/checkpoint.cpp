#include "regroup/checkpoint.hpp"

#include "src/base/check.hpp"
#include "src/base/units.hpp"
#include "src/checkpoint/store.hpp"

namespace regroup {
namespace {

std::filesystem::path find_best(const std::filesystem::path& folder,
                                std::optional<std::int64_t> step) {
  const checkpoint::Store store(folder);
  if (store.is_one_checkpoint() && (!step || checkpoint::Reader(folder).id().step == step)) {
    return folder;
  }
  for (const checkpoint::Id& id : store.list()) {
    if (id.step == step.value_or(id.step) && store.is_complete(id)) return store.folder(id);
  }
  throw UsageError(fmt::format("there is no complete checkpoint{} in {}",
                               step ? fmt::format(" of step {}", *step) : "",
                               quote(folder.string())));
}

}  // namespace

Checkpoint::Checkpoint(const std::filesystem::path& folder, std::optional<std::int64_t> step)
    : reader_(std::make_shared<const checkpoint::Reader>(find_best(folder, step))) {}

Checkpoint::Checkpoint(std::shared_ptr<const checkpoint::Reader> reader) noexcept
    : reader_(std::move(reader)) {}

std::int64_t Checkpoint::step() const noexcept { return reader_->id().step; }

std::vector<Checkpoint::Array> Checkpoint::arrays() const {
  std::vector<Array> all;
  for (const checkpoint::Array& each : reader_->arrays()) {
    all.push_back({each.key, each.type, each.count});
  }
  return all;
}

void Checkpoint::read(const std::string& key, std::uint64_t offset, Buffer values) const {
  require(!values.on_device(), "a checkpoint is read into host memory");
  try {
    reader_->read(key, offset, values);
  } catch (...) {
    failure_ = std::current_exception();
    throw;
  }
}

void Checkpoint::rethrow_failure() const {
  if (failure_) std::rethrow_exception(failure_);
}

}  // namespace regroup
