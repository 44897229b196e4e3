#include "src/transport/address.hpp"

#include <fmt/ranges.h>

#include <charconv>

namespace regroup::transport {
namespace {

constexpr char terminator = ';';

std::string to_hex(std::string_view bytes) {
  const auto* start = reinterpret_cast<const unsigned char*>(bytes.data());
  return fmt::format("{:02x}", fmt::join(start, start + bytes.size(), ""));
}

std::string to_text(const FdHandle& handle) {
  return fmt::format("{};{};{}", handle.pid, handle.fd, handle.inode);
}

template <class Integer>
bool to_integer(std::string_view text, Integer& value, int base) {
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value, base);
  return error == std::errc{} && end == text.data() + text.size();
}

/// Reads the fields of an address in order. Each read() returns false if the field is malformed.
class Reader {
 public:
  explicit Reader(std::string_view text) : rest_(text) {}

  bool at_end() const { return rest_.empty(); }

  bool read(FdHandle& handle) {
    return number(handle.pid) && number(handle.fd) && number(handle.inode);
  }

  bool read(std::string& bytes) {
    const auto text = field();
    if (!text || text->size() % 2 != 0) return false;
    for (std::size_t i = 0; i < text->size(); i += 2) {
      unsigned char byte = 0;
      if (!to_integer(text->substr(i, 2), byte, 16)) return false;
      bytes += static_cast<char>(byte);
    }
    return true;
  }

 private:
  std::optional<std::string_view> field() {
    const std::size_t end = rest_.find(terminator);
    if (end == std::string_view::npos) return std::nullopt;
    const std::string_view text = rest_.substr(0, end);
    rest_.remove_prefix(end + 1);
    return text;
  }

  template <class Integer>
  bool number(Integer& value) {
    const auto text = field();
    return text && to_integer(*text, value, 10);
  }

  std::string_view rest_;
};

}  // namespace

std::optional<Address> Address::parse(std::string_view text) {
  if (text.size() > max_text_bytes) return std::nullopt;
  Reader reader(text);
  Address address;
  if (reader.read(address.machine) && reader.read(address.control_block) &&
      reader.read(address.doorbell) && reader.read(address.cores) && reader.read(address.ucx) &&
      reader.at_end()) {
    return address;
  }
  return std::nullopt;
}

std::string Address::to_string() const {
  return fmt::format("{};{};{};{};{};", to_hex(machine), to_text(control_block), to_text(doorbell),
                     to_hex(cores), to_hex(ucx));
}

std::string_view Address::prefix_of(std::string_view text) noexcept {
  return text.substr(0, text.find(terminator) + 1);
}

}  // namespace regroup::transport
