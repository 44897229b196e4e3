#pragma once

#include <cstddef>
#include <cstdlib>
#include <string_view>
#include <tuple>

// The little reflection that the codec needs and C++20 lacks: the fields of a struct, and the
// number of enumerators of an enumeration.
namespace regroup::reflect {

/// Converts to any type, so that it can initialise any field. The conversion never runs, but Clang
/// wants a definition if the field's type is in an anonymous namespace.
struct AnyField {
  template <class T>
  operator T() const {
    std::abort();
  }
};

/// An aggregate has as many fields as the longest list of initialisers that it accepts.
template <class T, class... Fields>
constexpr std::size_t count_fields() {
  if constexpr (requires { T{Fields{}..., AnyField{}}; }) {
    return count_fields<T, Fields..., AnyField>();
  } else {
    return sizeof...(Fields);
  }
}

/// Calls `function` once, with references to all fields of `value`. `T` is an aggregate with no
/// base class and no built-in array.
template <class T>
void apply_to_fields([[maybe_unused]] T& value, [[maybe_unused]] const auto& function) {
  constexpr std::size_t count = count_fields<T>();
  static_assert(count <= 24, "add a line below for a struct with so many fields");
  // C++20 cannot bind a variable number of names, so each count needs a line of its own.
#define REGROUP_BIND(size, ...)    \
  if constexpr (count == (size)) { \
    auto& [__VA_ARGS__] = value;   \
    function(__VA_ARGS__);         \
  }
  REGROUP_BIND(1, a)
  REGROUP_BIND(2, a, b)
  REGROUP_BIND(3, a, b, c)
  REGROUP_BIND(4, a, b, c, d)
  REGROUP_BIND(5, a, b, c, d, e)
  REGROUP_BIND(6, a, b, c, d, e, f)
  REGROUP_BIND(7, a, b, c, d, e, f, g)
  REGROUP_BIND(8, a, b, c, d, e, f, g, h)
  REGROUP_BIND(9, a, b, c, d, e, f, g, h, i)
  REGROUP_BIND(10, a, b, c, d, e, f, g, h, i, j)
  REGROUP_BIND(11, a, b, c, d, e, f, g, h, i, j, k)
  REGROUP_BIND(12, a, b, c, d, e, f, g, h, i, j, k, l)
  REGROUP_BIND(13, a, b, c, d, e, f, g, h, i, j, k, l, m)
  REGROUP_BIND(14, a, b, c, d, e, f, g, h, i, j, k, l, m, n)
  REGROUP_BIND(15, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o)
  REGROUP_BIND(16, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p)
  REGROUP_BIND(17, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q)
  REGROUP_BIND(18, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r)
  REGROUP_BIND(19, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s)
  REGROUP_BIND(20, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t)
  REGROUP_BIND(21, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u)
  REGROUP_BIND(22, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v)
  REGROUP_BIND(23, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v, w)
  REGROUP_BIND(24, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v, w, x)
#undef REGROUP_BIND
}

/// GCC and Clang end this function's name with its template argument. They spell an enumerator by
/// name, as in "Cause::died]", and any other value by number, as in "(Cause)99]".
template <auto value>
constexpr bool is_enumerator() {
  const std::string_view name = __PRETTY_FUNCTION__;
  const char first = name[name.find_last_of(" :)") + 1];
  return first < '0' || first > '9';
}

/// The number of enumerators of `Enum`, which must count up from 0 with no gaps.
template <class Enum, int count = 0>
constexpr int count_enumerators() {
  if constexpr (is_enumerator<static_cast<Enum>(count)>()) {
    return count_enumerators<Enum, count + 1>();
  } else {
    return count;
  }
}

}  // namespace regroup::reflect
