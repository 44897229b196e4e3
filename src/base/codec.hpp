#pragma once

#include <array>
#include <charconv>
#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>
#include <variant>

#include "regroup/errors.hpp"
#include "src/base/reflect.hpp"

// The encoding of every message that Regroup's processes send each other.
//
// A message is one line of text, a list of its format's version and its value:
//
//   [6,4,[3,120]]    version 6, alternative 4 of a variant, and a struct of two numbers
//
// Booleans, enumerators and durations are numbers. A string is in double quotes and may hold any
// bytes. A struct is the list of its fields in the order of their declaration, so a new field needs
// no code here, only a new version. An optional is a list of no value or one.
//
// Decoding checks all that the types say: the shape of the message, and the range of every integer,
// enumerator and duration. The rest is up to the `Format`, a struct with these static members:
//
//   version          Must be equal on both sides.
//   other_version    The error's text if the versions differ.
//   max_bytes        The longest message that is decoded.
//   check(s)         Optional overloads, called on each decoded struct, innermost first. They throw
//                    Malformed or UsageError.
//   local_field(s)   Optional overloads. Each returns the address of a field that is not sent.
namespace regroup::codec {

/// The text is not what a healthy peer of this release would send.
class Malformed : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

inline void expect(bool condition, const char* problem) {
  if (!condition) throw Malformed(problem);
}

/// Appends tokens to a message, with the commas between them. For one thread.
class Writer {
 public:
  void open_list() { token("["); }
  void close_list() { text_ += ']'; }
  void string(std::string_view bytes);
  void number(auto value) {
    std::array<char, 32> digits{};
    token({digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), value).ptr});
  }
  std::string finish() { return std::move(text_); }

 private:
  void token(std::string_view token);

  std::string text_;
};

/// Takes tokens off the front of a message. Throws Malformed if another token is there than the
/// one that is asked for. For one thread.
class Reader {
 public:
  static constexpr int max_depth = 16;

  explicit Reader(std::string_view text) : rest_(text) {}

  void open_list();
  void close_list();
  bool has_item() const noexcept { return !rest_.starts_with(']'); }
  bool is_done() const noexcept { return rest_.empty(); }
  std::string string();
  void number(auto& value) {
    begin_item();
    const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), value);
    expect(error == std::errc(), "a number is not whole, or out of range");
    rest_.remove_prefix(end - rest_.data());
  }

 private:
  void begin_item();
  void take(char expected);

  std::string_view rest_;
  int depth_ = 0;
  bool is_first_item_ = true;
};

template <class T, template <class...> class Template>
inline constexpr bool is_a = false;
template <template <class...> class Template, class... Args>
inline constexpr bool is_a<Template<Args...>, Template> = true;

/// Calls `visit` with each element of an array or a pair, or each field of a struct that is sent.
template <class Format, class T>
void for_each_field(T& value, const auto& visit) {
  const void* local = nullptr;
  if constexpr (requires { Format::local_field(value); }) local = Format::local_field(value);
  const auto visit_all = [&](auto&... field) { ((&field == local ? void() : visit(field)), ...); };
  if constexpr (requires { std::tuple_size<T>::value; }) {
    std::apply(visit_all, value);
  } else {
    reflect::apply_to_fields(value, visit_all);
  }
}

template <class Format, class T>
void write(Writer& writer, const T& value) {
  const auto write_item = [&](const auto& item) { write<Format>(writer, item); };
  if constexpr (std::is_same_v<T, std::string>) {
    writer.string(value);
  } else if constexpr (std::is_same_v<T, Duration>) {
    writer.number(value.count());
  } else if constexpr (std::is_enum_v<T>) {
    writer.number(static_cast<std::underlying_type_t<T>>(value));
  } else if constexpr (std::is_arithmetic_v<T>) {
    writer.number(+value);
  } else if constexpr (is_a<T, std::variant>) {
    writer.number(value.index());
    std::visit(write_item, value);
  } else {
    writer.open_list();
    if constexpr (is_a<T, std::optional>) {
      if (value) write_item(*value);
    } else if constexpr (requires { value.begin(); }) {
      for (const auto& item : value) write_item(item);
    } else {
      for_each_field<Format>(value, write_item);
    }
    writer.close_list();
  }
}

template <class Format, class T>
void read(Reader& reader, T& value);

template <class Format, class T>
T read_new(Reader& reader) {
  T value{};
  read<Format>(reader, value);
  return value;
}

/// Reads what lies between a list's brackets.
template <class Format, class T>
void read_items(Reader& reader, T& value) {
  if constexpr (is_a<T, std::optional>) {
    value.reset();
    if (reader.has_item()) value = read_new<Format, typename T::value_type>(reader);
  } else if constexpr (requires { typename T::mapped_type; }) {
    using Entry = std::pair<typename T::key_type, typename T::mapped_type>;
    for (value.clear(); reader.has_item();) value.insert(read_new<Format, Entry>(reader));
  } else if constexpr (requires { value.clear(); }) {
    for (value.clear(); reader.has_item();) {
      value.insert(value.end(), read_new<Format, typename T::value_type>(reader));
    }
  } else {
    for_each_field<Format>(value, [&](auto& field) { read<Format>(reader, field); });
    if constexpr (requires { Format::check(value); }) Format::check(value);
  }
}

template <class Format, class T>
void read(Reader& reader, T& value) {
  if constexpr (std::is_same_v<T, std::string>) {
    value = reader.string();
  } else if constexpr (std::is_same_v<T, Duration>) {
    value = Duration(read_new<Format, Duration::rep>(reader));
    // The limit leaves room to add the duration to a reading of the clock.
    expect(value >= Duration() && value < Duration::max() / 2, "a time is wrong");
  } else if constexpr (std::is_same_v<T, bool>) {
    const auto number = read_new<Format, unsigned>(reader);
    expect(number <= 1, "a flag is neither 0 nor 1");
    value = number == 1;
  } else if constexpr (std::is_enum_v<T>) {
    const auto number = read_new<Format, std::underlying_type_t<T>>(reader);
    // An enumeration of one byte lists all of its values. A wider one is an id, like MemberId.
    if constexpr (sizeof(T) == 1) {
      expect(number < reflect::count_enumerators<T>(), "an enumerator is unknown");
    }
    value = static_cast<T>(number);
  } else if constexpr (std::is_arithmetic_v<T>) {
    reader.number(value);
  } else if constexpr (is_a<T, std::variant>) {
    const auto type = read_new<Format, std::size_t>(reader);
    expect(type < std::variant_size_v<T>, "the message's type is unknown");
    [&]<std::size_t... index>(std::index_sequence<index...>) {
      ((type == index ? read<Format>(reader, value.template emplace<index>()) : void()), ...);
    }
    (std::make_index_sequence<std::variant_size_v<T>>());
  } else {
    reader.open_list();
    read_items<Format>(reader, value);
    reader.close_list();
  }
}

/// The result has no line break. A string in it takes at most twice its own bytes. Any thread.
template <class Format>
std::string encode(const auto& message) {
  Writer writer;
  writer.open_list();
  writer.number(Format::version);
  write<Format>(writer, message);
  writer.close_list();
  return writer.finish();
}

/// Throws Malformed. Any thread.
template <class Format, class Message>
Message decode(std::string_view text) try {
  expect(text.size() <= Format::max_bytes, "the message is too long");
  Reader reader(text);
  reader.open_list();
  expect(read_new<Format, int>(reader) == Format::version, Format::other_version);
  auto message = read_new<Format, Message>(reader);
  reader.close_list();
  expect(reader.is_done(), "text follows the message");
  return message;
} catch (const UsageError& error) {
  throw Malformed(error.what());
}

}  // namespace regroup::codec
