#include "tests/chaos/journals.hpp"

#include <algorithm>
#include <fstream>
#include <stdexcept>

namespace regroup::chaos {

std::ostream& operator<<(std::ostream& out, const Culprit& culprit) {
  return out << to_string(culprit.cause) << ": rank " << culprit.rank << ", member "
             << culprit.member;
}

Journals::Journals(const std::filesystem::path& run_dir) {
  std::error_code none_yet;
  for (const auto& entry :
       std::filesystem::directory_iterator(run_dir / trace::folder_name, none_yet)) {
    if (entry.path().extension() != trace::journal_suffix) continue;
    std::ifstream file(entry.path());
    std::vector<std::string> lines;
    // A last line with no line break is still being written.
    for (std::string line; std::getline(file, line) && !file.eof();) lines.push_back(line);
    if (lines.empty()) continue;
    const trace::Preamble preamble = trace::parse_preamble(lines.front());
    lines.erase(lines.begin());
    files_.push_back({preamble.role == "coordinator" ? Role::coordinator : Role::member,
                      preamble.pid, std::move(lines)});
  }
}

bool Journals::exist() const {
  return std::ranges::count(files_, Role::coordinator, &File::role) > 0;
}

/// All processes of a test read the same monotonic clock, so their times can be compared.
template <class Event>
std::vector<Journals::Entry<Event>> Journals::entries(Role role) const {
  if (!exist()) throw std::logic_error("the job has no journal; was it given a run folder?");
  std::vector<Entry<Event>> found;
  for (const File& file : files_) {
    if (file.role != role) continue;
    for (const std::string& line : file.lines) {
      const trace::Stamped stamped = trace::parse_event(line).value();
      const auto* event = std::get_if<Event>(&stamped.event);
      if (event == nullptr) continue;
      const auto later = std::ranges::upper_bound(found, stamped.time, {}, &Entry<Event>::time);
      found.insert(later, {stamped.time, file.pid, *event});
    }
  }
  return found;
}

template <class Event>
std::vector<Event> Journals::events(Role role) const {
  std::vector<Event> found;
  for (const Entry<Event>& entry : entries<Event>(role)) found.push_back(entry.event);
  return found;
}

std::set<int> Journals::members() const {
  std::set<int> ids;
  for (const auto& joined : events<trace::Joined>()) ids.insert(static_cast<int>(joined.member));
  return ids;
}

std::vector<trace::Faulted> Journals::faults() const { return events<trace::Faulted>(); }

std::vector<trace::Faulted> Journals::faults(Cause cause) const {
  std::vector<trace::Faulted> found = faults();
  std::erase_if(found,
                [&](const trace::Faulted& fault) { return fault.cause != to_string(cause); });
  return found;
}

std::vector<Culprit> Journals::culprits() const {
  std::vector<Culprit> found;
  for (const trace::Faulted& fault : faults()) {
    if (fault.rank < 0 && fault.member == MemberId::none) continue;
    int cause = 0;
    while (to_string(static_cast<Cause>(cause)) != fault.cause) {
      if (++cause > UINT8_MAX) throw std::runtime_error("there is no cause called " + fault.cause);
    }
    found.push_back({static_cast<Cause>(cause), fault.rank, static_cast<int>(fault.member)});
  }
  return found;
}

std::vector<std::string> Journals::evidence(Cause cause, Rank rank) const {
  std::vector<std::string> texts;
  for (const trace::Faulted& fault : faults(cause)) {
    if (fault.rank == rank) texts.push_back(fault.evidence);
  }
  return texts;
}

std::vector<std::string> Journals::strategies() const {
  std::vector<std::string> names;
  for (const auto& decided : events<trace::Decided>()) names.push_back(decided.strategy);
  return names;
}

std::vector<trace::Decided> Journals::decisions(const std::string& strategy) const {
  std::vector<trace::Decided> found = events<trace::Decided>();
  std::erase_if(found, [&](const trace::Decided& decided) { return decided.strategy != strategy; });
  return found;
}

std::vector<trace::Stack> Journals::stacks() const { return events<trace::Stack>(); }

std::vector<trace::Straggled> Journals::stragglers() const { return events<trace::Straggled>(); }

/// A coordinator records a member's arrival before it admits that member. A successor records
/// all arrivals again when it takes over, including that of the member in its own process. So a
/// failover shows as a process that records its own arrival after it has joined.
int Journals::failovers() const {
  const auto admissions = entries<trace::Joined>(Role::member);
  int count = 0;
  for (const auto& arrival : entries<trace::Joined>(Role::coordinator)) {
    if (arrival.event.pid != arrival.writer) continue;
    const auto own = std::ranges::find(admissions, arrival.writer, &Entry<trace::Joined>::writer);
    if (own != admissions.end() && own->time < arrival.time) ++count;
  }
  return count;
}

std::optional<Terminated::Reason> Journals::ending() const {
  const std::vector<trace::Ended> endings = events<trace::Ended>();
  if (endings.empty()) return std::nullopt;
  for (int number = 0; number <= UINT8_MAX; ++number) {
    const auto reason = static_cast<Terminated::Reason>(number);
    if (trace::Ended::of(reason, {}).reason == endings.back().reason) return reason;
  }
  throw std::runtime_error("there is no ending called " + endings.back().reason);
}

std::vector<std::int64_t> Journals::recoveries() const {
  std::vector<std::int64_t> steps;
  // Every rank records each recovery, and all do so before the next generation can recover.
  std::optional<Generation> last;
  for (const auto& recovered : events<trace::Recovered>(Role::member)) {
    if (last != recovered.generation) steps.push_back(recovered.step);
    last = recovered.generation;
  }
  return steps;
}

int Journals::standbys() const {
  const std::vector<trace::Entered> phases = events<trace::Entered>(Role::member);
  return static_cast<int>(
      std::ranges::count(phases, trace::Phase::standby, &trace::Entered::phase));
}

std::set<std::string> Journals::scalars() const {
  std::set<std::string> names;
  for (const auto& steps : events<trace::Steps>(Role::member)) {
    for (const auto& [name, summary] : steps.scalars) names.insert(name);
  }
  return names;
}

std::set<std::string> Journals::long_phases() const {
  std::set<std::string> names;
  for (const auto& phase : events<trace::Marked>(Role::member)) names.insert(phase.name);
  return names;
}

}  // namespace regroup::chaos
