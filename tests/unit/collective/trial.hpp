#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "regroup/group.hpp"

namespace regroup::test {

enum class Pattern {
  barrier,
  all_reduce,
  reduce,
  broadcast,
  all_gather,
  uneven_all_gather,
  reduce_scatter,
  uneven_reduce_scatter,
  gather,
  scatter,
  all_to_all,
  uneven_all_to_all,
  messages,  ///< Every rank sends to every rank, in one batch.
};
inline constexpr int pattern_count = 13;

/// One operation, with made-up inputs for every rank.
struct Trial {
  Pattern pattern = Pattern::all_reduce;
  int size = 1;
  std::size_t count = 0;  ///< Of a block. Uneven blocks have at most this many; many have none.
  DataType type = DataType::float32;
  ReduceOp op = ReduceOp::sum;
  Rank root = 0;
  bool in_place = false;  ///< Where the pattern has such a form.
  std::uint64_t seed = 0;
};

std::string to_string(const Trial& trial);

/// One rank's buffers for a trial, and their contents after it according to a serial reference.
class Part {
 public:
  Part(const Trial& trial, Rank rank);

  /// Runs the trial through the operation's blocking form, or through a batch if it has none.
  void run(const Group& group);
  void add_to(Batch& batch);

  /// The input, the output, and guard bytes around them.
  std::span<unsigned char> memory() { return memory_; }

  /// Makes the operation use a copy of memory() that is on the device.
  void work_in(Buffer mirror);
  bool correct() const { return memory_ == expected_; }

 private:
  template <class Target>
  void call(Target& target);

  Trial trial_;
  std::vector<std::size_t> input_counts_;
  std::vector<std::size_t> output_counts_;
  std::vector<unsigned char> memory_;
  std::vector<unsigned char> expected_;
  Buffer input_;
  Buffer output_;
};

}  // namespace regroup::test
