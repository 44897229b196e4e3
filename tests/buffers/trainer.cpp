#include "tests/buffers/trainer.hpp"

#include <algorithm>
#include <map>
#include <stdexcept>

#include "tests/chaos/phrases.hpp"

namespace regroup::test {
namespace {

using enum DataType;

constexpr char filler = 0x5a;
constexpr std::size_t bucket_elements = 12000;

std::uint64_t mix(std::uint64_t x) {
  x = (x + 1) * 0x9e3779b97f4a7c15;
  return ((x ^ (x >> 29)) * 0xbf58476d1ce4e5b9) >> 8;
}

std::vector<float> noise(std::size_t count, std::uint64_t key) {
  std::vector<float> values(count);
  for (float& value : values) value = static_cast<float>(static_cast<int>(mix(key++) % 17) - 8) / 8;
  return values;
}

std::string bytes_of(ConstBuffer values) {
  std::string bytes(values.bytes(), 0);
  cuda::copy(values, bytes);
  return bytes;
}

template <class T>
void add_as(Buffer sums, const std::vector<float>& terms) {
  std::vector<T> values(sums.count());
  cuda::copy(sums, values);
  for (std::size_t i = 0; i < values.size(); ++i) {
    values[i] = static_cast<T>(static_cast<float>(values[i]) + terms[i]);
  }
  cuda::copy(values, sums);
}

void add(Buffer sums, const std::vector<float>& terms) {
  sums.type() == float32 ? add_as<float>(sums, terms) : add_as<BFloat16>(sums, terms);
}

void fill(Buffer values, char byte) { cuda::copy(std::string(values.bytes(), byte), values); }

std::size_t round_up(std::size_t count, std::size_t unit) {
  return (count + unit - 1) / unit * unit;
}

}  // namespace

Tensors::Tensors(Layout layout, bool on_device)
    : on_device_(on_device),
      parameters_{{.name = "embedding", .values = {nullptr, 20000, bfloat16}},
                  {.name = "norm", .values = {nullptr, 128, float32}, .group = 1},
                  {.name = "attention", .values = {nullptr, 4096, bfloat16}},
                  {.name = "nothing", .values = {nullptr, 0, bfloat16}},
                  {.name = "frozen", .values = {nullptr, 11, float32}, .frozen = true},
                  {.name = "router", .values = {nullptr, 3001, float32}},
                  {.name = "up", .values = {nullptr, 5003, bfloat16}, .expert = true},
                  {.name = "down", .values = {nullptr, 2050, bfloat16}, .expert = true},
                  {.name = "bias", .values = {nullptr, 37, bfloat16}},
                  {.name = "head", .values = {nullptr, 12345, bfloat16}}} {
  const bool holds_parameters = layout == Layout::both || layout == Layout::experts;
  std::map<std::pair<DataType, bool>, std::vector<Parameter*>> buffers;
  for (auto at = parameters_.rbegin(); at != parameters_.rend(); ++at) {
    if (at->frozen || !holds_parameters)
      lay_out({&*at}, &Parameter::values, at->values.type(), 1, 1);
    if (at->frozen || layout == Layout::none) continue;
    const DataType type = layout == Layout::buckets ? float32 : at->values.type();
    buffers[{type, layout == Layout::experts && at->expert}].push_back(&*at);
  }
  for (const auto& [key, members] : buffers) {
    const std::size_t tensor_unit = holds_parameters ? 64 : 1;
    const std::size_t bucket_unit = layout == Layout::flat ? 1 : 128;
    const DataType summed = layout == Layout::flat ? key.first : float32;
    lay_out(members, &Parameter::gradient, summed, tensor_unit, bucket_unit);
    if (holds_parameters) lay_out(members, &Parameter::values, key.first, tensor_unit, bucket_unit);
  }
}

/// Gives one field of `members` its place in a new buffer.
void Tensors::lay_out(const std::vector<Parameter*>& members, Buffer Parameter::*field,
                      DataType type, std::size_t tensor_unit, std::size_t bucket_unit) {
  std::vector<std::size_t> offsets{0};
  std::size_t bucket = 0;
  for (const Parameter* member : members) {
    std::size_t end = round_up(offsets.back() + member->values.count(), tensor_unit);
    if (end - bucket >= bucket_elements) bucket = end = round_up(end, bucket_unit);
    offsets.push_back(end);
  }
  offsets.back() = round_up(offsets.back(), bucket_unit);

  const Buffer buffer = allocate(offsets.back(), type);
  for (std::size_t i = 0; i < members.size(); ++i) {
    const std::size_t count = members[i]->values.count();
    members[i]->*field = buffer.slice(offsets[i], count);
    fill(padding_.emplace_back(
             buffer.slice(offsets[i] + count, offsets[i + 1] - offsets[i] - count)),
         filler);
  }
}

/// Allocates one element more, so that no two buffers are adjacent.
Buffer Tensors::allocate(std::size_t count, DataType type) {
  if (on_device_) return device_.emplace_back(count + 1, type).buffer().slice(0, count);
  return {host_.emplace_back((count + 1) * size_of(type)).data(), count, type};
}

bool Tensors::padding_is_intact() const {
  return std::ranges::all_of(
      padding_, [](Buffer gap) { return bytes_of(gap) == std::string(gap.bytes(), filler); });
}

Trainer::Trainer(Job& job, const Variant& variant)
    : job_(job),
      variant_(variant),
      model_(variant.layout, variant.on_device),
      history_(variant.layout, variant.on_device) {
  job.set_mesh({.ep = variant.ep});
  job.set_batching({.microbatches = 6, .seed = 3});
  const std::uint64_t ep = job.mesh().coordinates(job.rank()).ep;
  for (std::size_t i = 0; i < parameters().size(); ++i) {
    const Parameter& parameter = parameters()[i];
    add(parameter.values,
        noise(parameter.values.count(), mix(i + (parameter.expert ? 64 * ep : 0))));
    kept_.push_back(job.protect("history/" + parameter.name, history_.parameters()[i].values,
                                Protection::replicated,
                                job.group(parameter.expert ? "expert_dp" : "dp")));
  }
  optimizer_.emplace(job, job.group("dp"), parameters(),
                     AdamW{.lr = 0.01, .clip_norm = 20, .groups = {{.weight_decay = 0.0}}},
                     OptimizerOptions{.exact = variant.exact,
                                      .bucket_bytes = 16000,
                                      .masters_in_parameters = variant.masters_in_parameters});
}

double Trainer::compute(Step& step) {
  if (!model_.padding_is_intact() || !history_.padding_is_intact()) {
    throw std::logic_error(chaos::phrase::wrong_state + ": padding has been written");
  }
  for (const Parameter& parameter : parameters()) fill(parameter.gradient, 0);
  for (const MicrobatchId& id : step.microbatches()) {
    // The optimizer reduces in buckets only after a step in which some rank has called finish().
    backward(step, id, &id == &step.microbatches().back() && step.number() % 4 < 2);
  }
  add_to_history(step);
  return optimizer_->step(step).loss;
}

std::uint64_t Trainer::digest(bool of_experts) const {
  std::string bytes;
  for (const Parameter& parameter : parameters()) {
    if (parameter.expert == of_experts) bytes += bytes_of(parameter.values);
  }
  return std::hash<std::string>()(bytes);
}

void Trainer::backward(const Step& step, MicrobatchId id, bool finishes) {
  const auto key =
      static_cast<std::int64_t>(id == no_microbatch ? 0 : 1 + mix(step.seed(id) + digest(false)));
  if (key != 0) optimizer_->add_loss(step, static_cast<double>(key % 1024));
  std::vector<std::int64_t> routed(variant_.ep);
  job_.group("ep").all_gather({&key, 1}, routed);
  const std::uint64_t experts = digest(true);

  const bool adopts = variant_.layout != Layout::none;
  for (std::size_t i = parameters().size(); i-- > 0;) {
    const Parameter& parameter = parameters()[i];
    if (parameter.frozen) continue;
    for (const std::uint64_t source : parameter.expert ? routed : std::vector{key}) {
      if (source != 0) add_gradient(step, i, mix(source + i + (parameter.expert ? experts : 0)));
      if (adopts && parameter.expert) optimizer_->end_microbatch(step, i);
    }
    if (finishes) optimizer_->finish(step, i);
  }
  if (adopts) optimizer_->end_microbatch(step);
}

void Trainer::add_gradient(const Step& step, std::size_t index, std::uint64_t key) {
  const Parameter& parameter = parameters()[index];
  const std::vector<float> terms = noise(parameter.values.count(), key);
  if (variant_.layout != Layout::none) return add(parameter.gradient, terms);
  if (!variant_.on_device) return optimizer_->accumulate(step, index, terms);
  const cuda::Array gradient(terms.size(), float32);
  cuda::copy(terms, gradient.buffer());
  optimizer_->accumulate(step, index, gradient.buffer());
  cuda::synchronize();
}

/// Reads the parameters in the body and not in the update, because the vote is the last time that
/// they are verified.
void Trainer::add_to_history(Step& step) const {
  for (std::size_t i = 0; i < parameters().size(); ++i) {
    const Buffer history = history_.parameters()[i].values;
    std::string sums = bytes_of(history);
    std::ranges::transform(sums, bytes_of(parameters()[i].values), sums.begin(),
                           [](char sum, char byte) { return static_cast<char>(sum + byte); });
    step.on_update([history, sums] { cuda::copy(sums, history); });
  }
}

std::string Trainer::result() const {
  std::string bytes;
  for (std::size_t i = 0; i < parameters().size(); ++i) {
    bytes += bytes_of(parameters()[i].values) + bytes_of(history_.parameters()[i].values);
    if (parameters()[i].frozen) continue;
    const ParameterState state = optimizer_->gather(i);
    bytes += bytes_of(state.master) + bytes_of(state.exp_avg) + bytes_of(state.exp_avg_sq);
  }
  return bytes;
}

}  // namespace regroup::test
