// What recording costs the training thread, with a run folder under the temporary folder.

#include <benchmark/benchmark.h>

#include <filesystem>

#include "src/base/posix.hpp"
#include "src/trace/journal.hpp"

namespace regroup::trace {
namespace {

struct Folder {
  ~Folder() {
    std::error_code ignored;
    std::filesystem::remove_all(path, ignored);
  }

  const std::filesystem::path path =
      std::filesystem::temp_directory_path() / ("regroup-bench-" + random_key());
};

/// Records the start and the end of one operation. The target is 50 ns.
void operation(benchmark::State& state) {
  const Folder folder;
  const Journal journal(folder.path, Journal::Role::member);
  const std::shared_ptr<FlightRecorder> flight = journal.flight();
  FlightRecorder::Call call{.operation = "reduce_scatter", .group = "dp-cp", .bytes = 1 << 20};
  for (auto _ : state) {
    ++call.sequence;
    flight->end(flight->begin(call), FlightRecorder::Outcome::done);
  }
}
BENCHMARK(operation);

void step_with_a_scalar(benchmark::State& state) {
  const Folder folder;
  Journal journal(folder.path, Journal::Role::member);
  std::int64_t step = 0;
  for (auto _ : state) {
    journal.begin_step(++step);
    journal.scalar("loss", 2.5);
    journal.commit_step();
  }
}
BENCHMARK(step_with_a_scalar);

}  // namespace
}  // namespace regroup::trace
