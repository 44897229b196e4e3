#include <fmt/format.h>
#include <fmt/ranges.h>

#include <nlohmann/json.hpp>

#include "tools/commands.hpp"
#include "tools/table.hpp"

namespace regroup::tools {
namespace {

void print_json(const Mesh& mesh) {
  nlohmann::ordered_json groups;
  for (const std::string& name : Mesh::group_names()) groups[name] = mesh.groups(name);
  fmt::print("{}\n", groups.dump());
}

void print_summary(const Mesh& mesh) {
  const MeshShape& shape = mesh.shape();
  fmt::print("world {}, in the order {}\n", mesh.world(), shape.order);
  fmt::print("dense grid:  tp {} x cp {} x dp {} x pp {}\n", shape.tp, shape.cp, mesh.dp(),
             shape.pp);
  fmt::print("expert grid: expert_tp {} x ep {} x expert_dp {} x pp {}\n", shape.tp, shape.ep,
             mesh.expert_dp(), shape.pp);
  if (shape.virtual_stages > 1) fmt::print("{} model chunks a stage\n", shape.virtual_stages);
  if (shape.split_rank) fmt::print("the decoder starts at stage {}\n", *shape.split_rank);
}

void print_coordinates(const Mesh& mesh) {
  std::vector<Row> rows{{"rank", "tp", "cp", "dp", "pp", "expert_tp", "ep", "expert_dp"}};
  for (Rank rank = 0; rank < mesh.world(); ++rank) {
    const Coordinates at = mesh.coordinates(rank);
    Row& row = rows.emplace_back();
    for (const int value : {rank, at.tp, at.cp, at.dp, at.pp, at.expert_tp, at.ep, at.expert_dp}) {
      row.push_back(std::to_string(value));
    }
  }
  print_table(rows);
}

void print_groups(const Mesh& mesh) {
  std::vector<Row> rows{{"group", "size", "ranks"}};
  for (const std::string& name : Mesh::group_names()) {
    std::string lists;
    for (const std::vector<Rank>& ranks : mesh.groups(name)) {
      lists += fmt::format("[{}] ", fmt::join(ranks, ","));
    }
    rows.push_back({name, std::to_string(mesh.group_of(name, 0).size()), lists});
  }
  print_table(rows);
}

}  // namespace

int run(const MeshArguments& arguments) {
  const Mesh mesh(arguments.world, arguments.shape);
  if (arguments.json) {
    print_json(mesh);
    return 0;
  }
  print_summary(mesh);
  fmt::print("\n");
  print_coordinates(mesh);
  fmt::print("\n");
  print_groups(mesh);
  return 0;
}

}  // namespace regroup::tools
