#include "recovery/state/host_folders.hpp"

#include "src/base/log.hpp"

namespace regroup {

HostFolders::HostFolders(const checkpoint::Store& store, int keep, Group copies,
                         std::function<void(const checkpoint::Id&)> writing)
    : copier_(std::make_shared<PartCopier>(std::move(copies))),
      writer_(
          store,
          [copier = copier_, store, keep](const checkpoint::Part& part, bool is_written) {
            if (copier->copy(store, part.id, is_written && !part.arrays.empty())) {
              finalize_own_folder(store, part.id, part.mesh, keep);
            }
          },
          std::move(writing)) {}

void HostFolders::save(const StateHolder& holder, protocol::Position position, Duration timeout,
                       const Group& world) {
  const checkpoint::Id id = id_of(holder.view, position);
  std::int32_t is_idle = writer_.drain(timeout);
  world.all_reduce({&is_idle, 1}, ReduceOp::min);
  if (is_idle == 0) {
    if (world.rank() != 0) return;
    return log::warning("skipping the checkpoint of {}: the one before is still being written",
                        to_string(id));
  }
  if (world.size() > 1) copier_->prepare(holder.view, holder.member);
  submit_share_or_nothing(writer_, holder, position);
}

void finalize_own_folder(const checkpoint::Store& store, const checkpoint::Id& id,
                         const std::string& mesh, int keep) noexcept try {
  store.finalize_partial(id, mesh, keep);
} catch (const std::exception& error) {
  log::warning("cannot finalize {}: {}", to_string(id), error.what());
}

}  // namespace regroup
