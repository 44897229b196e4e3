#include "tools/metrics/exposition.hpp"

#include <fmt/core.h>

#include <map>
#include <string_view>

#include "recovery/protocol/messages.hpp"
#include "regroup/errors.hpp"
#include "src/trace/clock.hpp"

namespace regroup::metrics {
namespace {

using trace::seconds;
using trace::Status;

/// Formats one label. `value` is valid UTF-8, because it has come through JSON.
std::string label(std::string_view name, std::string_view value) {
  std::string text = fmt::format("{}=\"", name);
  for (const char c : value) {
    if (c == '\\' || c == '"' || c == '\n') text += '\\';
    text += c == '\n' ? 'n' : c;
  }
  return text + '"';
}

/// Builds the text of one scrape.
class Page {
 public:
  /// Begins a metric family. A name that ends in _total makes a counter, and any other a gauge.
  Page& family(std::string_view name, std::string_view help) {
    name_ = fmt::format("regroup_{}", name);
    text_ += fmt::format("# HELP {0} {1}\n# TYPE {0} {2}\n", name_, help,
                         name.ends_with("_total") ? "counter" : "gauge");
    return *this;
  }

  void sample(auto value, std::string_view labels = {}) {
    text_ += labels.empty() ? fmt::format("{} {}\n", name_, value)
                            : fmt::format("{}{{{}}} {}\n", name_, labels, value);
  }

  std::string take() { return std::move(text_); }

 private:
  std::string name_;
  std::string text_;
};

void add_job(Page& page, const Status& status) {
  page.family("state", "1 for what the job is doing.");
  for (const char* state :
       {"gathering", "training", "recovering", "waiting", "paused", "saving", "ended"}) {
    page.sample(status.state == state ? 1 : 0, label("state", state));
  }
  page.family("step", "The last committed step.").sample(status.step);
  page.family("generation", "The present generation.").sample(status.generation);
  page.family("ranks", "The size of the world.").sample(status.world);
  page.family("wanted_ranks", "The size that the job started with.").sample(status.wanted_world);
  page.family("spares", "Members that wait for a rank.").sample(status.spares);
  page.family("mesh_size", "The size of an axis of the mesh.");
  for (const auto& [axis, size] : status.mesh) page.sample(size, label("axis", axis));
  page.family("tolerable_losses", "How many can be lost at once with a copy of all state left.");
  if (status.member_losses >= 0) page.sample(status.member_losses, label("domain", "member"));
  if (status.host_losses >= 0) page.sample(status.host_losses, label("domain", "host"));

  // Every cause starts at 0. If a counter first appeared at 1, Prometheus's increase() would miss
  // the first fault.
  std::map<std::string, std::int64_t> faults = status.faults;
  for (int number = 0; number <= UINT8_MAX; ++number) {
    const auto cause = static_cast<Cause>(number);
    if (cause != Cause::membership && to_string(cause) != "unknown")
      faults.emplace(to_string(cause), 0);
  }
  page.family("faults_total", "Faults that this coordinator has seen.");
  for (const auto& [cause, count] : faults) page.sample(count, label("cause", cause));
  std::map<std::string, std::int64_t> verdicts = status.verdicts;
  for (const char* name : protocol::Verdict::names) verdicts.emplace(name, 0);
  page.family("verdicts_total", "Verdicts on steps that went on without a recovery.");
  for (const auto& [verdict, count] : verdicts) page.sample(count, label("verdict", verdict));
  page.family("recoveries_total", "Recoveries that this coordinator has led.")
      .sample(status.recoveries);
  page.family("recovery_seconds_total", "The time that those took.")
      .sample(seconds(status.recovery_time));
}

void add_members(Page& page, const Status& status) {
  const auto id = [](const Status::Member& member) {
    return label("member", std::to_string(static_cast<std::uint32_t>(member.member)));
  };
  page.family("member_info", "Who a member is. Its rank is -1 while it has none.");
  for (const Status::Member& member : status.members) {
    page.sample(
        1, fmt::format("{},{},{},{},{}", id(member), label("rank", std::to_string(member.rank)),
                       label("host", member.host), label("device", member.device),
                       label("pid", std::to_string(member.pid))));
  }
  page.family("member_step", "The last step that a member has committed.");
  for (const Status::Member& member : status.members) page.sample(member.step, id(member));
  page.family("member_silence_seconds", "The time since a member was last heard.");
  for (const Status::Member& member : status.members)
    page.sample(seconds(member.silence), id(member));
  page.family("member_late_seconds", "How late a straggler is in each step; 0 for other members.");
  for (const Status::Member& member : status.members) page.sample(seconds(member.late), id(member));
  page.family("member_phase", "1 for the long phase that a member's application has marked.");
  for (const Status::Member& member : status.members) {
    if (!member.phase.empty()) page.sample(1, id(member) + ',' + label("phase", member.phase));
  }
}

}  // namespace

std::string expose(const std::optional<Status>& status) {
  Page page;
  page.family("up", "Whether the job's coordinator answers.").sample(status ? 1 : 0);
  if (status) {
    add_job(page, *status);
    add_members(page, *status);
  }
  return page.take();
}

}  // namespace regroup::metrics
