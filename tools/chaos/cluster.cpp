#include "tools/chaos/cluster.hpp"

#include <sys/prctl.h>
#include <sys/wait.h>

#include <csignal>
#include <random>

#include "src/base/log.hpp"
#include "src/base/units.hpp"
#include "tools/chaos/network.hpp"
#include "tools/job_selection.hpp"

namespace regroup::tools::chaos {
namespace {

using namespace std::chrono_literals;

class Cluster {
 public:
  Cluster(int hosts, const RunArguments& job, const Rules& rules, Summary& summary)
      : job_(job),
        rules_(rules),
        summary_(summary),
        dice_(summary.seed),
        network_(hosts),
        nodes_(hosts) {
    ::prctl(PR_SET_CHILD_SUBREAPER, 1);
    sigemptyset(&interrupts_);
    for (const int number : {SIGINT, SIGTERM, SIGHUP}) sigaddset(&interrupts_, number);
    ::pthread_sigmask(SIG_BLOCK, &interrupts_, nullptr);

    export_variables(job.variables);
    export_variables({{FaultBoard::variable, board_.name()}, {"UCX_NET_DEVICES", std::nullopt}});
    options_ = Options::from_environment();
    if (options_.job_key.empty()) options_.job_key = random_key();
    if (options_.checkpoint_dir.empty()) options_.checkpoint_dir = job.run_dir / "checkpoints";
    options_.master = to_string(Address{Network::ip(0), RunArguments::default_master_port});
    options_.coordinator =
        to_string(Address{Network::ip(0), RunArguments::default_master_port + 1});
    export_variables({{"REGROUP_JOB_KEY", options_.job_key},
                      {"REGROUP_CHECKPOINT_DIR", options_.checkpoint_dir}});
  }

  int run() {
    for (int host = 0; host < hosts(); ++host) start(host);
    std::optional<trace::Status> status = await_whole();
    while (status && summary_.total().fired < rules_.faults) {
      const std::set<MemberId> before = members_of(*status);
      const std::optional<std::string> harmless = strike(*status);
      status = await_whole();
      if (status && harmless && members_of(*status) != before) {
        fail("death", *harmless + " has cost the job a member");
        return 1;
      }
      if (status) struck_.clear();
    }
    await("its end", [] { return false; });
    return conclude();
  }

 private:
  using Clock = std::chrono::steady_clock;

  struct Node {
    int launcher = 0;
    std::optional<int> status;
  };

  int hosts() const { return static_cast<int>(nodes_.size()); }
  int below(int limit) { return static_cast<int>(dice_() % limit); }
  void fail(const char* kind, std::string text) {
    summary_.findings.push_back({kind, std::move(text)});
  }

  static std::set<MemberId> members_of(const trace::Status& status) {
    std::set<MemberId> ranks;
    for (const auto& each : status.members) {
      if (each.rank >= 0) ranks.insert(each.member);
    }
    return ranks;
  }

  void start(int host) {
    std::vector<std::string> command{"env", fmt::format("REGROUP_HOST_ID=host{}", host),
                                     std::filesystem::read_symlink("/proc/self/exe"), "run"};
    for (const auto& [flag, value] : {std::pair("--nnodes", hosts()),
                                      {"--node-rank", host},
                                      {"-n", job_.workers},
                                      {"--spares", job_.spares},
                                      {"--max-restarts", job_.max_restarts}}) {
      command.insert(command.end(), {flag, std::to_string(value)});
    }
    command.insert(command.end(),
                   {"--master-addr", Network::ip(0), "--run-dir", job_.run_dir, "--"});
    command.insert(command.end(), job_.command.begin(), job_.command.end());
    nodes_[host] = {network_.start(host, command)};
  }

  /// Lets a moment pass, and notes what has happened in it.
  void watch() {
    const timespec moment{0, Duration(10ms).count()};
    if (::sigtimedwait(&interrupts_, nullptr, &moment) > 0) fail("interrupted", "interrupted");
    int status = 0;
    for (int pid = 0; (pid = ::waitpid(-1, &status, WNOHANG)) > 0;) {
      const auto node = std::ranges::find(nodes_, pid, &Node::launcher);
      if (node != nodes_.end()) node->status = WIFEXITED(status) ? WEXITSTATUS(status) : 1;
    }
    summary_.step = board_.progress().furthest;
  }

  bool is_over() const {
    return !summary_.findings.empty() ||
           std::ranges::any_of(nodes_, [](const Node& node) { return node.status.has_value(); });
  }

  /// False if the job ends first, or hangs. It may take as long as it likes while it `trains_on`.
  bool await(const char* what, const std::function<bool()>& condition, bool trains_on = true) {
    Clock::time_point since = Clock::now();
    for (std::int64_t step = summary_.step; !is_over(); watch()) {
      if (condition()) return true;
      if (trains_on && std::exchange(step, summary_.step) != summary_.step) since = Clock::now();
      if (Clock::now() < since + rules_.patience) continue;
      fail("hang", fmt::format("the job has not come to {} in {}, after step {}", what,
                               format_duration(rules_.patience), summary_.step));
    }
    return false;
  }

  void pass(Duration time) {
    for (const auto end = Clock::now() + time; Clock::now() < end && !is_over();) watch();
  }

  std::optional<trace::Status> ask() const try {
    return query_status(options_);
  } catch (const std::runtime_error& error) {
    log::debug("{}", error.what());
    return std::nullopt;
  }

  /// And then for some steps of calm.
  std::optional<trace::Status> await_whole() {
    std::optional<trace::Status> status;
    const auto is_whole = [&] {
      status = ask();
      return status && status->state == "training" && status->world == status->wanted_world &&
             std::ssize(members_of(*status)) == status->world;
    };
    do {
      if (!await("its full size", is_whole, false)) return std::nullopt;
      const std::int64_t calm = board_.progress().furthest + 2 + below(2 * rules_.menu.every);
      if (!await("another step", [&] { return summary_.step >= calm; })) return std::nullopt;
    } while (!is_whole());
    return status;
  }

  Kind draw_kind() {
    std::vector<Kind> urn;
    for (const auto& [kind, weight] : rules_.menu.kinds) urn.insert(urn.end(), weight, kind);
    return urn[below(static_cast<int>(urn.size()))];
  }

  /// Deals one fault, and ends it. Returns its description if it must not have cost a member.
  std::optional<std::string> strike(const trace::Status& status) {
    const Kind kind = draw_kind();
    const int host = below(hosts());
    const int other = (host + 1 + below(hosts() - 1)) % hosts();
    const int reach = kind == Kind::lose ? 0 : below(3);  // One host, one link, or all.
    const bool is_long = kind == Kind::lose || (kind != Kind::flap && below(2) == 0);
    const bool is_waited_out = reach == 2 && hosts() > 2;
    if (is_long && !is_waited_out && status.host_losses < 1 && !rules_.reckless) {
      ++summary_.kinds[kind].withheld;
      return std::nullopt;
    }
    std::vector<Network::Path> paths;
    for (int from = 0; from < hosts(); ++from) {
      for (int to = 0; to < hosts(); ++to) {
        const std::array is_hit{from == host || to == host, from == host && to == other, true};
        if (from != to && is_hit[reach]) paths.emplace_back(from, to);
      }
    }
    const std::array places{fmt::format("host {}", host),
                            fmt::format("the link from host {} to host {}", host, other),
                            std::string("the whole network")};
    const std::string text =
        fmt::format("a {} {} of {}", is_long ? "long" : "short", to_string(kind), places[reach]);
    ++summary_.kinds[kind].fired;
    ++summary_.moments[Moment()];
    log::info("fault {}: {}", summary_.total().fired, text);
    for (const auto& [from, to] : is_long ? paths : decltype(paths)()) struck_.insert({from, to});

    const Clock::time_point began = Clock::now();
    const Duration timeout = options_.heartbeat_timeout;
    if (kind == Kind::lose) {
      lose(host, paths, status.world);
    } else if (kind == Kind::flap) {
      for (const auto end = began + timeout * 3 / 4;
           Clock::now() + timeout / 4 < end && !is_over();) {
        black_out(paths, below(2) == 0, timeout * below(100) / 800);
        pass(timeout * below(100) / 800);
      }
    } else {
      black_out(paths, kind == Kind::reject,
                timeout * (is_long ? 150 + below(500) : 5 + below(75)) / 100);
    }
    const bool was_short = kind != Kind::lose && Clock::now() < began + timeout;
    return was_short || is_waited_out ? std::optional(text) : std::nullopt;
  }

  void black_out(std::span<const Network::Path> paths, bool rejects, Duration time) {
    network_.block(paths, rejects);
    pass(time);
    network_.heal();
  }

  /// By a power cut, of which nobody is told, or by a crash of its processes. It comes back with
  /// the same command, at once or when the job has gone on without it.
  void lose(int host, std::span<const Network::Path> paths, int world) {
    if (below(2) == 0) network_.block(paths, false);
    network_.switch_off(host);
    nodes_[host] = {};
    if (below(2) == 0) {
      await(
          "a smaller size",
          [&] {
            const auto status = ask();
            return status && status->state == "training" && status->world < world;
          },
          false);
    }
    network_.heal();
    if (!is_over()) start(host);
  }

  /// Whether the job has finished while the last fault may have kept that node out of it.
  bool is_excused(int host) const {
    return struck_.contains(host) && std::ranges::count(nodes_, 0, &Node::status) > 0;
  }

  /// A node that is left out would wait for a job that has ended, so it gets only a moment.
  void await_exit(int host, Clock::time_point deadline) {
    const Node& node = nodes_[host];
    while (!node.status && node.launcher != 0 && Clock::now() < deadline &&
           summary_.findings.empty()) {
      watch();
      if (is_excused(host))
        deadline = std::min(deadline, Clock::now() + options_.heartbeat_timeout);
    }
  }

  int conclude() {
    const Clock::time_point deadline = Clock::now() + rules_.patience;
    for (int host = 0; host < hosts(); ++host) await_exit(host, deadline);
    for (int host = 0; host < hosts() && summary_.findings.empty(); ++host) {
      const std::optional<int> status = nodes_[host].status;
      if (status == 0 || is_excused(host)) continue;
      status ? fail("exit", fmt::format("node {} exited with status {}", host, *status))
             : fail("hang", fmt::format("node {} has not ended with the job", host));
      return status.value_or(1);
    }
    return summary_.findings.empty() ? 0 : 1;
  }

  const RunArguments& job_;
  const Rules& rules_;
  Summary& summary_;
  std::mt19937_64 dice_;
  const FaultBoard board_ = FaultBoard::create(false);
  Network network_;
  std::vector<Node> nodes_;
  sigset_t interrupts_{};
  Options options_;
  std::set<int> struck_;  ///< Until the job is whole again.
};

}  // namespace

int run_on_hosts(int hosts, const RunArguments& job, const Rules& rules, Summary& summary) {
  ++summary.launches;
  return Cluster(hosts, job, rules, summary).run();
}

}  // namespace regroup::tools::chaos
