#include "train/experts.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

namespace train {
namespace {

using Indices = std::vector<std::size_t>;

Indices inverse(const Indices& order) {
  Indices result(order.size());
  for (std::size_t i = 0; i < order.size(); ++i) result[order[i]] = i;
  return result;
}

/// Row i of the result is row `order[i]` of `x`.
Matrix permute(const Matrix& x, const Indices& order) {
  Matrix y(x.rows(), x.cols());
  for (std::size_t r = 0; r < y.rows(); ++r) {
    std::copy_n(x.row(order[r]).begin(), x.cols(), y.row(r).begin());
  }
  return y;
}

Matrix permute(const Matrix& x, const Indices& order, Tape& tape) {
  tape.record([back = inverse(order)](const Matrix& dy) { return permute(dy, back); });
  return permute(x, order);
}

/// Sends `to[i]` elements of `x` to rank i, and returns the `from[i]` elements that each sends.
Matrix exchange(const regroup::Group& ep, const Matrix& x, const Indices& to, const Indices& from) {
  Matrix y(std::reduce(from.begin(), from.end()) / x.cols(), x.cols());
  ep.all_to_all(x, y, to, from);
  return y;
}

Matrix exchange(const regroup::Group& ep, const Matrix& x, const Indices& to, const Indices& from,
                Tape& tape) {
  tape.record([&ep, to, from](const Matrix& dy) { return exchange(ep, dy, from, to); });
  return exchange(ep, x, to, from);
}

/// Given the number of tokens for each expert of each rank, returns the number of elements for each
/// rank.
Indices elements_by_rank(std::span<const std::int64_t> tokens, std::size_t ranks,
                         std::size_t width) {
  Indices elements(ranks);
  for (std::size_t i = 0; i < tokens.size(); ++i) {
    elements[i / (tokens.size() / ranks)] += tokens[i] * width;
  }
  return elements;
}

}  // namespace

MixtureOfExperts::MixtureOfExperts(Weights& weights, const std::string& name, const Size& size,
                                   std::size_t experts, Axis ep)
    : ep_(ep), router_(weights, name + ".router", size.width, experts) {
  for (std::size_t i = 0; i < ep.share(experts); ++i) {
    const std::string expert = name + ".experts." + std::to_string(ep.first(experts) + i);
    experts_.emplace_back(weights, expert, size, /*expert=*/true);
  }
}

Matrix MixtureOfExperts::forward(Matrix x, const Pass& pass, Tape& tape) const {
  Tape routing;
  Matrix probabilities = router_.forward(x, pass, routing);
  Indices choices(x.rows());
  for (std::size_t r = 0; r < x.rows(); ++r) {
    const std::span<float> row = probabilities.row(r);
    softmax(row);
    choices[r] = std::max_element(row.begin(), row.end()) - row.begin();
  }

  Tape dispatching;
  Matrix y = dispatch(x, choices, pass, dispatching);
  for (std::size_t r = 0; r < y.rows(); ++r) {
    for (float& value : y.row(r)) value *= probabilities(r, choices[r]);
  }

  tape.record([y, probabilities = std::move(probabilities), choices = std::move(choices),
               routing = std::move(routing),
               dispatching = std::move(dispatching)](Matrix dy) mutable {
    Matrix dlogits(probabilities.rows(), probabilities.cols());
    for (std::size_t r = 0; r < dy.rows(); ++r) {
      const float dlog_chosen = dot(dy.row(r), y.row(r));
      for (std::size_t e = 0; e < probabilities.cols(); ++e)
        dlogits(r, e) = -probabilities(r, e) * dlog_chosen;
      dlogits(r, choices[r]) += dlog_chosen;
      for (float& value : dy.row(r)) value *= probabilities(r, choices[r]);
    }
    Matrix dx = dispatching.backward(std::move(dy));
    dx += routing.backward(std::move(dlogits));
    return dx;
  });
  return y;
}

/// Sends each row of `x` to the rank of its chosen expert, and returns the experts' outputs in the
/// order of `x`.
Matrix MixtureOfExperts::dispatch(const Matrix& x, std::span<const std::size_t> choices,
                                  const Pass& pass, Tape& tape) const {
  const regroup::Group& ep = pass.groups.ep;
  Indices order(x.rows());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](std::size_t a, std::size_t b) { return choices[a] < choices[b]; });

  std::vector<std::int64_t> sent(ep_.size * experts_.size());
  std::vector<std::int64_t> received(sent.size());
  for (const std::size_t expert : choices) ++sent[expert];
  ep.all_to_all(sent, received);
  const Indices outbound = elements_by_rank(sent, ep_.size, x.cols());
  const Indices inbound = elements_by_rank(received, ep_.size, x.cols());

  Matrix y = permute(x, order, tape);
  y = exchange(ep, y, outbound, inbound, tape);
  y = run_local_experts(std::move(y), std::move(received), pass, tape);
  y = exchange(ep, y, inbound, outbound, tape);
  return permute(y, inverse(order), tape);
}

/// Runs this rank's experts. `x` holds a run of `counts[i]` rows for each source rank and, within
/// that, each expert.
///
/// Every run is computed alone and gives a gradient of its own. One product over all sources would
/// be faster, but its rounding would depend on which microbatches meet here, and so on dp.
Matrix MixtureOfExperts::run_local_experts(Matrix x, std::vector<std::int64_t> counts,
                                           const Pass& pass, Tape& tape) const {
  std::vector<Tape> runs(counts.size());
  for (std::size_t i = 0, first = 0; i < counts.size(); first += counts[i++]) {
    if (counts[i] == 0) continue;
    const Mlp& expert = experts_[i % experts_.size()];
    x.paste_rows(first, expert.forward(x.copy_rows(first, counts[i]), pass, runs[i]));
  }

  tape.record([runs = std::move(runs), counts = std::move(counts)](Matrix dy) mutable {
    for (std::size_t i = 0, first = 0; i < counts.size(); first += counts[i++]) {
      dy.paste_rows(first, runs[i].backward(dy.copy_rows(first, counts[i])));
    }
    return dy;
  });
  return x;
}

}  // namespace train
