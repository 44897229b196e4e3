#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

// What a checkpoint may hold. A writer keeps to the limits that a reader enforces.

namespace regroup::checkpoint {

// Later launches can count on without overflow.
inline constexpr std::uint32_t max_run = 0x7fffffff;
inline constexpr std::size_t max_name_bytes = 4096;
inline constexpr std::size_t max_dimensions = 32;
inline constexpr std::uint64_t max_elements = std::uint64_t{1} << 48;
inline constexpr std::size_t max_manifest_bytes = std::size_t{32} << 20;
inline constexpr int max_manifest_depth = 8;
// The safetensors package's own limit.
inline constexpr std::size_t max_header_bytes = 100'000'000;
inline constexpr std::size_t max_folder_entries = std::size_t{1} << 22;

/// Throws UsageError unless `name` is UTF-8, and neither empty nor too long. `what` begins the
/// message, as in "an array's key".
void check_name(std::string_view what, std::string_view name);

/// The product of the dimensions. Empty if there are too many dimensions, or the product is too
/// large.
std::optional<std::uint64_t> element_count(std::span<const std::size_t> shape) noexcept;

}  // namespace regroup::checkpoint
