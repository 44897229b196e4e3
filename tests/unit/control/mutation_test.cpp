// Damages valid messages of every wire format in a fixed set of ways. It is the part of
// scripts/fuzz that is quick enough to run with every build.

#include <gtest/gtest.h>

#include "tests/fuzz/wire_formats.hpp"

namespace regroup {
namespace {

/// `sample` cut short at each byte, with each byte replaced or dropped, and with each number
/// replaced by values at and past the limits of the integer types.
std::vector<std::string> mutants_of(const std::string& sample) {
  constexpr std::array bytes{"", "[", "]", ",", "\"", "\\", "\xff"};
  constexpr std::array numbers{"-1", "255", "2147483647", "9223372036854775807",
                               "18446744073709551616"};
  constexpr const char* digits = "-0123456789";
  std::vector<std::string> mutants;
  for (std::size_t at = 0; at < sample.size(); ++at) {
    mutants.push_back(sample.substr(0, at));
    mutants.push_back(std::string(sample).replace(at, 1, bytes[at % bytes.size()]));
    const std::size_t length = sample.find_first_not_of(digits, at + 1) - (at + 1);
    if ((sample[at] != '[' && sample[at] != ',') || length == 0) continue;
    for (const char* number : numbers) {
      mutants.push_back(std::string(sample).replace(at + 1, length, number));
    }
  }
  return mutants;
}

TEST(Mutation, EveryDecoderRefusesAMutantOrReadsItConsistently) {
  for (const test::WireFormat& format : test::wire_formats()) {
    for (const std::string& sample : format.samples) {
      ASSERT_EQ(format.reencode(sample), sample);
      int accepted = 0;
      for (const std::string& mutant : mutants_of(sample)) {
        std::string again;
        try {
          again = format.reencode(mutant);
        } catch (const codec::Malformed&) {
          continue;
        }
        ++accepted;
        EXPECT_FALSE(mutant.size() < sample.size() && sample.starts_with(mutant)) << mutant;
        EXPECT_EQ(format.reencode(again), again) << mutant;
      }
      EXPECT_GT(accepted, 0) << "no mutant got past the syntax of " << sample;
    }
  }
}

}  // namespace
}  // namespace regroup
