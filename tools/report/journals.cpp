#include "tools/report/journals.hpp"

#include <algorithm>
#include <fstream>
#include <set>

#include "src/base/check.hpp"
#include "src/base/units.hpp"

namespace regroup::report {
namespace {

namespace fs = std::filesystem;
using namespace trace;

constexpr std::size_t max_journals = 4 * max_ranks;
constexpr std::size_t max_file_bytes = max_journal_bytes + 2 * max_line_bytes;
/// The limit for all journals together. Past it, adjacent runs of steps are merged.
constexpr std::size_t most_steps_events = 500'000;

/// Empty if there is no such file.
std::string read_file(const fs::path& path) {
  if (!fs::is_regular_file(path)) return {};
  const std::uintmax_t size = fs::file_size(path);
  if (size > max_file_bytes) {
    throw std::runtime_error(
        fmt::format("it is past the limit of {}", format_size(max_file_bytes)));
  }
  std::ifstream file(path, std::ios::binary);
  if (!file) throw_errno("it cannot be opened");
  std::string bytes(size, '\0');
  bytes.resize(file.read(bytes.data(), std::ssize(bytes)).gcount());
  return bytes;
}

/// Adds the events of one file to `journal`, and returns how many lines are damaged. A last line
/// with no line break does not count: it is still being written, or was cut off.
int read_journal(std::string_view text, JournalFile& journal) {
  int damaged = 0;
  for (bool is_first = true; !text.empty(); is_first = false) {
    const std::size_t end = text.find('\n');
    const bool is_cut = end == std::string_view::npos;
    const std::string_view line = text.substr(0, std::min(end, max_line_bytes));
    text.remove_prefix(is_cut ? text.size() : end + 1);
    try {
      if (is_first) {
        journal.preamble = parse_preamble(line);
      } else if (!trim(line).empty()) {
        if (auto stamped = parse_event(line)) journal.events.push_back(std::move(*stamped));
      }
    } catch (const std::runtime_error&) {
      if (is_cut) break;
      if (is_first) throw;
      ++damaged;
    }
  }
  return damaged;
}

/// Merges each Steps event into the previous one, unless the previous one ends at a multiple of
/// `stride`.
void merge_steps(std::vector<Stamped>& events, std::int64_t stride) {
  std::vector<Stamped> merged;
  for (Stamped& stamped : events) {
    const auto* next = std::get_if<Steps>(&stamped.event);
    auto* last = merged.empty() ? nullptr : std::get_if<Steps>(&merged.back().event);
    if (next == nullptr || last == nullptr || last->count == 0 || last->last % stride == 0 ||
        last->last != next->last - next->count) {
      merged.push_back(std::move(stamped));
      continue;
    }
    last->duration += stamped.time - std::exchange(merged.back().time, stamped.time);
    last->last = next->last;
    last->count += next->count;
    for (const auto& [name, summary] : next->scalars) last->scalars[name].add(summary);
  }
  events = std::move(merged);
}

void coarsen(std::vector<Stamped>& events, std::ptrdiff_t most) {
  const auto is_steps = [](const Stamped& each) {
    return std::holds_alternative<Steps>(each.event);
  };
  for (int shift = 1; shift < 40 && std::ranges::count_if(events, is_steps) > most; ++shift) {
    merge_steps(events, std::int64_t{1} << shift);
  }
}

std::set<std::string> list_stems(const fs::path& run_dir) {
  require(fs::is_directory(run_dir), "{} is not a folder", quote(run_dir.string()));
  const fs::path folder = run_dir / folder_name;
  require(fs::is_directory(folder), "{} holds no record of a job; name the job's --run-dir",
          quote(run_dir.string()));
  std::set<std::string> stems;
  for (fs::path path : fs::directory_iterator(folder)) {
    if (path.extension() != journal_suffix && path.extension() != older_journal_suffix) continue;
    stems.insert(path.replace_extension());
    require(stems.size() <= max_journals, "{} is past the limit of {} journals",
            quote(run_dir.string()), max_journals);
  }
  return stems;
}

}  // namespace

std::vector<JournalFile> read_journals(const fs::path& run_dir, std::vector<std::string>& flaws) {
  const std::set<std::string> stems = list_stems(run_dir);
  std::vector<JournalFile> journals;
  for (const std::string& stem : stems) {
    JournalFile journal{stem};
    for (const std::string_view suffix : {older_journal_suffix, journal_suffix}) {
      const fs::path path = stem + std::string(suffix);
      const std::string name = path.filename();
      try {
        if (const int damaged = read_journal(read_file(path), journal); damaged > 0) {
          flaws.push_back(fmt::format("{}: damaged lines are left out ({})", name, damaged));
        }
      } catch (const std::runtime_error& error) {
        flaws.push_back(fmt::format("{} is left out: {}", name, error.what()));
      }
    }
    journal.each<Joined>([&](Duration, const Joined& joined) { journal.identity = joined; });
    if (journal.identity.member == MemberId::none) continue;
    coarsen(journal.events, std::max<std::size_t>(64, most_steps_events / stems.size()));
    journals.push_back(std::move(journal));
  }
  return journals;
}

std::optional<Flight> read_flight(const JournalFile& journal, std::string* flaw) {
  try {
    const std::string bytes = read_file(journal.stem + std::string(flight_suffix));
    return parse_flight(std::as_bytes(std::span(bytes)));
  } catch (const std::runtime_error& error) {
    if (flaw != nullptr) *flaw = error.what();
    return std::nullopt;
  }
}

}  // namespace regroup::report
