#include "src/checkpoint/names.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <random>

#include "src/checkpoint/limits.hpp"

namespace regroup::checkpoint {
namespace {

/// The first N numbers in `name`, with zeros for any that are missing or too large. A caller builds
/// the name again from the numbers and compares the two, which checks all other characters.
template <std::size_t N>
std::array<std::int64_t, N> numbers_in(std::string_view name) {
  std::array<std::int64_t, N> numbers{};
  for (std::int64_t& number : numbers) {
    name.remove_prefix(std::min(name.find_first_of("0123456789"), name.size()));
    const char* end = std::from_chars(name.data(), name.data() + name.size(), number).ptr;
    name.remove_prefix(end - name.data());
  }
  return numbers;
}

std::uint32_t narrow(std::int64_t number) { return static_cast<std::uint32_t>(number); }

std::string numbered_temporary(std::int64_t number) {
  return fmt::format(".regroup-{:019}.tmp", number);
}

}  // namespace

std::string folder_name(const Id& id) {
  return fmt::format("step-{:08}.run-{}.gen-{}{}", id.step, id.run, id.generation,
                     id.stage == 0 ? "" : fmt::format(".stage-{}", id.stage));
}

std::optional<Id> parse_folder_name(std::string_view name) {
  const auto [step, run, generation, stage] = numbers_in<4>(name);
  const Id id{narrow(run), narrow(generation), step, stage};
  if (run > max_run || folder_name(id) != name) return std::nullopt;
  return id;
}

std::string part_name(MemberId writer, std::uint32_t layout) {
  return fmt::format("member-{}.{:010}", static_cast<std::uint32_t>(writer), layout);
}

bool is_part_name(std::string_view name) {
  const auto [writer, layout] = numbers_in<2>(name);
  return part_name(MemberId{narrow(writer)}, narrow(layout)) == name;
}

std::optional<std::string> part_of(std::string_view file, std::string_view suffix) {
  if (!file.ends_with(suffix)) return std::nullopt;
  file.remove_suffix(suffix.size());
  if (!is_part_name(file)) return std::nullopt;
  return std::string(file);
}

std::string revocation_name(const Revocation& revocation) {
  return fmt::format("run-{}.gen-{}.went-back-to.{}", revocation.run, revocation.generation,
                     folder_name(revocation.target));
}

std::optional<Revocation> parse_revocation_name(std::string_view name) {
  const auto [run, generation, step, target_run, target_generation, stage] = numbers_in<6>(name);
  const Revocation revocation{{narrow(target_run), narrow(target_generation), step, stage},
                              narrow(run),
                              narrow(generation)};
  if (std::max(run, target_run) > max_run || revocation_name(revocation) != name) {
    return std::nullopt;
  }
  return revocation;
}

std::string temporary_name() {
  // The process id would not do, because processes on different hosts can have the same id.
  std::random_device source;
  return numbered_temporary(std::uniform_int_distribution<std::int64_t>()(source));
}

bool is_temporary_name(std::string_view name) {
  return numbered_temporary(numbers_in<1>(name)[0]) == name;
}

bool is_checkpoint_file(std::string_view name) {
  return name == summary_name || part_of(name, manifest_suffix) || part_of(name, shard_suffix) ||
         is_temporary_name(name);
}

}  // namespace regroup::checkpoint
