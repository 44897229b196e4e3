#pragma once

#include <compare>
#include <cstdint>
#include <string>
#include <vector>

#include "regroup/state.hpp"

namespace regroup::checkpoint {

/// Checkpoints rank in this order, so what a woken, evicted member writes cannot outrank a later
/// generation's, nor an old launch's a new one's.
struct Id {
  std::uint32_t run = 0;  ///< Counts the launches that have used the folder, from 1.
  Generation generation = 0;
  std::int64_t step = 0;
  /// State can change within a step number, in sections and between calls. This is 0 right after
  /// the step, and then twice the sections since, plus 1 once the next call has begun.
  std::int64_t stage = 0;

  auto operator<=>(const Id&) const = default;
};

/// As in "step 40 (run 1, generation 0)".
std::string to_string(const Id& id);

/// One array of a job's state.
struct Array {
  std::string key;  ///< Unique in the job, and independent of the number of dp ranks.
  DataType type = DataType::uint8;
  std::uint64_t count = 0;
  std::vector<TensorInfo> contents = {};

  bool operator==(const Array&) const = default;
};

/// Throws UsageError if no checkpoint could hold `array`: a name is empty, too long or not UTF-8,
/// or one of its contents is repeated or lies outside it.
void validate(const Array& array);

/// A range of an array, and its values.
struct Piece {
  std::string key;
  std::uint64_t offset = 0;  ///< In elements.
  ConstBuffer values;
};

/// What one member contributes to a checkpoint. A checkpoint is complete once it has a part from
/// each place, and its pieces cover every array that any part lists. Pieces may overlap.
struct Part {
  Id id;
  MemberId writer = MemberId::none;
  std::string mesh;  ///< The split of the model, which a job that loads it must share.
  int place = 0;     ///< Which share of the model (tp, pp and ep) the writer has, of `places`.
  int places = 1;
  std::vector<Array> arrays;  ///< All arrays of that place, held by the writer or not.
  std::vector<Piece> pieces;
};

}  // namespace regroup::checkpoint
