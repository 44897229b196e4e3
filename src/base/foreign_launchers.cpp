#include "src/base/foreign_launchers.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>

#include "src/base/check.hpp"
#include "src/base/checksum.hpp"
#include "src/base/units.hpp"

namespace regroup {
namespace {

using Translation = std::map<std::string_view, std::string>;

constexpr std::string_view loopback = "127.0.0.1";

/// "gpu[07-09,12]-ib,login" gives "gpu07-ib".
std::string first_host(std::string_view list) {
  std::string host;
  for (std::string_view rest = list;;) {
    const std::size_t stop = rest.find_first_of(",[");
    host += rest.substr(0, stop);
    if (stop == std::string_view::npos || rest[stop] == ',') return host;
    rest.remove_prefix(stop + 1);
    const std::size_t close = rest.find(']');
    require(close != std::string_view::npos, "Slurm's node list {} has an open bracket",
            quote(list));
    host += rest.substr(0, rest.find_first_of("-,]"));
    rest.remove_prefix(close + 1);
  }
}

Translation ranks_from(const EnvironmentView& variables, std::string_view rank,
                       std::string_view size) {
  const std::int64_t world = variables.read_integer(size, 1, max_ranks);
  return {{"RANK", std::to_string(variables.read_integer(rank, 0, world - 1))},
          {"WORLD_SIZE", std::to_string(world)}};
}

/// Adds MASTER_ADDR and MASTER_PORT, since neither Slurm nor MPI gives an address for rank 0.
Translation with_master_address(const EnvironmentView& variables, Translation translation,
                                bool on_one_machine) {
  const bool has_other_address =
      variables.has("REGROUP_COORDINATOR") || variables.has("REGROUP_RENDEZVOUS");
  if (!variables.has("MASTER_ADDR") && !on_one_machine && !has_other_address) {
    std::string_view nodes;
    for (const char* name : {"SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST"}) {
      if (nodes.empty()) nodes = variables.read(name);
    }
    require(!nodes.empty(), "the job spans machines, so MASTER_ADDR must name that of rank 0");
    translation["MASTER_ADDR"] = first_host(nodes);
  }
  if (!variables.has("MASTER_PORT") && variables.has("SLURM_JOB_ID")) {
    // Jobs that share a node need different ports, so the port is a hash of the job's id. The range
    // lies below the kernel's ephemeral ports.
    const std::string step =
        fmt::format("{}.{}", variables.read("SLURM_JOB_ID"), variables.read("SLURM_STEP_ID"));
    translation["MASTER_PORT"] =
        std::to_string(20'000 + checksum(step.data(), step.size()) % 9'000);
  }
  return translation;
}

/// Whether all ranks are on this machine. If the launcher gives no local size, assumes that they
/// are.
bool is_one_machine(const EnvironmentView& variables, std::string_view local_size,
                    std::string_view size) {
  return !variables.has(local_size) || variables.read(local_size) == variables.read(size);
}

/// What an MPI library's launcher calls a process's rank, the job's size, and the node's size.
struct MpiVariables {
  const char* rank;
  const char* size;
  const char* local_size;
};

constexpr std::array mpi_variables{
    MpiVariables{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"},
    MpiVariables{"MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_SIZE"},
    MpiVariables{"PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"}};  // MPICH and Intel MPI.

Translation from_slurm(const EnvironmentView& variables) {
  const auto of_step_or_job = [&](const char* step, const char* job) {
    return variables.has(step) ? step : job;
  };
  Translation ranks =
      ranks_from(variables, "SLURM_PROCID", of_step_or_job("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"));
  const bool on_one_machine =
      ranks["WORLD_SIZE"] == "1" ||
      variables.read(of_step_or_job("SLURM_STEP_NUM_NODES", "SLURM_NNODES")) == "1";
  return with_master_address(variables, std::move(ranks), on_one_machine);
}

/// torchrun's own store listens on MASTER_PORT, so the coordinator takes another.
Translation from_torchrun(const EnvironmentView& variables) {
  const std::int64_t port =
      variables.has("MASTER_PORT") ? variables.read_integer("MASTER_PORT", 1, 65'535) : 29'500;
  Translation translation{
      {"MASTER_PORT", std::to_string(companion_port(static_cast<std::uint16_t>(port)))}};
  if (variables.read("LOCAL_WORLD_SIZE") == variables.read("WORLD_SIZE")) {
    translation["MASTER_ADDR"] = loopback;
  }
  return translation;
}

}  // namespace

std::string_view read_variable(std::string_view name) {
  const char* value = std::getenv(std::string(name).c_str());
  return value == nullptr ? std::string_view() : trim(value);
}

std::string_view EnvironmentView::read(std::string_view name) const {
  const auto found = overrides.find(name);
  return found == overrides.end() ? read_variable(name) : trim(found->second);
}

std::int64_t EnvironmentView::read_integer(std::string_view name, std::int64_t min,
                                           std::int64_t max) const try {
  return parse_integer(read(name), min, max);
} catch (const UsageError& error) {
  throw UsageError(fmt::format("{}: {}", name, error.what()));
}

std::string several_nodes_hint(const EnvironmentView& variables) {
  const auto hint = [&](const char* name) {
    return fmt::format("{} is {}", name, quote(variables.read(name)));
  };
  for (const char* size :
       {"PET_NNODES", "WORLD_SIZE", "SLURM_STEP_NUM_NODES", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"}) {
    const std::string_view value = variables.read(size);
    if (!value.empty() && value != "1" && value != "1:1") return hint(size);
  }
  // PMIx gives a process only its rank.
  return variables.has("PMIX_RANK") && variables.read("PMIX_RANK") != "0" ? hint("PMIX_RANK") : "";
}

/// An MPI job or a Slurm step names the job only if it has all of the job's ranks, since a script
/// may start one for each node.
std::string foreign_job_name(const EnvironmentView& variables, int world_size) {
  if (variables.has("REGROUP_LAUNCHER")) return {};
  if (const std::string_view id = variables.read("TORCHELASTIC_RUN_ID");
      !id.empty() && id != "none")
    return fmt::format("torchrun's job {}", quote(id));
  const std::string size = std::to_string(world_size);
  if (variables.has("PMIX_NAMESPACE") && variables.read("OMPI_COMM_WORLD_SIZE") == size)
    return fmt::format("Open MPI's job {}", quote(variables.read("PMIX_NAMESPACE")));
  if (!variables.has("SLURM_JOB_ID")) return {};
  std::string id(variables.read("SLURM_JOB_ID"));
  // Under mpirun, the step is that of its helpers, which the first node may not need.
  const bool has_mpirun = std::ranges::any_of(
      mpi_variables, [&](const MpiVariables& mpi) { return variables.has(mpi.local_size); });
  if (!has_mpirun && variables.read("SLURM_STEP_NUM_TASKS") == size)
    id += fmt::format(".{}", variables.read("SLURM_STEP_ID"));
  return fmt::format("Slurm's job {}", quote(id));
}

/// The innermost launcher takes precedence: Slurm may have started mpirun, and either may have
/// started torchrun.
Translation translate_launcher_variables(const EnvironmentView& variables) {
  if (variables.has("WORLD_SIZE")) {
    const bool has_store = to_lower(variables.read("TORCHELASTIC_USE_AGENT_STORE")) == "true";
    return has_store ? from_torchrun(variables) : Translation{};
  }
  const bool has_slurm = variables.has("SLURM_PROCID") &&
                         (variables.has("SLURM_NTASKS") || variables.has("SLURM_STEP_NUM_TASKS"));
  for (const auto& [rank, size, local_size] : mpi_variables) {
    // srun sets PMI_RANK too, but no local size. Its own variables then say more.
    if (!variables.has(rank) ||
        (has_slurm && rank == std::string_view("PMI_RANK") && !variables.has(local_size)))
      continue;
    return with_master_address(variables, ranks_from(variables, rank, size),
                               is_one_machine(variables, local_size, size));
  }
  if (has_slurm) return from_slurm(variables);
  const std::string hint = several_nodes_hint(variables);
  require(
      hint.empty() || variables.has("REGROUP_COORDINATOR") || variables.has("REGROUP_RENDEZVOUS"),
      "{}, but no variable gives this process a rank, so it would train alone. Start it with "
      "`regroup run`, or set RANK and WORLD_SIZE",
      hint);
  return {};
}

}  // namespace regroup
