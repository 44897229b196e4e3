// Text is refused with a UsageError, or gives a value that can be used.

#include "adapters/weight_sync/names.hpp"
#include "recovery/control/resumable_connection.hpp"
#include "regroup/mesh.hpp"
#include "src/base/check.hpp"
#include "src/base/options.hpp"
#include "src/base/units.hpp"
#include "src/checkpoint/names.hpp"
#include "src/failpoint/injection.hpp"
#include "src/mesh/group_rule.hpp"
#include "src/transport/address.hpp"
#include "tests/fuzz/parsers.hpp"
#include "tools/chaos/schedule.hpp"
#include "tools/run_command.hpp"

namespace regroup::test {
namespace {

using Samples = std::vector<std::string>;

void units(std::string_view text) {
  may_refuse([&] { parse_integer(text, INT64_MIN, INT64_MAX); });
  may_refuse([&] { format_duration(parse_duration(text)); });
  may_refuse([&] { format_size(parse_size(text)); });
  REGROUP_CHECK(quote(text).find('\n') == std::string::npos);
  REGROUP_CHECK(trim(trim(text)) == trim(text));
}

/// Lines of NAME=VALUE. The key's file is always the same one, and holds the value.
void variables(std::string_view text) {
  std::map<std::string_view, std::string> values;
  while (!text.empty()) {
    std::string_view line = take(text, '\n');
    const std::string_view name = take(line, '=');
    const bool is_file = name == "REGROUP_JOB_KEY_FILE";
    if (is_file) write_file("./key", line);
    values[name] = is_file ? "key" : line;
  }
  may_refuse([&] { validate(read_options(values)); });
}

Samples sample_variables() {
  Samples samples{
      "SLURM_PROCID=1\nSLURM_NTASKS=4\nSLURM_JOB_ID=7\nSLURM_STEP_NODELIST=gpu[07-09,12]-ib,login",
      "OMPI_COMM_WORLD_RANK=1\nOMPI_COMM_WORLD_SIZE=2\nOMPI_COMM_WORLD_LOCAL_SIZE=2",
      "PMI_RANK=0\nPMI_SIZE=2\nMPI_LOCALNRANKS=1\nMASTER_ADDR=[::1]\nPMIX_RANK=1",
      "WORLD_SIZE=2\nRANK=1\nTORCHELASTIC_USE_AGENT_STORE=True\nMASTER_PORT=29500",
      "HIGH_AVAILABILITY=dump, Retry\nREGROUP_CHECKPOINT_DIR=~/saved\nREGROUP_SPARE=1"};
  for (const OptionSpec& spec : option_specs()) {
    for (const char* value : {"2", "on", "1m30s"}) {
      samples.push_back(fmt::format("{}={}", spec.variable, value));
    }
  }
  return samples;
}

/// Lines of FLAG=VALUE, an empty line, and then the words of the command.
void torchrun(std::string_view text) {
  may_refuse([&] {
    tools::RunArguments arguments;
    for (std::string_view line; !(line = take(text, '\n')).empty();) {
      const std::string_view name = take(line, '=');
      for (const tools::TorchrunFlag& flag : tools::torchrun_flags()) {
        if (flag.name == name && flag.set != nullptr) flag.set(arguments, line);
      }
      arguments.torchrun.protects = arguments.torchrun.protects || name == "auto";
    }
    do {
      arguments.command.emplace_back(take(text, ' '));
    } while (!text.empty());
    apply_torchrun_flags(arguments);
  });
}

Samples sample_flags() {
  Samples samples{
      "nnodes=2:4\nrdzv-backend=c10d\nrdzv-endpoint=[::1]:400\nauto\n\npython -X a -m b",
      "rdzv-conf=timeout=5,last_call_timeout=1\ntee=0:1,1:3\n\ntrain.py"};
  for (const tools::TorchrunFlag& flag : tools::torchrun_flags()) {
    samples.push_back(fmt::format("{}=2\n\ntrain", flag.name));
  }
  return samples;
}

void injections(std::string_view text) {
  may_refuse([&] { static_cast<void>(Injection::parse(text)); });
}

/// The values of `regroup chaos --kinds` and `--at`, on a line each.
void fault_mix(std::string_view text) {
  may_refuse([&] {
    tools::chaos::FaultMix mix;
    mix.kinds = tools::chaos::parse_kinds(take(text, '\n'));
    mix.moments = tools::chaos::parse_moments(text);
    mix.validate();
  });
}

/// Six sizes, the order and a group's name, with commas between them.
void mesh(std::string_view text) {
  may_refuse([&] {
    const auto size = [&] {
      return static_cast<int>(parse_integer(take(text, ','), INT32_MIN, INT32_MAX));
    };
    const int world = size();
    const Mesh mesh(world, {size(), size(), size(), size(), std::string(take(text, ',')), size()});
    const std::string name = GroupRule::parse(text).name();
    REGROUP_CHECK(mesh.group_of(name, world - 1) == mesh.group_of(text, world - 1));
  });
}

/// It connects to none of them.
void addresses(std::string_view text) {
  std::string accepted;
  may_refuse([&] { accepted = to_string(parse_address(text)); });
  REGROUP_CHECK(accepted.empty() || to_string(parse_address(accepted)) == accepted);
  may_refuse([&] { is_loopback(parse_host(text)); });
  may_refuse([&] { parse_etcd_url(text); });
  ResumableConnection::Greeting::parse(text);
  transport::Address::prefix_of(text);
  if (const auto address = transport::Address::parse(text)) {
    REGROUP_CHECK(transport::Address::parse(address->to_string()).has_value());
  }
}

Samples sample_addresses() {
  return {"node0:29500", "[::1]:80", "etcd://a:2379,127.0.0.1:1/job", "resume token 12 1",
          transport::Address{.machine = "m", .cores = "\x03", .ucx = "\x01z"}.to_string()};
}

void names(std::string_view text) {
  using namespace checkpoint;
  if (const auto id = parse_folder_name(text)) REGROUP_CHECK(folder_name(*id) == text);
  if (const auto each = parse_revocation_name(text)) REGROUP_CHECK(revocation_name(*each) == text);
  is_checkpoint_file(text);
  sync::shift_layer(text, -3);
  sync::is_of_an_expert(text);
}

Samples sample_names() {
  return {"step-00000040.run-1.gen-0.stage-3", "run-1.gen-3.went-back-to.step-00000040.run-1.gen-0",
          "member-3.0591237340.json", checkpoint::temporary_name(), "decoder.layers.3.experts.w"};
}

}  // namespace

std::vector<Parser> text_parsers() {
  return {
      {"units", units,
       [] {
         return Samples{"+12", "1m30s", "1.5 h", "1.5 GiB", "10kB"};
       }},
      {"variables", variables, sample_variables},
      {"torchrun", torchrun, sample_flags},
      {"injections", injections,
       [] {
         return Samples{"bitflip@rank=1,step=50;kill@generation=2,point=vote", "slow@by=30%",
                        "miscompute@error=bits", "hang@point=operation,group=dp-cp"};
       }},
      {"fault-mix", fault_mix, [] { return Samples{"kill:3, freeze\nrandom,vote,donate"}; }},
      {"mesh", mesh, [] { return Samples{"16,2,1,2,2,tp-cp-ep-dp-pp,1,expert_tp-ep"}; }},
      {"addresses", addresses, sample_addresses},
      {"names", names, sample_names},
  };
}

}  // namespace regroup::test
