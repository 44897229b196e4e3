#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

#include "regroup/types.hpp"

namespace regroup::device {

/// How a member must react to an error or event of its device, from mildest to most severe.
enum class Verdict : std::uint8_t {
  proceed,   ///< Log it, and continue.
  drain,     ///< Leave the job at the next step boundary.
  repair,    ///< The CUDA context works: verify the state, repair bad blocks, redo the step.
  restart,   ///< The context is lost, so this process must end. Another may use the device.
  keep_out,  ///< This process must end, and nobody may use the device until it is reset.
};

/// A verdict, and the error or event behind it, in words for the log.
struct Finding {
  Verdict verdict = Verdict::proceed;
  std::string evidence;
};

/// Thrown when a call fails because of the device.
class Error : public std::runtime_error {
 public:
  explicit Error(const Finding& finding)
      : std::runtime_error(finding.evidence), verdict_(finding.verdict) {}
  Finding finding() const { return {verdict_, what()}; }

 private:
  Verdict verdict_;
};

}  // namespace regroup::device
