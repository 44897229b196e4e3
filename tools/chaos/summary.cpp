#include "tools/chaos/summary.hpp"

#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "src/base/units.hpp"
#include "tools/report/journals.hpp"
#include "tools/report/text.hpp"
#include "tools/table.hpp"

namespace regroup::tools::chaos {
namespace {

Row row_of(std::string_view name, const Count& count) {
  return {std::string(name), std::to_string(count.fired), std::to_string(count.in_recovery),
          std::to_string(count.missed), std::to_string(count.withheld)};
}

}  // namespace

Count Summary::total() const {
  Count sum;
  for (const auto& [kind, count] : kinds) {
    sum = {sum.fired + count.fired, sum.in_recovery + count.in_recovery, sum.missed + count.missed,
           sum.withheld + count.withheld};
  }
  return sum;
}

void Summary::read_journals(const std::filesystem::path& folder, std::int64_t first_launch) {
  if (!is_directory(folder / trace::folder_name)) return;
  std::vector<std::string> flaws;
  for (const report::JournalFile& journal : report::read_journals(folder, flaws)) {
    if (journal.is_member() || journal.identity.launch < first_launch) continue;
    std::map<MemberId, int> pids;
    journal.each<trace::Joined>(
        [&](Duration, const trace::Joined& joined) { pids[joined.member] = joined.pid; });
    journal.each<trace::Decided>(
        [&](Duration, const trace::Decided& decided) { ++strategies[decided.strategy]; });
    journal.each<trace::Faulted>([&](Duration, const trace::Faulted& fault) {
      ++causes[fault.cause];
      for (Finding& finding : findings) {
        if (finding.pid == 0 || finding.pid != pids[fault.member] || fault.cause == "died")
          continue;
        finding.text +=
            fmt::format("; the coordinator noted '{}': {}", fault.cause, fault.evidence);
      }
    });
  }
}

void Summary::print() const {
  std::vector<Row> counts{{"KIND", "FIRED", "IN A RECOVERY", "MISSED", "WITHHELD"}};
  for (const auto& [kind, count] : kinds) counts.push_back(row_of(regroup::to_string(kind), count));
  counts.push_back(row_of("all", total()));
  fmt::print("\n");
  print_table(counts);

  std::vector<Row> lines{
      {"job", fmt::format("{} in {}, started {}", report::count_of(step, "step"),
                          format_duration(duration), report::count_of(launches, "time"))},
      {"decisions", format_counts(strategies)}};
  for (const Finding& finding : findings) lines.push_back({"FAILED", finding.text});
  if (findings.empty()) {
    lines.push_back({"passed", fmt::format("no hang, no survivor lost{}",
                                           compared ? ", and the fault-free result" : "")});
  }
  if (!run_dir.empty()) lines.push_back({"run folder", run_dir});
  fmt::print("\n");
  print_table(lines);
  fmt::print("\nTo inject the same faults again:\n{}\n", replay);
}

void Summary::print_json() const {
  using Object = nlohmann::ordered_json;
  Object by_kind = Object::object();
  for (const auto& [kind, count] : kinds) {
    by_kind[std::string(regroup::to_string(kind))] = {{"fired", count.fired},
                                                      {"in_recovery", count.in_recovery},
                                                      {"missed", count.missed},
                                                      {"withheld", count.withheld}};
  }
  Object by_moment = Object::object();
  for (const auto& [moment, count] : moments) by_moment[std::string(name_of(moment))] = count;
  Object problems = Object::array();
  for (const Finding& each : findings)
    problems.push_back({{"kind", each.kind}, {"text", each.text}});
  const Object all{{"passed", findings.empty()},
                   {"seed", seed},
                   {"fired", total().fired},
                   {"kinds", by_kind},
                   {"points", by_moment},
                   {"in_bursts", in_bursts},
                   {"in_first_launch", in_first_launch},
                   {"overwhelming", overwhelming},
                   {"causes", causes},
                   {"strategies", strategies},
                   {"launches", launches},
                   {"failed_starts", failed_starts},
                   {"starved_starts", starved_starts},
                   {"fall_backs", fall_backs},
                   {"step", step},
                   {"seconds", std::chrono::duration<double>(duration).count()},
                   {"compared", compared},
                   {"findings", problems},
                   {"run_dir", run_dir.string()},
                   {"replay", replay}};
  fmt::print("{}\n", all.dump(-1, ' ', false, Object::error_handler_t::replace));
}

}  // namespace regroup::tools::chaos
