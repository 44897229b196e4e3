#include "bench/perf/command_line.hpp"

#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>

#include "regroup/errors.hpp"
#include "src/base/units.hpp"

namespace perf {
namespace {

using regroup::DataType;
using regroup::Rank;
using regroup::ReduceOp;
using regroup::UsageError;

constexpr std::uint64_t default_bytes = std::uint64_t{32} << 20;
constexpr std::uint64_t max_bytes = std::uint64_t{64} << 30;
constexpr std::size_t max_cases = 100'000;
constexpr int max_calls = 100'000'000;

struct Flags {
  std::string collective = "all_reduce";
  std::optional<std::string> begin;
  std::optional<std::string> end;
  std::string increment = "1M";
  int factor = 1;
  std::string type = "float32";
  std::string op = "sum";
  std::string root = "0";
  std::string device = "cpu";
};

std::uint64_t read_size(const char* flag, const std::string& text) {
  std::uint64_t bytes = 0;
  try {
    bytes = regroup::parse_size(text);
  } catch (const UsageError& error) {
    throw UsageError(fmt::format("{}: {}", flag, error.what()));
  }
  if (bytes > max_bytes) {
    throw UsageError(fmt::format("{} {} is over the limit of {}G", flag, text, max_bytes >> 30));
  }
  return bytes;
}

void require_few(std::size_t cases) {
  if (cases > max_cases) {
    throw UsageError(fmt::format("that is over {} measurements; raise -i or -f", max_cases));
  }
}

std::vector<std::size_t> list_sizes(const Flags& flags) {
  std::uint64_t end = flags.end ? read_size("-e", *flags.end) : default_bytes;
  const std::uint64_t begin =
      flags.begin ? read_size("-b", *flags.begin) : std::min(end, default_bytes);
  if (!flags.end) end = std::max(begin, end);
  const std::uint64_t increment = read_size("-i", flags.increment);
  if (begin > end) throw UsageError(fmt::format("-b {} is above -e {}", begin, end));
  if (increment == 0) throw UsageError("-i must be at least one byte");

  std::vector<std::size_t> sizes;
  for (std::uint64_t size = begin; size <= end;) {
    sizes.push_back(size);
    require_few(sizes.size());
    size = flags.factor > 1 ? std::max<std::uint64_t>(size * flags.factor, 1) : size + increment;
  }
  return sizes;
}

/// The choice that `word` names, or every one for "all".
template <class T, class Name>
std::vector<T> choose(const char* flag, std::string_view word, std::vector<T> choices, Name name) {
  if (word == "all") return choices;
  std::string known;
  for (const T& choice : choices) {
    if (name(choice) == word) return {choice};
    known += fmt::format("{}, ", name(choice));
  }
  throw UsageError(fmt::format("{} '{}' is not one of {}all", flag, word, known));
}

std::vector<const Collective*> list_collectives(std::string_view word) {
  std::vector<const Collective*> all;
  for (const Collective& collective : collectives()) all.push_back(&collective);
  if (word == "alltoall") word = "all_to_all";
  return choose("--op", word, all, [](const Collective* choice) { return choice->name; });
}

std::vector<DataType> list_types(std::string_view word) {
  if (word == "float") word = "float32";
  if (word == "double") word = "float64";
  if (word == "half") word = "float16";
  using enum DataType;
  return choose<DataType>("-d", word,
                          {float32, float64, float16, bfloat16, int8, uint8, int32, int64},
                          [](DataType type) { return to_string(type); });
}

std::vector<ReduceOp> list_ops(std::string_view word) {
  using enum ReduceOp;
  return choose<ReduceOp>("-o", word, {sum, prod, min, max, avg},
                          [](ReduceOp op) { return to_string(op); });
}

std::vector<Rank> list_roots(const std::string& word, int world_size) {
  std::vector<Rank> roots;
  for (Rank rank = 0; rank < world_size; ++rank) {
    if (word == "all" || word == std::to_string(rank)) roots.push_back(rank);
  }
  if (roots.empty()) {
    throw UsageError(
        fmt::format("-r '{}' is not a rank from 0 to {}, or all", word, world_size - 1));
  }
  return roots;
}

/// All of `choices` if the choice `matters` to an operation, otherwise only the first.
template <class T>
std::span<const T> vary_if(bool matters, const std::vector<T>& choices) {
  return {choices.data(), matters ? choices.size() : 1};
}

std::vector<Case> list_cases(const Flags& flags, int world_size) {
  const std::vector<std::size_t> sizes = list_sizes(flags);
  const std::vector<DataType> types = list_types(flags.type);
  const std::vector<ReduceOp> ops = list_ops(flags.op);
  const std::vector<Rank> roots = list_roots(flags.root, world_size);

  std::vector<Case> cases;
  for (const Collective* collective : list_collectives(flags.collective)) {
    const bool has_data = collective->input != Extent::none;
    for (const DataType type : vary_if(has_data, types)) {
      for (const ReduceOp op : vary_if(collective->reduces(), ops)) {
        for (const Rank root : vary_if(collective->has_root(), roots)) {
          for (const std::size_t bytes : vary_if(has_data, sizes)) {
            cases.push_back({collective, has_data ? bytes : 0, type, op, root});
          }
          require_few(cases.size());
        }
      }
    }
  }
  return cases;
}

void add_flags(CLI::App& app, Flags& flags, CommandLine& line) {
  const auto word = [&](const char* names, auto& value, const char* kind, const char* help) {
    app.add_option(names, value, help)->type_name(kind);
  };
  const auto number = [&](const char* names, auto& value, int least, int most, const char* help) {
    app.add_option(names, value, help)->check(CLI::Range(least, most))->type_name("N");
  };
  word("--op", flags.collective, "NAME",
       "all_reduce (default), all_gather, reduce_scatter, broadcast, reduce, gather, scatter, "
       "all_to_all, sendrecv, barrier or all");
  word("-b,--minbytes", flags.begin, "SIZE", "The first size (default 32M)");
  word("-e,--maxbytes", flags.end, "SIZE", "The last size (default 32M, at most 64G)");
  word("-i,--stepbytes", flags.increment, "SIZE", "Add this for the next size (default 1M)");
  number("-f,--stepfactor", flags.factor, 1, 1 << 20, "If above 1, multiply by this instead");
  number("-n,--iters", line.method.iterations, 1, max_calls,
         "Calls in each of five samples (default: 30 ms of them)");
  number("-w,--warmup_iters", line.method.warm_up, 0, max_calls,
         "Untimed calls (default 20 below 1M, else 0)");
  word("-d,--datatype", flags.type, "NAME",
       "float32 (default), float64, float16, bfloat16, int8, uint8, int32, int64 or all");
  word("-o,--redop", flags.op, "NAME", "sum (default), prod, min, max, avg or all");
  word("-r,--root", flags.root, "RANK", "A rank (default 0) or all");
  number("-c,--check", line.method.checks, 0, max_calls,
         "Calls whose result is checked (default 1)");
  app.add_option("--device", flags.device, "Where the buffers lie (default cpu)")
      ->check(CLI::IsMember({"cpu", "cuda"}));
  app.add_flag("--json", line.json, "Print a JSON object a line, not a table");
}

}  // namespace

std::optional<CommandLine> parse_command_line(int argc, const char* const* argv, int world_size) {
  CommandLine line;
  Flags flags;
  CLI::App app("Checks and times Regroup's operations, with the flags of nccl-tests.",
               "regroup-perf");
  add_flags(app, flags, line);
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& help) {
    app.exit(help);
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    throw UsageError(std::string(error.what()) + "; see regroup-perf --help");
  }
  line.method.cuda = flags.device == "cuda";
  line.cases = list_cases(flags, world_size);
  return line;
}

}  // namespace perf
