// chaos_worker: a trainer with every kind of state and almost no arithmetic, on the public API.
//
// It logs steps as regroup-train does into steps/, writes all of its final state to "result", and
// checks in each step what it can work out for itself.

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <limits>
#include <map>
#include <set>
#include <thread>

#include "regroup/regroup.hpp"
#include "tests/chaos/phrases.hpp"

namespace regroup::chaos {
namespace {

using Milliseconds = std::chrono::milliseconds;
using Settings = std::map<std::string, std::int64_t>;

std::atomic<bool> disk_is_full = false;
std::atomic<bool> folder_is_full = false;
std::atomic<bool> folder_is_read_only = false;
std::atomic<bool> has_no_rename = false;
std::atomic<bool> refuses_revocations = false;

Settings parse(int argc, char** argv) {
  Settings settings{
      {"--steps", 12},        // 0: rounds of ten steps, until the file "finish" exists.
      {"--microbatches", 6},  // The batch ramps up to this.
      {"--elements", 8000},   // Of the largest parameter.
      {"--tp", 1},
      {"--cp", 1},
      {"--ep", 1},
      {"--pp", 1},
      // The rest change no result.
      {"--step-ms", -1},       // Each step takes this long. By default 0, or 2 if open-ended.
      {"--short-step-ms", 0},  // And this much longer while the job lacks ranks.
      {"--precision-at", 0},   // This step reports a precision error...
      {"--back-to", 0},        // ...naming this one...
      {"--times", 1},          // ...that many times.
      {"--abort-at", 0},       // The last rank aborts this step, `--times` times.
      {"--throw-at", 0},       // The last rank throws in this step, in generation 0.
      {"--exit-at", 0},        // The last rank exits with 0 in this step, in a job that is whole.
      {"--commit", 0},         // The body calls Step::commit(), and is its own update.
      {"--tear-at", 0},        // The last rank throws in that update, in generation 0.
      {"--bad-hook-at", 0},    // Every rank's commit hook throws in this step,
      {"--hook-exits", 0},     // or calls exit().
      {"--run-length", 0},     // The steps in each call of run(). It writes state between calls.
      {"--rewound-runs", 0},   // That state has a saved copy.
      {"--bad-sample", -1},    // Whoever gets this microbatch throws.
      {"--oom-at", 0},         // The last rank runs out of memory in this step, `--times` times.
      {"--mismatch-at", 0},    // In this step the last rank calls another collective than the rest.
      {"--exit-after", 0},     // After its run() to this step, the last rank...
      {"--exit-how", -1},      // ...calls exit() with this status; -1 throws, -2 returns, -3 stays.
      {"--all-exit", 0},       // All ranks do so.
      {"--catch", 0},          // It catches what its steps throw, and ends with 0.
      {"--chatter", 0},        // Prints a line in each step, with no flush.
      {"--extra-state", 0},    // Declares state that others lack.
      {"--extra-group", 0},    // Declares a group that others lack.
      {"--disk-full", 0},      // From the first step on, no file can be synced.
      {"--full-from", -1},  // Likewise only in the folder "saved", for the ranks from this one on.
      {"--still-full", 0},  // That folder is full from the start.
      {"--read-only", 0},   // A replacement finds that it may not write that folder.
      {"--no-rename", 0},   // The folder "saved" has no rename, as an object store has none.
      {"--no-revoke", 0},   // That folder turns read-only just as a roll-back is recorded.
      {"--signals", 1},     // Options::handle_signals.
  };
  for (int i = 1; i < argc; i += 2) {
    if (!settings.contains(argv[i]) || i + 1 == argc) {
      throw UsageError(std::string("chaos_worker does not understand ") + argv[i]);
    }
    settings[argv[i]] = std::stoll(argv[i + 1]);
  }
  if (settings["--step-ms"] < 0) settings["--step-ms"] = settings["--steps"] == 0 ? 2 : 0;
  folder_is_read_only = settings["--read-only"] != 0 && std::getenv("REGROUP_SPARE") != nullptr;
  folder_is_full = settings["--still-full"] != 0;
  refuses_revocations = settings["--no-revoke"] != 0;
  has_no_rename = settings["--no-rename"] != 0;
  return settings;
}

/// Small enough that no sum of them wraps.
std::int64_t hash(std::uint64_t x) {
  x = (x + 1) * 0x9e3779b97f4a7c15;
  return static_cast<std::int64_t>(((x ^ (x >> 29)) * 0xbf58476d1ce4e5b9) >> 40);
}

float noise(std::uint64_t x) { return static_cast<float>(hash(x) % 2001 - 1000) / 1000; }

std::vector<float> noise(std::size_t count, std::uint64_t key) {
  std::vector<float> values(count);
  for (std::size_t i = 0; i < count; ++i) values[i] = noise((key << 32) + i);
  return values;
}

void say(const std::string& line) {
  std::puts(line.c_str());
  std::fflush(stdout);
}

void check(bool holds, const char* what) {
  if (holds) return;
  say(phrase::wrong_state + ": " + what);
  std::abort();
}

template <class Values>
void append(std::string& bytes, const Values& values) {
  bytes.append(reinterpret_cast<const char*>(values.data()), values.size() * sizeof values[0]);
}

/// One rank's model, protected state and misbehaviour. It runs on the training thread.
class Trainer {
 public:
  Trainer(Job& job, Settings settings) : job_(job), settings_(std::move(settings)) {
    job.set_mesh({.tp = get("--tp"), .cp = get("--cp"), .ep = get("--ep"), .pp = get("--pp")});
    job.set_batching({get("--microbatches"), 7, [this](std::int64_t n) { return ramp(n); }});
    if (get("--extra-group") != 0) job.group({0});
    const bool ran = job.once([&] {
      secret_[0] = job.rank() == 0 ? secret : 0;
      job.world().broadcast(secret_, 0);
    });
    if (ran) say("ran start-up");
    declare_state();
    build_optimizers();
  }

  /// Returns false if this rank is to return from main() before its last step.
  bool train() {
    const auto body = [this](Step& step) { compute(step); };
    const int length = get("--run-length");
    for (int last = length; length > 0 && last < get("--steps"); last += length) {
      job_.run(last, body);
      ++runs_[0];
      if (last != get("--exit-after") || !(is_last_rank() || get("--all-exit") != 0)) continue;
      if (get("--exit-how") >= 0) std::exit(get("--exit-how"));
      if (get("--exit-how") == -1) throw std::runtime_error("a bad evaluation");
      if (get("--exit-how") == -2) return false;
      say("stays between runs");
      while (true) ::pause();
    }
    if (get("--steps") > 0) {
      job_.run(get("--steps"), body);
      return true;
    }
    for (std::int64_t last = round; cursor_[final_step] == 0 || last <= cursor_[final_step];
         last += round) {
      job_.run(last, body);
    }
    return true;
  }

  /// Every rank writes the same bytes, so the file is there if any survives.
  void save() {
    say("ran the last step");
    const bool ran = job_.once([&] {
      std::string mine;
      for (std::size_t i = 0; i < 3; ++i) {
        const ParameterState state = i < 2 ? main_->gather(i) : second_->gather(0);
        for (const auto* part : {&state.master, &state.exp_avg, &state.exp_avg_sq}) {
          append(mine, *part);
        }
      }
      append(mine, weights_);
      append(mine, frozen_);
      append(mine, halves_);
      append(mine, ledger_);
      append(mine, std::array{main_->loss_scale(), 1.0 * job_.consumed_microbatches()});
      const std::vector<std::string> all = job_.world().all_gather_bytes(mine);
      const std::string draft = "result." + std::to_string(::getpid());
      std::ofstream file(draft, std::ios::binary);
      for (const std::string& part : std::set(all.begin(), all.end())) file << part;
      file.close();
      std::filesystem::rename(draft, "result");
    });
    if (ran) say("ran closing");
  }

 private:
  static constexpr std::int64_t secret = 4711;
  static constexpr std::int64_t round = 10;
  static constexpr std::int64_t overflow_every = 7;

  // Indices into `cursor_` and `own_`.
  enum : std::uint8_t { next_microbatch, steps_begun, final_step, was_short };
  enum : std::uint8_t { first_holder, draws, generator, drawn_in };

  int get(const char* name) const { return static_cast<int>(settings_.at(name)); }
  bool is_last_rank() const { return job_.rank() == job_.world_size() - 1; }
  int ramp(std::int64_t consumed) const {
    return static_cast<int>(std::min<std::int64_t>(get("--microbatches"), 2 + consumed / 4));
  }

  void declare_state() {
    const Group world = job_.world();
    own_[first_holder] = static_cast<std::int64_t>(job_.member());
    own_[generator] = hash(own_[first_holder]);
    kept_.push_back(job_.protect("secret", secret_, Protection::replicated, world));
    kept_.push_back(job_.protect("ledger", ledger_, Protection::replicated, world));
    kept_.push_back(job_.protect(
        "runs", runs_, get("--rewound-runs") != 0 ? Protection::rewound : Protection::replicated,
        world));
    kept_.push_back(job_.protect("cursor", cursor_, Protection::rewound, world));
    kept_.push_back(job_.protect("own", own_, Protection::per_rank, job_.group("dp-cp")));
    if (get("--extra-state") != 0) {
      kept_.push_back(job_.protect("extra", extra_, Protection::rewound, world));
    }
    kept_.push_back(job_.before_recovery([](const Fault& fault) {
      say("before recovery: " + std::string(to_string(fault.cause)));
    }));
    kept_.push_back(job_.after_recovery([this](const Recovery& recovery) {
      if (recovery.rolled_back) logged_step_ = -1;
      say("after recovery: " + std::to_string(recovery.previous_world_size) + " to " +
          std::to_string(recovery.world_size) + " ranks at step " + std::to_string(recovery.step));
    }));
  }

  void build_optimizers() {
    const Coordinates at = job_.mesh().coordinates(job_.rank());
    const std::uint64_t key_base = at.pp * 64 + at.tp * 8;
    weights_ = noise(get("--elements"), key_base);
    experts_ = noise(37, key_base + 1 + std::uint64_t{4096} * at.ep);
    frozen_ = noise(11, key_base + 2);
    for (const float value : noise(53, key_base + 3)) halves_.emplace_back(value);

    const Group group = job_.group("dp-cp");
    main_.emplace(
        job_, group,
        std::vector<Parameter>{
            {.name = "weights", .values = weights_, .tensor_parallel = true},
            {.name = "experts", .values = experts_, .expert = true, .tensor_parallel = true},
            {.name = "frozen", .values = frozen_, .frozen = true}},
        AdamW{.lr = 0.01, .clip_norm = 5, .schedule = warm_up_then_cosine(5, 500)},
        OptimizerOptions{.exact = true, .loss_scaling = LossScaling{256, 4}});
    second_.emplace(
        job_, group,
        std::vector<Parameter>{{.name = "halves", .values = halves_, .tensor_parallel = true}},
        AdamW{.lr = 0.02}, OptimizerOptions{.name = "second", .exact = true});
  }

  void compute(Step& step) {
    disk_is_full = get("--disk-full") != 0;
    folder_is_full = get("--full-from") >= 0 && job_.rank() >= get("--full-from");
    check_state(step);
    cursor_[next_microbatch] += step.global_microbatches();
    ++cursor_[steps_begun];
    const bool is_short = job_.world_size() < job_.options().world_size;
    cursor_[was_short] = is_short ? 1 : 0;
    own_ = {own_[first_holder], own_[draws] + 1, hash(own_[first_holder] + own_[draws] + 1),
            step.number()};
    misbehave(step.number());

    // Which microbatches were used, and whether any rank has seen the file that ends the job.
    const bool open_ended = get("--steps") == 0;
    std::array<std::int64_t, 2> sums{0, open_ended && ::access("finish", F_OK) == 0 ? 1 : 0};
    for (const MicrobatchId id : step.microbatches()) {
      if (id >= 0 && id == get("--bad-sample")) throw std::runtime_error("a truncated image");
      backward(step, id);
      if (id != no_microbatch) sums[0] += hash(id);
    }
    job_.world().all_reduce(sums);
    if (sums[1] > 0) cursor_[final_step] = (step.number() + round - 1) / round * round;
    std::this_thread::sleep_for(
        Milliseconds(get("--step-ms") + (is_short ? get("--short-step-ms") : 0)));

    const StepResult result = main_->step(step);
    second_->step(step);
    check(result.skipped == (step.number() % overflow_every == 0), "the wrong step is skipped");
    const int repeats = get("--tp") * get("--cp") * get("--pp");
    if (get("--commit") != 0) {
      step.commit();
      ledger_[0] += sums[0] / repeats;
      if (step.number() == get("--tear-at") && is_last_rank() && job_.generation() == 0) {
        throw std::runtime_error("a bad update");
      }
      return log(step.number(), result.loss);
    }
    step.on_update([this, sum = sums[0] / repeats] { ledger_[0] += sum; });
    step.on_commit([this, number = step.number(), loss = result.loss] { log(number, loss); });
    if (step.number() != get("--bad-hook-at")) return;
    step.on_commit([this] {
      if (get("--hook-exits") != 0) std::exit(0);
      throw std::runtime_error("a bad hook");
    });
  }

  /// Aborts unless the protected state equals what a serial run through the same steps would give.
  void check_state(Step& step) {
    if (serial_.step >= step.number()) serial_ = {};
    for (; serial_.step + 1 < step.number(); ++serial_.step) {
      for (int n = ramp(serial_.consumed); n > 0; --n) serial_.ledger += hash(serial_.consumed++);
    }
    // A body may see damage in replicated state, which is verified only before the vote.
    const auto check_if_committed = [&](bool holds, const char* what) {
      if (!holds) step.on_commit([what] { check(false, what); });
    };
    check_if_committed(secret_[0] == secret, "what start-up computed is lost");
    check(job_.step() == serial_.step && cursor_[steps_begun] == serial_.step, "the step count");
    check_if_committed(job_.consumed_microbatches() == serial_.consumed,
                       "the consumed microbatches");
    for (const MicrobatchId id : step.microbatches()) {
      const std::int64_t index = id - serial_.consumed;
      check(id == no_microbatch || (index >= 0 && index < step.global_microbatches()), "a share");
    }
    const int length = get("--run-length");
    check_if_committed(length == 0 || runs_[0] == serial_.step / length, "a write between runs");
    check(cursor_[next_microbatch] == serial_.consumed, "the data cursor");
    check_if_committed(ledger_[0] == serial_.ledger, "a microbatch was skipped or repeated");
    check(own_[generator] == hash(own_[first_holder] + own_[draws]), "the generator is torn");
    // A rank that is added by growth, or by a resume at a larger size, starts with its member's own
    // generator, and checkpoints keep that. So the generator must be of this step only on a rank
    // that ran the previous step, or that has replaced such a rank.
    const bool is_replacement = logged_step_ == 0 && own_[draws] > 0 && cursor_[was_short] == 0;
    const bool continues = logged_step_ == serial_.step || is_replacement;
    check(!continues || own_[drawn_in] == serial_.step, "the generator is of another step");
  }

  void misbehave(std::int64_t step) {
    if (get("--chatter") != 0) std::printf("computing step %ld\n", step);
    if (!is_last_rank()) return;
    const bool is_whole = job_.world_size() == job_.options().world_size;
    if (step == get("--oom-at") && is_whole && settings_["--times"]-- > 0) throw std::bad_alloc();
    if (step == get("--mismatch-at")) job_.world().barrier();
    if (step == get("--throw-at") && job_.generation() == 0)
      throw std::runtime_error("a bad batch");
    if (step == get("--exit-at") && is_whole) std::_Exit(0);
    if (step == get("--abort-at") && settings_["--times"]-- > 0) job_.abort("a bad batch");
    if (step == get("--precision-at") && settings_["--times"]-- > 0) {
      job_.roll_back(get("--back-to"), "the loss has spiked");
    }
  }

  /// A value that has passed through every group of the model, and depends on all their weights.
  std::int64_t forward(const Step& step, MicrobatchId id) {
    const Mesh mesh = job_.mesh();
    std::array value{hash(step.seed(id)) + std::lround(weights_[0] * 1e6F)};
    const Group pp = job_.group("pp");
    std::array<std::int64_t, 1> received{};
    if (pp.rank() > 0) pp.recv(received, pp.rank() - 1);
    value[0] += received[0];
    if (mesh.shape().tp > 1) job_.group("tp").all_reduce(value);
    if (mesh.shape().cp > 1) job_.group("cp").all_reduce(value);
    if (pp.rank() + 1 < pp.size()) pp.send(value, pp.rank() + 1);
    return id == no_microbatch ? 0 : 1 + hash(value[0]);
  }

  void backward(const Step& step, MicrobatchId id) {
    const std::int64_t activation = forward(step, id);
    const auto scale = static_cast<float>(main_->loss_scale());
    const auto gradient = [&](const auto& values, std::int64_t key, float factor) {
      std::vector<float> terms = noise(values.size(), key);
      for (std::size_t i = 0; i < terms.size(); ++i) {
        terms[i] = (static_cast<float>(values[i]) - terms[i]) * factor;
      }
      return terms;
    };

    const Group ep = job_.group("ep");
    std::vector<std::int64_t> routed(ep.size(), activation);
    if (ep.size() > 1) ep.all_to_all(routed, routed);
    for (const std::int64_t key : routed) {
      if (key != 0) main_->accumulate(step, 1, gradient(experts_, key, scale));
    }
    if (id == no_microbatch) return;

    std::vector<float> dense = gradient(weights_, activation, scale);
    const Coordinates at = job_.mesh().coordinates(job_.rank());
    if (at.tp == 0 && at.cp == 0 && at.pp == get("--pp") - 1) {
      main_->add_loss(step, std::abs(dense.front() / scale) + std::abs(dense.back() / scale));
    }
    if (step.number() % overflow_every == 0 && id == serial_.consumed) {
      dense.back() = std::numeric_limits<float>::infinity();
    }
    main_->accumulate(step, 0, dense);
    second_->accumulate(step, 0, gradient(halves_, activation, 1));
  }

  void log(std::int64_t step, double loss) {
    logged_step_ = step;
    const std::chrono::duration<double> now = std::chrono::steady_clock::now().time_since_epoch();
    const std::string name = "steps/" + std::to_string(::getpid()) + ".jsonl";
    const int file = ::open(name.c_str(), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0644);
    ::dprintf(file,
              R"({"step": %ld, "generation": %u, "rank": %d, "world": %d, "pid": %d, )"
              R"("loss": %.17g, "time": %.6f, "first_holder": %ld})"
              "\n",
              step, job_.generation(), job_.rank(), job_.world_size(), ::getpid(), loss,
              now.count(), own_[first_holder]);
    ::close(file);
  }

  Job& job_;
  Settings settings_;
  std::int64_t logged_step_ = 0;
  struct {
    std::int64_t step, consumed, ledger;
  } serial_{};

  std::array<std::int64_t, 1> secret_{};
  std::array<std::int64_t, 1> ledger_{};
  std::array<std::int64_t, 1> runs_{};  ///< The calls of run() that have returned.
  std::array<std::int64_t, 4> cursor_{};
  std::array<std::int64_t, 4> own_{};
  std::array<std::int64_t, 1> extra_{};
  std::vector<float> weights_;
  std::vector<float> experts_;
  std::vector<float> frozen_;
  std::vector<BFloat16> halves_;
  std::vector<Registration> kept_;
  std::optional<ReplicaOptimizer> main_;
  std::optional<ReplicaOptimizer> second_;
};

void run(const Settings& settings) {
  std::filesystem::create_directories("steps");
  Options options = Options::from_environment();
  options.handle_signals = settings.at("--signals") != 0;
  Job job = Job::join(options);
  Trainer trainer(job, settings);
  try {
    if (trainer.train()) trainer.save();
  } catch (const std::runtime_error& error) {
    if (settings.at("--catch") == 0) throw;
    say(error.what());
  }
}

}  // namespace
}  // namespace regroup::chaos

/// Replaces the C library's fsync(). With delayed allocation, this is where a full disk is
/// reported. Otherwise it does nothing, because no test needs its files to survive a power cut.
extern "C" int fsync(int fd) {
  const auto is_in_folder = [fd] {
    const auto path = std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(fd));
    return path.native().find("/saved/") != std::string::npos;
  };
  if (!regroup::chaos::disk_is_full && !(regroup::chaos::folder_is_full && is_in_folder()))
    return 0;
  errno = ENOSPC;
  return -1;
}

extern "C" int access(const char* name, int type) noexcept {
  if (!regroup::chaos::folder_is_read_only || (type & W_OK) == 0) {
    return ::faccessat(AT_FDCWD, name, type, 0);
  }
  errno = EROFS;
  return -1;
}

extern "C" int rename(const char* from, const char* to) noexcept {  // NOLINT(*-parameter-name)
  if (regroup::chaos::refuses_revocations && std::strstr(to, "went-back-to") != nullptr) {
    errno = EROFS;
    return -1;
  }
  if (!regroup::chaos::has_no_rename || std::string_view(to).find("/saved/") == std::string::npos) {
    return ::renameat(AT_FDCWD, from, AT_FDCWD, to);
  }
  errno = ENOSYS;
  return -1;
}

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): that is under test.
  const auto program = [&] { regroup::chaos::run(regroup::chaos::parse(argc, argv)); };
  if (std::getenv("UNGUARDED") == nullptr) return regroup::guarded_main(program);
  program();
}
