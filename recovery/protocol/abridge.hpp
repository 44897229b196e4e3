#pragma once

#include <vector>

#include "recovery/protocol/messages.hpp"

// A model may have 100,000 tensors, each of which is a state. To keep a Report small, it is sent
// without the states that the coordinator already knows, and with ranges of indices for the states
// that the member holds in full.
namespace regroup::protocol {

/// Shortens a report for sending. `known` is the coordinator's copy of this member's states.
void abridge(Report& report, const std::vector<StateDeclaration>& known);

/// Undoes abridge(). Returns false if the report has a holding that lies outside its states.
bool expand(Report& report, const std::vector<StateDeclaration>& known);

}  // namespace regroup::protocol
