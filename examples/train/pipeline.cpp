#include "train/pipeline.hpp"

#include <utility>

namespace train {

std::vector<Turn> one_forward_one_backward(std::size_t microbatches, std::size_t later_stages) {
  std::vector<Turn> turns;
  for (std::size_t i = 0; i < microbatches + later_stages; ++i) {
    if (i < microbatches) turns.push_back({.forward = true, .microbatch = i});
    if (i >= later_stages) turns.push_back({.forward = false, .microbatch = i - later_stages});
  }
  return turns;
}

void run_pipeline(const Model& stage, std::span<const Microbatch> microbatches,
                  const Groups& groups, Sink& sink) {
  const regroup::Group& pp = groups.pp;
  const regroup::Rank self = pp.rank();
  const int stages = pp.size();
  const auto exists = [&](regroup::Rank rank) { return rank >= 0 && rank < stages; };

  std::vector<Tape> tapes(microbatches.size());
  Matrix result;  // The previous turn's output, to be sent to `destination`.
  regroup::Rank destination = -1;

  for (const Turn turn : one_forward_one_backward(microbatches.size(), stages - 1 - self)) {
    const Microbatch& batch = microbatches[turn.microbatch];
    const int direction = turn.forward ? 1 : -1;
    const regroup::Rank source = self - direction;

    // Adjacent stages send to each other at the same time. The send and the receive go in one
    // batch, so that neither waits for the other.
    Matrix input(exists(source) ? batch.tokens.size() : 0, stage.width());
    regroup::Batch transfers = pp.batch();
    if (exists(destination)) transfers.send(result, destination);
    if (exists(source)) transfers.recv(input, source);
    transfers.run();

    Tape& tape = tapes[turn.microbatch];
    const Pass pass{batch, groups, sink, /*last=*/turn.microbatch + 1 == microbatches.size()};
    result = turn.forward ? stage.forward(std::move(input), pass, tape)
                          : tape.backward(std::move(input));
    destination = self + direction;
  }
  if (exists(destination)) pp.send(result, destination);
}

}  // namespace train
