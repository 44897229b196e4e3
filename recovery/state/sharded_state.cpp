#include <algorithm>

#include "recovery/state/state_entry.hpp"
#include "src/base/check.hpp"

namespace regroup {
namespace {

using protocol::Range;

ReplicaRange& piece_of(StateEntry& entry, std::size_t copy) {
  ReplicaRange* piece = copy < entry.copies.size() ? entry.held(copy) : nullptr;
  require(piece != nullptr, "this member holds no copy {} of state '{}'", copy,
          entry.declaration.name);
  return *piece;
}

std::uint64_t length_of_runs(std::span<ReplicaRange* const> pieces, std::size_t asked) {
  if (!pieces.front()->on_device()) {
    return std::max<std::uint64_t>(Workspace::host_run,
                                   asked / ReplicaRange::block * ReplicaRange::block);
  }
  return std::ranges::any_of(pieces, &ReplicaRange::lodged) ? Workspace::device_run
                                                            : protocol::max_state_count;
}

}  // namespace

ShardedState::ShardedState(std::shared_ptr<StateEntry> entry) noexcept : entry_(std::move(entry)) {}

std::span<const Shard> ShardedState::shards() const noexcept { return entry_->shards; }
std::span<const Copy> ShardedState::copies() const noexcept { return entry_->copies; }

void ShardedState::update(std::span<const ShardedState> states, std::size_t copy,
                          const Kernel& kernel, std::size_t run_length) {
  require(!states.empty() && kernel, "update() needs a state and a kernel");
  std::vector<ReplicaRange*> pieces;
  for (const ShardedState& state : states) {
    require(state.entry_->updating, "state '{}' can only be changed in a step's update",
            state.entry_->declaration.name);
    pieces.push_back(&piece_of(*state.entry_, copy));
    require(pieces.back()->range() == pieces.front()->range(),
            "state '{}' is not laid out like '{}'", state.entry_->declaration.name,
            states.front().entry_->declaration.name);
  }

  const Range all = pieces.front()->range();
  const std::uint64_t length = length_of_runs(pieces, run_length);
  // A lodged piece is put together in a workspace, and taken apart again.
  std::vector<std::optional<Workspace>> workspaces(pieces.size());
  for (std::size_t i = 0; i < pieces.size(); ++i) {
    if (pieces[i]->lodged()) workspaces[i].emplace(pieces[i]->outline(all), length);
  }
  Range run{all.begin, all.begin};
  const auto values_of = [&](std::size_t i, Range range) {
    if (!workspaces[i]) return pieces[i]->slice(range);
    return workspaces[i]->first(run.size()).slice(range.begin - run.begin, range.size());
  };
  std::vector<Buffer> values(pieces.size());
  const auto rewrite = [&](Range range) {
    for (std::size_t i = 0; i < pieces.size(); ++i) values[i] = values_of(i, range);
    kernel(range.begin, values);
    for (std::size_t i = 0; i < pieces.size(); ++i) {
      pieces[i]->seal(range, values[i]);
      if (workspaces[i]) pieces[i]->write(range, values[i]);
    }
  };
  while (run.end < all.end) {
    run = next_run(run, all, length);
    bool intact = true;
    for (std::size_t i = 0; i < pieces.size(); ++i) {
      if (workspaces[i]) pieces[i]->read(run, values_of(i, run));
      intact = pieces[i]->verify(run, values_of(i, run)) && intact;
    }
    if (intact) {
      rewrite(run);
      continue;
    }
    // A block that is bad in one state cannot be computed in any.
    std::vector<Range> holes;
    for (const ReplicaRange* piece : pieces)
      std::ranges::copy(piece->bad(run), std::back_inserter(holes));
    for (ReplicaRange* piece : pieces) {
      for (const Range hole : holes) piece->withdraw(hole);
    }
    for (const Range rest : protocol::subtract(run, holes)) rewrite(rest);
  }
}

void ShardedState::verify(std::size_t copy) const {
  if (!piece_of(*entry_, copy).verify() && entry_->raise_damage) entry_->raise_damage();
}

void ShardedState::read(std::size_t copy, std::size_t offset, Buffer values) const {
  const ReplicaRange& piece = piece_of(*entry_, copy);
  const protocol::StateDeclaration& state = entry_->declaration;
  if (values.count() == 0) return;
  require(values.data() != nullptr && values.type() == state.type,
          "state '{}' must be read into {} memory", state.name, to_string(state.type));
  const Range held = piece.range();
  require(offset >= held.begin && offset <= held.end && values.count() <= held.end - offset,
          "copy {} of state '{}' holds [{}, {}), not {} elements from {} on", copy, state.name,
          held.begin, held.end, values.count(), offset);
  piece.read({offset, offset + values.count()}, values);
}

}  // namespace regroup
