#pragma once

#include <cstdint>
#include <exception>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "regroup/buffer.hpp"

namespace regroup {

namespace checkpoint {
class Reader;
}

/// Reads the arrays of one checkpoint, which docs/checkpoints.md describes. Use it from one thread.
class REGROUP_API Checkpoint {
 public:
  struct Array {
    std::string key;  ///< The state's name, and then its place, as in "master@tp1".
    DataType type = DataType::uint8;
    std::uint64_t count = 0;
  };

  /// Opens the best complete checkpoint in a job's checkpoint folder, of `step` if that is given.
  /// `folder` may also be that of one checkpoint. Throws UsageError if there is none.
  explicit Checkpoint(const std::filesystem::path& folder, std::optional<std::int64_t> step = {});

  /// For the library alone.
  explicit Checkpoint(std::shared_ptr<const checkpoint::Reader> reader) noexcept;

  std::int64_t step() const noexcept;
  std::vector<Array> arrays() const;

  /// Fills host memory with the elements of the array `key` from `offset` on. Throws
  /// std::runtime_error if some of them have no copy that passes its checksum.
  void read(const std::string& key, std::uint64_t offset, Buffer values) const;

  /// For the library alone: rethrows what read() has thrown, if anything.
  void rethrow_failure() const;

 private:
  std::shared_ptr<const checkpoint::Reader> reader_;
  mutable std::exception_ptr failure_;
};

}  // namespace regroup
