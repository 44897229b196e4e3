#include "recovery/job/step_ledger.hpp"

#include <algorithm>
#include <bit>

namespace regroup {

void StepLedger::declare(StateTable& table, std::string name) {
  StateEntry entry{{std::move(name), protocol::StateKind::rewound, "world", DataType::int64, 1},
                   Buffer(words_)};
  entry.declaration.resizable = true;
  entry.is_optional = true;
  entry.resize = [this](std::size_t count) {
    words_.resize(count);
    return Buffer(words_);
  };
  entry_ = table.add(std::move(entry));
}

std::vector<StepLedger::Pair> StepLedger::rows_of(Kind kind) const {
  std::vector<Pair> pairs;
  for (std::size_t i = 0; i + row <= words_.size(); i += row) {
    if (words_[i] == static_cast<int>(kind)) pairs.push_back({words_[i + 1], words_[i + 2]});
  }
  return pairs;
}

/// If there are `most` rows of that kind already, the oldest goes.
void StepLedger::add(Kind kind, Pair pair, int most) {
  if (std::ssize(rows_of(kind)) >= most) {
    auto oldest = words_.begin();
    while (*oldest != static_cast<int>(kind)) oldest += row;
    words_.erase(oldest, oldest + row);
  }
  words_.insert(words_.end(), {static_cast<int>(kind), pair[0], pair[1]});
  entry_->memory = Buffer(words_);
}

void StepLedger::add_skipped(std::int64_t step) {
  for (std::size_t i = 0; i + row <= words_.size(); i += row) {
    if (words_[i] != static_cast<int>(Kind::skipped) || words_[i + 2] != step - 1) continue;
    words_[i + 2] = step;
    return;
  }
  add(Kind::skipped, {step, step}, most_stretches);
}

std::vector<std::int64_t> StepLedger::skipped_steps() const {
  std::vector<std::int64_t> steps;
  for (const auto& [first, last] : rows_of(Kind::skipped)) {
    for (std::int64_t step = first; step <= last; ++step) steps.push_back(step);
  }
  return steps;
}

std::int64_t StepLedger::skipped_up_to(std::int64_t step) const {
  const std::vector<Pair> stretches = rows_of(Kind::skipped);
  return stretches.empty() || stretches.back()[1] != step ? 0 : step - stretches.back()[0] + 1;
}

void StepLedger::add_bad(MicrobatchRange range) {
  add(Kind::bad, {range.begin, range.end}, most_stretches);
}

std::vector<MicrobatchRange> StepLedger::bad() const {
  std::vector<MicrobatchRange> ranges;
  for (const auto& [begin, end] : rows_of(Kind::bad)) ranges.push_back({begin, end});
  return ranges;
}

void StepLedger::add_sizes(Sizes sizes) { add(Kind::sizes, std::bit_cast<Pair>(sizes), window); }

std::optional<StepLedger::Sizes> StepLedger::largest() const {
  const std::vector<Pair> recent = rows_of(Kind::sizes);
  if (std::ssize(recent) < least_window) return std::nullopt;
  Sizes largest{};
  for (const Pair& each : recent) {
    const auto sizes = std::bit_cast<Sizes>(each);
    largest = {std::max(largest[0], sizes[0]), std::max(largest[1], sizes[1])};
  }
  return largest;
}

}  // namespace regroup
