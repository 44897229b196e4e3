#pragma once

#include "recovery/protocol/messages.hpp"
#include "tools/job_selection.hpp"

namespace regroup::tools {

struct CtlArguments {
  JobSelection job;
  protocol::Command command;
};

int run(const CtlArguments& arguments);

}  // namespace regroup::tools
