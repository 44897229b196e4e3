#include "src/base/codec.hpp"

namespace regroup::codec {

void Writer::token(std::string_view token) {
  if (!text_.empty() && text_.back() != '[') text_ += ',';
  text_ += token;
}

void Writer::string(std::string_view bytes) {
  token("\"");
  for (const char byte : bytes) {
    if (byte == '"' || byte == '\\' || byte == '\n') text_ += '\\';
    text_ += byte == '\n' ? 'n' : byte;
  }
  text_ += '"';
}

void Reader::take(char expected) {
  expect(rest_.starts_with(expected), "the message has another shape than its type");
  rest_.remove_prefix(1);
}

void Reader::begin_item() {
  if (!std::exchange(is_first_item_, false)) take(',');
}

void Reader::open_list() {
  begin_item();
  take('[');
  is_first_item_ = true;
  expect(++depth_ <= max_depth, "the message nests too deeply");
}

void Reader::close_list() {
  take(']');
  is_first_item_ = false;
  --depth_;
}

std::string Reader::string() {
  begin_item();
  take('"');
  std::string bytes;
  for (std::size_t at = 0; at < rest_.size(); ++at) {
    char byte = rest_[at];
    if (byte == '"') {
      rest_.remove_prefix(at + 1);
      return bytes;
    }
    if (byte == '\\' && ++at < rest_.size()) {
      byte = rest_[at];
      expect(byte == '"' || byte == '\\' || byte == 'n', "a string has an unknown escape");
      if (byte == 'n') byte = '\n';
    }
    bytes += byte;
  }
  throw Malformed("a string has no end");
}

}  // namespace regroup::codec
