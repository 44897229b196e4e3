// buffers_worker --steps N [--ep E] [--layout NAME] [--masters-in-parameters] [--exact] [--cuda]
//
// Runs the trainer of tests/buffers/trainer.hpp, and leaves the files that a Scenario judges.

#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <iomanip>
#include <map>
#include <set>

#include "regroup/regroup.hpp"
#include "tests/buffers/trainer.hpp"

namespace regroup::test {
namespace {

void log(const Job& job, std::int64_t step, double loss) {
  const std::chrono::duration<double> now = std::chrono::steady_clock::now().time_since_epoch();
  std::ofstream("steps/" + std::to_string(::getpid()) + ".jsonl", std::ios::app)
      << std::setprecision(17) << R"({"step": )" << step << R"(, "generation": )"
      << job.generation() << R"(, "rank": )" << job.rank() << R"(, "world": )" << job.world_size()
      << R"(, "pid": )" << ::getpid() << R"(, "loss": )" << loss << R"(, "time": )" << now.count()
      << "}\n";
}

/// Every rank writes the same bytes, so the file is there if any survives.
void save(Job& job, const Trainer& trainer) {
  const std::vector<std::string> all = job.world().all_gather_bytes(trainer.result());
  const std::string draft = "result." + std::to_string(::getpid());
  std::ofstream file(draft, std::ios::binary);
  for (const std::string& part : std::set(all.begin(), all.end())) file << part;
  file.close();
  std::filesystem::rename(draft, "result");
}

void run(const std::vector<std::string>& words) {
  const auto has = [&](const char* flag) { return std::ranges::count(words, flag) != 0; };
  const auto value = [&](const char* flag, const std::string& otherwise) {
    return has(flag) ? words.at(std::ranges::find(words, flag) - words.begin() + 1) : otherwise;
  };
  const std::map<std::string, Layout> layouts{{"none", Layout::none},
                                              {"flat", Layout::flat},
                                              {"buckets", Layout::buckets},
                                              {"both", Layout::both},
                                              {"experts", Layout::experts}};
  const Variant variant{.layout = layouts.at(value("--layout", "none")),
                        .masters_in_parameters = has("--masters-in-parameters"),
                        .exact = has("--exact"),
                        .on_device = has("--cuda"),
                        .ep = std::stoi(value("--ep", "1"))};

  Options options = Options::from_environment();
  if (variant.on_device) cuda::choose_device(options);
  Job job = Job::join(options);
  Trainer trainer(job, variant);
  job.run(std::stoi(value("--steps", "10")), [&](Step& step) {
    step.on_commit(
        [&job, number = step.number(), loss = trainer.compute(step)] { log(job, number, loss); });
  });
  job.once([&] { save(job, trainer); });
}

}  // namespace
}  // namespace regroup::test

int main(int argc, char** argv) {
  return regroup::guarded_main([&] { regroup::test::run({argv + 1, argv + argc}); });
}
