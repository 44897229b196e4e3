#include "src/collective/signature.hpp"

#include <fmt/core.h>

#include <array>

#include "src/base/checksum.hpp"

namespace regroup::collective {
namespace {

static_assert(max_ranks - 1 <= UINT16_MAX);

std::uint64_t hash(Counts counts) { return checksum(counts.data(), counts.size_bytes()); }

}  // namespace

Signature Signature::of(const Operation& operation, int size, Form form,
                        std::span<const Operation> parts) noexcept {
  const ConstBuffer buffer = principal(operation);
  Signature signature{
      .count = buffer.count(),
      .root = static_cast<std::uint16_t>(has_root(operation.kind) ? operation.peer : 0),
      .kind = operation.kind == Kind::recv ? Kind::send : operation.kind,
      .type = buffer.type(),
      .op = operation.op,
      .form = form,
      .uneven = operation.uneven};
  if (operation.kind == Kind::all_to_all) {
    signature.count = operation.uneven ? 0 : signature.count / size;
  } else if (operation.kind == Kind::reduce_scatter && !operation.uneven) {
    signature.count /= size;
  } else if (operation.uneven) {
    signature.layout =
        hash(operation.kind == Kind::all_gather ? operation.output_counts : operation.input_counts);
  } else {
    for (const Operation& part : parts) {
      const std::array<std::size_t, 2> chain{signature.layout, part.input.count()};
      signature.layout = hash(chain);
    }
  }
  return signature;
}

std::string to_string(const Signature& signature) {
  const Kind kind = signature.kind;
  std::string text(to_string(kind));
  if (kind == Kind::barrier) return text;
  if (reduces(kind)) text += fmt::format("({})", to_string(signature.op));

  const std::string_view type = to_string(signature.type);
  if (kind == Kind::all_to_all && signature.uneven != 0) {
    text += fmt::format(" of {} in uneven blocks", type);
  } else {
    text += fmt::format(" of {} {}", signature.count, type);
    if (signature.uneven != 0 || signature.form == Form::coalesced) {
      text += fmt::format(" in {} whose counts hash to {:08x}",
                          signature.uneven != 0 ? "uneven blocks" : "coalesced parts",
                          signature.layout >> 32);
    } else if (kind == Kind::all_gather || kind == Kind::reduce_scatter || kind == Kind::gather ||
               kind == Kind::scatter || kind == Kind::all_to_all) {
      text += " a rank";
    }
  }
  if (has_root(kind)) text += fmt::format(", root {}", signature.root);
  if (signature.form == Form::bytes) text += ", for a byte string";
  return text;
}

MismatchError MismatchError::between(int rank, const Signature& call, int other,
                                     const Signature& others) {
  if (other < rank) return between(other, others, rank, call);
  return MismatchError(fmt::format("rank {} called {}, but rank {} called {}", rank,
                                   to_string(call), other, to_string(others)));
}

std::string describe(const Signature& signature, Kind kind) {
  return to_string(signature).replace(0, to_string(signature.kind).size(), to_string(kind));
}

}  // namespace regroup::collective
