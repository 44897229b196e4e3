// Fuzzes the parser that the variable PARSER names. Without that, it lists the names. The first
// argument is the corpus or a finding, and the working directory is scratch space.

#include <fmt/core.h>

#include <array>
#include <cstdint>
#include <cstdlib>
#include <random>

#include "src/base/foreign_launchers.hpp"
#include "tests/fuzz/parsers.hpp"

namespace {

using namespace regroup;

const test::Parser& chosen() {
  static const test::Parser parser = [] {
    std::vector<test::Parser> all = test::text_parsers();
    for (const test::Parser& each : test::stored_parsers()) all.push_back(each);
    for (const test::Parser& each : test::system_parsers()) all.push_back(each);
    for (const test::Parser& each : all) {
      if (each.name == read_variable("PARSER")) return each;
    }
    for (const test::Parser& each : all) fmt::print("{}\n", each.name);
    std::exit(0);
  }();
  return parser;
}

constexpr std::string_view digits = "0123456789";

// clang-format off
constexpr std::array edges{
    "0", "-1", "1", "65536", "2147483647", "4294967295", "281474976710656", "9223372036854775807",
    "-9223372036854775808", "18446744073709551615", "8.9e9", "-8.9e9", "1e308", "-1e308", "1e-308"};
// clang-format on

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): libFuzzer's names.
extern "C" std::size_t LLVMFuzzerMutate(std::uint8_t* data, std::size_t size, std::size_t most);

extern "C" int LLVMFuzzerInitialize(const int* argc, char*** argv) {
  const bool has_corpus = *argc > 1 && std::filesystem::is_directory((*argv)[1]);
  int count = 0;
  for (const std::string& sample : chosen().samples()) {
    if (has_corpus) test::write_file(fmt::format("{}/sample{}", (*argv)[1], ++count), sample);
  }
  return 0;
}

/// Half of the mutations put an extreme number in the place of another, which leaves JSON valid.
extern "C" std::size_t LLVMFuzzerCustomMutator(std::uint8_t* data, std::size_t size,
                                               std::size_t most, unsigned seed) {
  std::mt19937 random(seed);
  std::string text(data, data + size);
  const std::size_t digit = text.find_first_of(digits, random() % (size + 1));
  if (digit == std::string::npos || random() % 2 == 0) return LLVMFuzzerMutate(data, size, most);
  const std::size_t begin = text.find_last_not_of("-.0123456789", digit) + 1;
  text.replace(begin, text.find_first_not_of(".0123456789", digit) - begin,
               edges.at(random() % edges.size()));
  return text.copy(reinterpret_cast<char*>(data), most);
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  chosen().parse({reinterpret_cast<const char*>(data), size});
  return 0;
}
// NOLINTEND(readability-identifier-naming)
