#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

#include "src/collective/operation.hpp"

namespace regroup::collective {

/// What all ranks must agree on for one operation. On the host it travels as the label of each
/// round, so it has exactly the size of a transport::Label.
struct Signature {
  /// In elements: of one block if the blocks are even, otherwise of all blocks. It is 0 for an
  /// uneven all_to_all, whose counts differ from rank to rank.
  std::uint64_t count = 0;
  std::uint64_t layout = 0;  ///< A hash of the counts of uneven blocks or of coalesced parts.
  std::uint16_t root = 0;
  Kind kind = Kind::barrier;  ///< A recv has the signature of its send.
  DataType type = DataType::uint8;
  ReduceOp op = ReduceOp::sum;
  Form form = Form::plain;
  std::uint16_t uneven = 0;

  /// `operation` has been validated for a group of `size`. `parts` are the all_reduces that it
  /// stands for, if it is coalesced.
  static Signature of(const Operation& operation, int size, Form form = Form::plain,
                      std::span<const Operation> parts = {}) noexcept;

  bool operator==(const Signature&) const = default;
};

/// As in "reduce(sum) of 100 float32, root 2".
std::string to_string(const Signature& signature);

/// Like to_string(), but names the operation `kind`, since a signature does not tell recv from
/// send.
std::string describe(const Signature& signature, Kind kind);

/// Ranks have called different operations, and what() says how they differ. It never leaves the
/// library: the back end ends the member with Terminated::Reason::mismatch.
class MismatchError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;

  static MismatchError between(int rank, const Signature& call, int other, const Signature& others);
};

}  // namespace regroup::collective
