#include "src/collective/host/topology.hpp"

#include <map>

namespace regroup::collective {

Topology::Topology(const transport::Fabric& fabric, std::span<const int> entries) {
  std::map<std::string_view, int> numbers;
  for (const int entry : entries) {
    const int machine = numbers.try_emplace(fabric.machine(entry), machines()).first->second;
    if (machine == machines()) members.emplace_back();
    if (entry == fabric.self()) self = size();
    contiguous = contiguous && machine == machines() - 1;
    members[machine].push_back(size());
    machine_of.push_back(machine);
  }
}

bool Topology::is_hierarchical() const noexcept {
  constexpr int most_in_a_mesh = 8;
  return machines() > 1 && (size() > machines() || size() > most_in_a_mesh);
}

}  // namespace regroup::collective
