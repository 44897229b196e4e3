#pragma once

#include <compare>
#include <cstdint>
#include <string>
#include <vector>

#include "regroup/state.hpp"

namespace regroup::checkpoint {

/// Identifies a checkpoint. Checkpoints rank in the order of these fields. So a checkpoint that an
/// evicted member writes late cannot outrank one of a later generation, and an earlier launch's
/// cannot outrank a later launch's.
struct Id {
  std::uint32_t run = 0;  ///< Counts the launches that have used the folder, from 1.
  Generation generation = 0;
  std::int64_t step = 0;
  /// State can change while the step number stays the same: in sections, and between two calls of
  /// run() or once(). The stage is twice the number of sections since the step, plus 1 once the
  /// next call has begun.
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
/// or a tensor among its contents is listed twice or lies outside the array.
void validate(const Array& array);

/// A range of an array, with its values. "Piece" and "place" are the stored format's words.
struct Piece {
  std::string key;
  std::uint64_t offset = 0;  ///< In elements.
  ConstBuffer values;
};

/// What one member contributes to a checkpoint. A checkpoint is complete once it has a part from
/// each place, and the pieces cover every array that any part lists. Pieces may overlap.
struct Part {
  Id id;
  MemberId writer = MemberId::none;
  /// How the model is split. A job that loads the checkpoint must split it alike.
  std::string mesh;
  /// The index of the writer's model coordinates (tp, pp and ep) among all `places` of the mesh.
  int place = 0;
  int places = 1;
  /// All arrays of that place, even if the writer has no piece of them.
  std::vector<Array> arrays;
  std::vector<Piece> pieces;
};

}  // namespace regroup::checkpoint
