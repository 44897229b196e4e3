#pragma once

// The kernel for checksums, in the form that "src/device/kernel_bodies.hpp" describes.

#include "src/device/kernel_support.hpp"

namespace regroup::device {

/// An array whose blocks get a checksum each. The first block has `first_bytes`, the last has what
/// is left, and the others have `block_bytes`.
struct ChecksumArray {
  const unsigned char* data = nullptr;
  std::size_t bytes = 0;
  std::size_t first_bytes = 0;
  std::size_t block_bytes = 0;
  std::uint64_t* sums = nullptr;  ///< One for each block.
  /// Null, or one word for each block. A comparison sets the word of a block that differs, and such
  /// a block is then given a wrong checksum. So rewriting a damaged block does not hide the damage.
  std::uint64_t* marks = nullptr;
  std::size_t first_block = 0;

  REGROUP_ELEMENTWISE std::size_t blocks() const {
    return bytes == 0 ? 0 : 1 + divide_up(bytes - smaller(first_bytes, bytes), block_bytes);
  }

  bool operator==(const ChecksumArray&) const = default;
};

/// A block's checksum is the sum of its 8-byte words, each mixed with its position by a bijection.
/// So a change within one word always shows, and the order of the additions does not matter. One
/// warp does one block.
struct Checksum {
  static constexpr unsigned lanes = 32;
  static constexpr std::size_t word_bytes = 8;

  struct alignas(2 * word_bytes) TwoWords {
    std::uint64_t low;
    std::uint64_t high;
  };

  const ChecksumArray* arrays;
  std::size_t array_count;
  std::size_t blocks;
  /// If null, the checksums are stored. Otherwise they are compared, and a difference sets this.
  std::int32_t* differs;

  REGROUP_ELEMENTWISE std::size_t threads() const { return blocks * lanes; }

  REGROUP_ELEMENTWISE void operator()(std::size_t thread) const {
    if (thread >= threads()) return;
    const ChecksumArray array = array_of(arrays, array_count, thread / lanes);
    const std::size_t index = thread / lanes - array.first_block;
    const std::size_t begin = index == 0 ? 0 : array.first_bytes + (index - 1) * array.block_bytes;
    const std::size_t end = smaller(array.first_bytes + index * array.block_bytes, array.bytes);
    const std::uint64_t sum = sum_over_lanes<lanes>(thread % lanes, [&](unsigned lane) {
      return share_of(lane, array.data + begin, end - begin);
    });
    if (thread % lanes != 0) return;
    if (differs == nullptr) {
      array.sums[index] = array.marks != nullptr && array.marks[index] != 0 ? ~sum : sum;
    } else if (array.sums[index] != sum) {
      raise_flag(differs);
      if (array.marks != nullptr) array.marks[index] = 1;
    }
  }

  static REGROUP_ELEMENTWISE std::uint64_t share_of(unsigned lane, const unsigned char* block,
                                                    std::size_t size) {
    const auto term = [](std::uint64_t word, std::size_t at) {
      return mix(word + (at + 1) * 0x9e3779b97f4a7c15);
    };
    const bool is_aligned = reinterpret_cast<std::uintptr_t>(block) % sizeof(TwoWords) == 0;
    const std::size_t wide = is_aligned ? size - size % sizeof(TwoWords) : 0;
    std::uint64_t sum = 0;
    REGROUP_UNROLL
    for (std::size_t at = lane * sizeof(TwoWords); at < wide; at += lanes * sizeof(TwoWords)) {
      const TwoWords words = *reinterpret_cast<const TwoWords*>(block + at);
      sum += term(words.low, at) + term(words.high, at + word_bytes);
    }
    for (std::size_t at = wide + lane * word_bytes; at < size; at += lanes * word_bytes) {
      sum += term(load(block + at, size - at), at);
    }
    return sum;
  }

  static REGROUP_ELEMENTWISE std::uint64_t load(const unsigned char* from, std::size_t left) {
    if (left >= word_bytes && reinterpret_cast<std::uintptr_t>(from) % 4 == 0) {
      const auto* halves = reinterpret_cast<const std::uint32_t*>(from);
      return std::uint64_t{halves[1]} << 32 | halves[0];
    }
    std::uint64_t word = 0;
    for (std::size_t i = 0; i < smaller(left, word_bytes); ++i) {
      word |= std::uint64_t{from[i]} << 8 * i;
    }
    return word;
  }

  /// SplitMix64's finalizer.
  static REGROUP_ELEMENTWISE std::uint64_t mix(std::uint64_t word) {
    word = (word ^ word >> 30) * 0xbf58476d1ce4e5b9;
    word = (word ^ word >> 27) * 0x94d049bb133111eb;
    return word ^ word >> 31;
  }
};

}  // namespace regroup::device
