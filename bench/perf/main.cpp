// regroup-perf: checks and times operations through the public API, with fault tolerance on.

#include <fmt/core.h>

#include <algorithm>
#include <cstdint>
#include <iostream>
#include <stdexcept>
#include <string>
#include <vector>

#include "bench/perf/command_line.hpp"
#include "bench/perf/measure.hpp"
#include "bench/perf/report.hpp"
#include "regroup/job.hpp"

namespace perf {
namespace {

/// Measures a case out of place and in place for the table. JSON gets only the form that trainers
/// use: in place for all_reduce and where there is no other form, otherwise out of place.
std::vector<Measurement> measure_forms(const Bench& bench, const Case& test, bool json) {
  const Collective& collective = *test.collective;
  if (json)
    return {bench.measure(test, collective.name == "all_reduce" || !collective.out_of_place)};
  std::vector<Measurement> forms;
  if (collective.out_of_place) forms.push_back(bench.measure(test, false));
  if (collective.in_place) forms.push_back(bench.measure(test, true));
  return forms;
}

/// Returns how many elements came out wrong.
std::int64_t measure_all(regroup::Job& job, const CommandLine& line) {
  std::size_t largest = 0;
  for (const Case& test : line.cases) largest = std::max(largest, test.bytes);
  const Bench bench(job.world(), line.method, largest);

  std::int64_t wrong = 0;
  std::string last_header;
  for (const Case& test : line.cases) {
    // A fault repeats this case on the ranks that are left. A newcomer skips the finished ones.
    std::vector<Measurement> forms;
    if (!job.once([&] { forms = measure_forms(bench, test, line.json); })) continue;
    for (const Measurement& form : forms) wrong += form.wrong.value_or(0);
    if (job.rank() != 0) continue;

    if (line.json) {
      std::cout << json_line(test, forms.front()) << std::flush;
      continue;
    }
    const std::string header = table_header(*test.collective, forms.front().ranks);
    std::cout << (header == last_header ? "" : header) << table_line(test, forms) << std::flush;
    last_header = header;
  }
  return wrong;
}

void run(int argc, const char* const* argv) {
  regroup::Options options = regroup::Options::from_environment();
  options.handle_signals = true;
  const auto line = parse_command_line(argc, argv, options.world_size);
  if (!line) return;
  if (line->method.cuda) regroup::cuda::choose_device(options);

  std::int64_t wrong = 0;
  {
    // Leave the job before throwing below, or the other ranks would take the exception for a death.
    regroup::Job job = regroup::Job::join(options);
    wrong = measure_all(job, *line);
  }
  if (wrong > 0) throw std::runtime_error(fmt::format("{} elements came out wrong", wrong));
}

}  // namespace
}  // namespace perf

int main(int argc, char** argv) {
  return regroup::guarded_main([&] { perf::run(argc, argv); });
}
