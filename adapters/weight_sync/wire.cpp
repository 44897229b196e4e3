#include "adapters/weight_sync/wire.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <tuple>
#include <utility>

#include "adapters/weight_sync/weights.hpp"
#include "src/base/options.hpp"

namespace regroup::sync {
namespace {

using Json = nlohmann::json;

constexpr int version = 1;

void expect(bool condition, const char* what) {
  if (!condition) throw Malformed(what);
}

// A struct travels as the array of its fields.
#define REGROUP_FIELDS(Type, ...)  \
  auto fields(Type& message) {     \
    auto& [__VA_ARGS__] = message; \
    return std::tie(__VA_ARGS__);  \
  }

REGROUP_FIELDS(IndexRange, begin, end)
REGROUP_FIELDS(FdHandle, pid, fd, inode)
REGROUP_FIELDS(Manifest::Entry, name, type, shape, axis, ranges, chunk)
REGROUP_FIELDS(Manifest, stage, expert_rank, entries)
REGROUP_FIELDS(Catalog::Shard, range, crew)
REGROUP_FIELDS(Catalog::Tensor, name, type, shape, axis, shards)
REGROUP_FIELDS(Catalog::Sender, endpoint, machine)
REGROUP_FIELDS(Catalog, tensors, crews, senders, copies)
REGROUP_FIELDS(Hello, name, lane, network, timeout)
REGROUP_FIELDS(Notice, stamp, run, number, identity, catalog)
REGROUP_FIELDS(CatalogText, text)
REGROUP_FIELDS(Hold, ticket, stamp)
REGROUP_FIELDS(Grant, ticket, region, bytes)
REGROUP_FIELDS(Release, ticket)
REGROUP_FIELDS(Switched, identity)
REGROUP_FIELDS(Complaint, text)
REGROUP_FIELDS(Referral, stamp, endpoint)

template <class T>
requires std::is_empty_v<T> std::tuple<> fields(T& /*message*/) { return {}; }

// A string may hold any bytes. Each travels as the character of its number, which makes it UTF-8.

std::string widen(std::string_view bytes) {
  std::string text;
  for (const unsigned char byte : bytes) {
    if (byte >= 0x80) text += static_cast<char>(0xc0 | byte >> 6);
    text += static_cast<char>(byte >= 0x80 ? byte & 0xbf : byte);
  }
  return text;
}

std::string narrow(std::string_view text) {
  std::string bytes;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const auto lead = static_cast<unsigned char>(text[i]);
    expect(lead < 0x80 || (lead <= 0xc3 && i + 1 < text.size()), "a string is not of bytes");
    bytes += static_cast<char>(lead < 0x80 ? lead : lead << 6 | (text[++i] & 0x3f));
  }
  return bytes;
}

template <class T>
Json write(T& value) {
  if constexpr (std::is_same_v<T, std::string>) {
    return widen(value);
  } else if constexpr (std::is_scalar_v<T>) {
    return value;
  } else {
    Json array = Json::array();
    if constexpr (std::ranges::range<T>) {
      for (auto& element : value) array.push_back(write(element));
    } else {
      std::apply([&](auto&... field) { (array.push_back(write(field)), ...); }, fields(value));
    }
    return array;
  }
}

template <class T>
void read(const Json& json, T& value) {
  if constexpr (std::is_same_v<T, std::string>) {
    value = narrow(json.get_ref<const std::string&>());
  } else if constexpr (std::is_scalar_v<T>) {
    expect(json.is_number_integer(), "a field is not a whole number");
    value = json.get<T>();
  } else if constexpr (std::ranges::range<T>) {
    expect(json.is_array(), "a field is not a list");
    for (const Json& element : json) read(element, value.emplace_back());
  } else {
    [[maybe_unused]] std::size_t at = 0;
    std::apply([&](auto&... field) { (read(json.at(at++), field), ...); }, fields(value));
  }
}

template <class T>
std::string wrap(std::size_t type, T& value) {
  return Json::array({version, type, write(value)}).dump();
}

/// Calls `take` with the type and the fields.
template <class Take>
auto unwrap(std::string_view text, const Take& take) try {
  const Json json = Json::parse(text);
  expect(json.at(0) == version, "it speaks another version of weight sync, or another protocol");
  return take(json.at(1).get<std::size_t>(), json.at(2));
} catch (const Json::exception& error) {
  throw Malformed(error.what());
}

template <class T>
T decode(std::string_view text) {
  return unwrap(text, [](std::size_t /*type*/, const Json& json) {
    T value;
    read(json, value);
    return value;
  });
}

template <std::size_t... Type>
Message blank_message(std::size_t type, std::index_sequence<Type...> /*all*/) {
  expect(type < sizeof...(Type), "its message is of no known type");
  return std::array{Message(std::in_place_index<Type>)...}[type];
}

void check_endpoint(const std::string& endpoint) try {
  parse_address(endpoint);
} catch (const UsageError& error) {
  throw Malformed(error.what());
}

/// What a receiver indexes or divides by.
void check(const Catalog& catalog) {
  expect(catalog.copies >= 1, "a catalog has no copies");
  for (const Catalog::Sender& sender : catalog.senders) check_endpoint(sender.endpoint);
  const auto exists = [&](Rank rank) { return rank >= 0 && rank < std::ssize(catalog.senders); };
  for (const std::vector<Rank>& crew : catalog.crews) {
    expect(!crew.empty() && std::ranges::all_of(crew, exists), "a shard has no rank");
  }
  for (const Catalog::Tensor& tensor : catalog.tensors) {
    expect(size_of(tensor.type) != 0 && !flaw_in(tensor.shape, tensor.axis, {}),
           "a tensor has an impossible type or shape");
    std::int64_t covered = 0;
    for (const auto& [range, crew] : tensor.shards) {
      expect(range.begin == covered && range.end > covered && crew < catalog.crews.size(),
             "a shard is out of place");
      covered = range.end;
    }
    expect(covered == length_of(tensor.shape, tensor.axis), "a tensor lacks a shard");
  }
}

}  // namespace

std::string encode(Message message) {
  return std::visit([&](auto& value) { return wrap(message.index(), value); }, message);
}

std::string encode(Manifest manifest) { return wrap(0, manifest); }
std::string encode(Catalog catalog) { return wrap(0, catalog); }

Message decode_message(std::string_view text) {
  return unwrap(text, [](std::size_t type, const Json& json) {
    Message message = blank_message(type, std::make_index_sequence<std::variant_size_v<Message>>());
    std::visit([&](auto& value) { read(json, value); }, message);
    if (const auto* referral = std::get_if<Referral>(&message)) check_endpoint(referral->endpoint);
    return message;
  });
}

Manifest decode_manifest(std::string_view text) { return decode<Manifest>(text); }

Catalog decode_catalog(std::string_view text) {
  auto catalog = decode<Catalog>(text);
  check(catalog);
  return catalog;
}

}  // namespace regroup::sync
