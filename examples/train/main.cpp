// regroup-train: a byte-level language model that trains through faults. See
// examples/train/README.md.
//
// An initial member, a spare and a restarted worker all run this same program.

#include <string>

#include "regroup/regroup.hpp"
#include "train/command_line.hpp"
#include "train/data.hpp"
#include "train/save.hpp"
#include "train/step_log.hpp"
#include "train/trainer.hpp"

namespace train {
namespace {

void run(const CommandLine& line) {
  // Check all inputs before joining, while no other worker depends on this one.
  const Settings& settings = line.settings;
  regroup::Options options = regroup::Options::from_environment();
  options.apply(line.mindspeed);
  options.handle_signals = true;
  options.ordered_reductions = options.ordered_reductions || settings.exact;
  if (settings.cuda) regroup::cuda::choose_device(options);
  const std::string text = read_text(line.data, settings.size.context);
  StepLog log(line.log_dir, settings.steps);
  if (!line.save.empty()) check_save_path(line.save, line.data);

  regroup::Job job = regroup::Job::join(options);
  job.require_same("--save", line.save.empty() ? "absent" : "given");
  Trainer trainer(job, settings, text);

  job.run(settings.steps, [&](regroup::Step& step) {
    const StepRecord record{.step = step.number(),
                            .generation = job.generation(),
                            .rank = job.rank(),
                            .world = job.world_size(),
                            .result = trainer.step(step)};
    job.log_scalar("loss", record.result.loss);
    step.on_commit([&log, record] { log.write(record); });
  });

  if (line.save.empty()) return;
  job.once([&] {
    const std::vector<Tensor> tensors = trainer.gather();
    if (job.rank() == 0) save(line.save, tensors);
  });
}

}  // namespace
}  // namespace train

int main(int argc, char** argv) {
  return regroup::guarded_main([&] {
    if (const auto line = train::parse_command_line(argc, argv)) train::run(*line);
  });
}
