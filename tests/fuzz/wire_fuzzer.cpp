// Every decoder either refuses a line, or gives a message that survives another round trip. TLS
// takes no line for a handshake.

#include <cstdint>
#include <fstream>
#include <string_view>

#include "recovery/control/tls.hpp"
#include "src/base/check.hpp"
#include "tests/fuzz/wire_formats.hpp"

using namespace regroup;

/// Seeds the corpus, which is the first argument, with valid messages of every format.
// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name.
extern "C" int LLVMFuzzerInitialize(const int* argc, char*** argv) {
  if (*argc < 2) return 0;
  int count = 0;
  for (const test::WireFormat& format : test::wire_formats()) {
    for (const std::string& sample : format.samples) {
      std::ofstream(std::string((*argv)[1]) + "/sample" + std::to_string(++count)) << sample;
    }
  }
  return 0;
}

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const std::string_view text(reinterpret_cast<const char*>(data), size);
  static const std::vector<test::WireFormat> formats = test::wire_formats();
  for (const test::WireFormat& format : formats) {
    std::string accepted;
    try {
      accepted = format.reencode(text);
    } catch (const codec::Malformed&) {
      continue;
    }
    REGROUP_CHECK(format.reencode(accepted) == accepted);
  }
  static const TlsContext context("the key of this fuzzer");
  for (const auto role : {TlsSession::Role::client, TlsSession::Role::server}) {
    TlsSession session(context, role);
    REGROUP_CHECK(session.receive(text).empty());
    REGROUP_CHECK(session.state() != TlsSession::State::established);
  }
  return 0;
}
