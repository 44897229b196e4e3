#include "src/checkpoint/part.hpp"

#include <set>

#include "src/base/check.hpp"
#include "src/base/units.hpp"
#include "src/checkpoint/limits.hpp"
#include "src/checkpoint/manifest.hpp"

namespace regroup::checkpoint {

std::string to_string(const Id& id) {
  return fmt::format("step {} (run {}, generation {}{})", id.step, id.run, id.generation,
                     id.stage == 0 ? "" : fmt::format(", stage {}", id.stage));
}

void check_name(std::string_view what, std::string_view name) {
  require(!name.empty(), "{} is empty", what);
  if (name.size() <= max_name_bytes && is_utf8(name)) return;
  throw UsageError(fmt::format("{}, {}, is not UTF-8 text of at most {} bytes", what, quote(name),
                               max_name_bytes));
}

std::optional<std::uint64_t> element_count(std::span<const std::size_t> shape) noexcept {
  if (shape.size() > max_dimensions) return std::nullopt;
  std::uint64_t count = 1;
  for (const std::size_t dimension : shape) {
    if (dimension > max_elements || __builtin_mul_overflow(count, dimension, &count) ||
        count > max_elements) {
      return std::nullopt;
    }
  }
  return count;
}

void validate(const Array& array) {
  check_name("an array's key", array.key);
  const std::string key = quote(array.key);
  require(array.count <= max_elements, "{} has {} elements, and the limit is {}", key, array.count,
          max_elements);
  const std::string whose = "the name of a tensor in " + key;
  std::set<std::string_view> names;
  for (const TensorInfo& tensor : array.contents) {
    check_name(whose, tensor.name);
    const std::string name = quote(tensor.name);
    require(names.insert(tensor.name).second, "{} has two tensors named {}", key, name);
    require(tensor.shape.size() <= max_dimensions, "tensor {} of {} has more than {} dimensions",
            name, key, max_dimensions);
    const auto count = element_count(tensor.shape);
    require(count && tensor.offset <= array.count && *count <= array.count - tensor.offset,
            "tensor {} does not lie within the {} elements of {}", name, array.count, key);
  }
}

}  // namespace regroup::checkpoint
