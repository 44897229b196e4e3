#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

#include "src/collective/operation.hpp"

namespace regroup::collective {

/// What ranks must agree on for one operation. It travels with the first round.
struct Signature {
  /// In elements: of one block if the blocks are even, else of all. 0 for an uneven all_to_all.
  std::uint64_t count = 0;
  std::uint64_t layout = 0;  ///< A hash of uneven or coalesced counts.
  std::uint16_t root = 0;
  Kind kind = Kind::barrier;  ///< A recv has the signature of its send.
  DataType type = DataType::uint8;
  ReduceOp op = ReduceOp::sum;
  Form form = Form::plain;
  std::uint16_t uneven = 0;

  /// `task` has been validated for a group of `size`.
  static Signature of(const Operation& operation, int size, Form form = Form::plain,
                      std::span<const Operation> parts = {}) noexcept;

  bool operator==(const Signature&) const = default;
};

/// As in "reduce(sum) of 100 float32, root 2".
std::string to_string(const Signature& signature);

/// Likewise, but a recv goes by its own name.
std::string describe(const Signature& signature, Kind kind);

/// Ranks disagree; what() shows how. Never leaves the library: the gate ends the latch with it.
class MismatchError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;

  static MismatchError between(int rank, const Signature& call, int other, const Signature& others);
};

}  // namespace regroup::collective
