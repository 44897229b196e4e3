#include "recovery/protocol/delta.hpp"

#include <unordered_map>

namespace regroup::protocol {
namespace {

using Run = ViewDelta::Run;

StableId stable_id_at(const View& view, int index) {
  return index < view.world() ? view.ranks[index].stable_id : StableId{};
}

}  // namespace

ViewDelta delta_between(const View* base, const View& view) {
  ViewDelta delta{.header = {view.run, view.generation, view.shape, {}, {}, view.term},
                  .world = view.world()};
  std::unordered_map<MemberId, int> indices;
  if (base != nullptr) {
    delta.base = base->stamp();
    indices.reserve(base->participants());
    for (int i = 0; i < base->participants(); ++i) indices.emplace(base->peer(i).member, i);
  }
  const auto source_of = [&](int index) {
    const auto found = indices.find(view.peer(index).member);
    if (base == nullptr || found == indices.end()) return Run::from_fresh;
    const bool has_same_id =
        index >= view.world() || stable_id_at(*base, found->second) == stable_id_at(view, index);
    return has_same_id && base->peer(found->second) == view.peer(index) ? found->second
                                                                        : Run::from_fresh;
  };

  int expected = Run::from_fresh;
  for (int index = 0; index < view.participants(); ++index) {
    const int source = source_of(index);
    if (delta.runs.empty() || source != expected) delta.runs.push_back({source});
    ++delta.runs.back().count;
    if (source == Run::from_fresh)
      delta.fresh.push_back({view.peer(index), stable_id_at(view, index)});
    expected = source == Run::from_fresh ? source : source + 1;
  }
  return delta;
}

std::optional<View> apply_delta(const View* base, const ViewDelta& delta) {
  if (delta.base && (base == nullptr || base->stamp() != *delta.base)) return std::nullopt;
  if (delta.header.participants() != 0 || delta.world < 1) return std::nullopt;
  View view = delta.header;
  const auto add = [&](const Peer& peer, const StableId& stable_id) {
    view.world() < delta.world ? view.ranks.push_back({peer, stable_id})
                               : view.donors.push_back(peer);
  };
  auto fresh = delta.fresh.begin();
  for (const auto [first, count] : delta.runs) {
    if (count < 0 || count > 2 * max_ranks - view.participants()) return std::nullopt;
    if (first == Run::from_fresh) {
      if (count > delta.fresh.end() - fresh) return std::nullopt;
      for (int i = 0; i < count; ++i, ++fresh) add(fresh->peer, fresh->stable_id);
    } else {
      if (!delta.base || first < 0 || count > base->participants() - first) return std::nullopt;
      for (int i = first; i < first + count; ++i) add(base->peer(i), stable_id_at(*base, i));
    }
  }
  return view.world() == delta.world ? std::optional(std::move(view)) : std::nullopt;
}

}  // namespace regroup::protocol
