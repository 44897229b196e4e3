#include "src/base/units.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <optional>
#include <span>

#include "src/base/check.hpp"
#include "src/base/log.hpp"

namespace regroup {
namespace {

/// The last entry is the byte-order mark with which some editors begin a UTF-8 file.
constexpr std::array<std::string_view, 7> spaces{" ",      "\t",     "\r",    "\n",
                                                 "\u00a0", "\u202f", "\ufeff"};
constexpr std::size_t longest_quantity = 100;

struct Unit {
  std::string_view symbol;
  std::uint64_t scale;
  std::string_view spellings;  // In lower case, each with a space on both sides.
};

constexpr std::uint64_t second = 1'000'000'000;
constexpr std::array time_units{
    Unit{"ns", 1, " ns nsec nsecs nanos nanosecond nanoseconds "},
    Unit{"us", 1'000, " us \u00b5s \u03bcs usec usecs micros microsecond microseconds "},
    Unit{"ms", 1'000'000, " ms msec msecs millis millisecond milliseconds "},
    Unit{"s", second, " s sec secs second seconds "},
    Unit{"min", 60 * second, " m min mins minute minutes "},
    Unit{"h", 3'600 * second, " h hr hrs hour hours "},
    Unit{"d", 86'400 * second, " d day days "},
};
constexpr std::array binary_units{
    Unit{"B", 1, " b byte bytes "},        Unit{"KiB", 1ULL << 10, " k ki kib "},
    Unit{"MiB", 1ULL << 20, " m mi mib "}, Unit{"GiB", 1ULL << 30, " g gi gib "},
    Unit{"TiB", 1ULL << 40, " t ti tib "}, Unit{"PiB", 1ULL << 50, " p pi pib "},
};
constexpr std::array decimal_units{
    Unit{"kB", 1'000, " kb "},
    Unit{"MB", 1'000'000, " mb "},
    Unit{"GB", 1'000'000'000, " gb "},
    Unit{"TB", 1'000'000'000'000, " tb "},
    Unit{"PB", 1'000'000'000'000'000, " pb "},
};

std::optional<std::uint64_t> scale_of(std::span<const Unit> units, std::string_view word) {
  const std::string padded = fmt::format(" {} ", to_lower(word));
  for (const Unit& unit : units) {
    if (unit.spellings.find(padded) != std::string_view::npos) return unit.scale;
  }
  return std::nullopt;
}

bool starts_number(char c) { return (c >= '0' && c <= '9') || c == '.'; }

/// Splits "1m 30s" into numbers with their units.
class Terms {
 public:
  struct Term {
    long double number = 0;  // Wide enough for every 64-bit integer.
    std::string_view digits;
    std::string_view unit;
  };

  /// `kind` is what `text` should be, as in "duration".
  Terms(std::string_view text, std::string_view kind, std::string_view examples)
      : text_(trim(text)), rest_(text_), kind_(kind), examples_(examples) {
    if (text_.size() > longest_quantity) refuse("it is too long");
    if (rest_.starts_with('-') || rest_.starts_with("\u2212")) refuse("it is negative");
    if (rest_.find(',') != std::string_view::npos) refuse("a comma could mean two things");
    if (rest_.starts_with('+')) rest_.remove_prefix(1);
  }

  bool done() const noexcept { return rest_.empty(); }

  Term next() {
    if (done() || !starts_number(rest_.front())) refuse("it does not start with a number");
    Term term;
    const auto [end, error] =
        std::from_chars(rest_.data(), rest_.data() + rest_.size(), term.number);
    if (error == std::errc::result_out_of_range) refuse("its number is out of range");
    if (error != std::errc()) refuse("a point has no digits");
    term.digits = take(end - rest_.data());
    term.unit = trim(take(std::ranges::find_if(rest_, starts_number) - rest_.begin()));
    return term;
  }

  [[noreturn]] void refuse(std::string_view why) const {
    throw UsageError(
        fmt::format("{} is not a {}: {}; write it like {}", quote(text_), kind_, why, examples_));
  }

 private:
  std::string_view take(std::size_t bytes) {
    const std::string_view taken = rest_.substr(0, bytes);
    rest_.remove_prefix(bytes);
    return taken;
  }

  std::string_view text_;
  std::string_view rest_;
  std::string_view kind_;
  std::string_view examples_;
};

std::string format_in(std::span<const Unit> units, double amount) {
  // The margin moves what would print as "1000 ms" up to "1 s".
  std::size_t index = units.size() - 1;
  while (index > 0 && amount < 0.9995 * static_cast<double>(units[index].scale)) --index;
  const double value = amount / static_cast<double>(units[index].scale);
  return value < 100 ? fmt::format("{:.3g} {}", value, units[index].symbol)
                     : fmt::format("{:.0f} {}", value, units[index].symbol);
}

}  // namespace

std::string_view trim(std::string_view text) noexcept {
  for (std::size_t before = 0; before != text.size();) {
    before = text.size();
    for (const std::string_view space : spaces) {
      if (text.starts_with(space)) text.remove_prefix(space.size());
      if (text.ends_with(space)) text.remove_suffix(space.size());
    }
  }
  return text;
}

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  while (!text.empty()) {
    const std::size_t end = std::min(text.find(separator), text.size());
    if (const std::string_view part = trim(text.substr(0, end)); !part.empty())
      parts.push_back(part);
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  return parts;
}

std::string to_lower(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) {
    if (c >= 'A' && c <= 'Z') c = static_cast<char>(c - 'A' + 'a');
  }
  return lower;
}

std::string quote(std::string_view text) {
  std::size_t shown = std::min<std::size_t>(text.size(), 200);
  const auto inside_character = [&] { return (text[shown] & 0xc0) == 0x80; };
  while (shown > 0 && shown < text.size() && inside_character()) --shown;
  return fmt::format("'{}{}'", log::printable(text.substr(0, shown)),
                     shown < text.size() ? "..." : "");
}

std::int64_t parse_integer(std::string_view text, std::int64_t min, std::int64_t max) {
  text = trim(text);
  const bool plus = text.starts_with('+') && !text.starts_with("+-");
  const char* const last = text.data() + text.size();
  std::int64_t value = 0;
  const auto [end, error] = std::from_chars(text.data() + (plus ? 1 : 0), last, value);
  require(error != std::errc::invalid_argument && end == last,
          "{} is not a whole number in plain digits", quote(text));
  require(error == std::errc() && value >= min && value <= max, "{} is not between {} and {}",
          quote(text), min, max);
  return value;
}

Duration parse_duration(std::string_view text) {
  Terms terms(text, "duration", "250ms, 1.5s, 10min or 1h30m");
  long double total = 0;
  std::optional<std::uint64_t> previous;
  do {
    const Terms::Term term = terms.next();
    if (term.unit.empty() && (previous || !terms.done())) {
      terms.refuse(quote(term.digits) + " has no unit");
    }
    const auto scale = term.unit.empty() ? second : scale_of(time_units, term.unit);
    if (!scale) terms.refuse(quote(term.unit) + " is not a unit of time");
    if (previous && scale >= previous) terms.refuse("its units do not run from large to small");
    previous = scale;
    total += term.number * static_cast<long double>(*scale);
  } while (!terms.done());
  total = std::round(total);
  if (total >= 0x1p63L) terms.refuse("it is too large, at over 292 years");
  return Duration(static_cast<Duration::rep>(total));
}

std::uint64_t parse_size(std::string_view text) {
  Terms terms(text, "size", "4096, 64M, 1.5GiB or 10kB");
  const Terms::Term term = terms.next();
  if (!terms.done()) terms.refuse("it has more than one number");
  auto scale = term.unit.empty() ? 1 : scale_of(binary_units, term.unit);
  if (!scale) scale = scale_of(decimal_units, term.unit);
  if (!scale) terms.refuse(quote(term.unit) + " is not a unit of size");
  // In many locales "1.000" means a thousand, so a count of bytes with a decimal point is refused.
  const bool has_fraction = term.number != std::floor(term.number) ||
                            (term.digits.find('.') != std::string_view::npos &&
                             term.digits.find_first_of("eE") == std::string_view::npos);
  if (*scale == 1 && has_fraction) terms.refuse("a number of bytes has no fraction");
  const long double bytes = std::round(term.number * static_cast<long double>(*scale));
  if (bytes >= 0x1p64L) terms.refuse("it is too large for 64 bits");
  return static_cast<std::uint64_t>(bytes);
}

std::string format_duration(Duration duration) {
  const auto count = static_cast<double>(duration.count());
  if (count == 0) return "0 s";
  return (count < 0 ? "-" : "") + format_in(time_units, std::fabs(count));
}

std::string format_size(std::uint64_t bytes) {
  return format_in(binary_units, static_cast<double>(bytes));
}

}  // namespace regroup
