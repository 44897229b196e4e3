#pragma once

#include <vector>

#include "recovery/protocol/messages.hpp"

// A model may have 100,000 tensors, each a state. A report as it travels does not list them.
namespace regroup::protocol {

/// `known` is what the coordinator has of this member's states.
void abridge(Report& report, const std::vector<StateDeclaration>& known);

/// False if the report holds something that lies outside its states.
bool expand(Report& report, const std::vector<StateDeclaration>& known);

}  // namespace regroup::protocol
