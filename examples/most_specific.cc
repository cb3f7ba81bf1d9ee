// Finds the most specific rule for a host name, or the longest prefix that covers an IP address.
// Either is one GetFirst: list every key that could match, the best first. Most of those keys are
// absent, and an absent key costs only a look at a filter in memory.
#include <arpa/inet.h>

#include <array>
#include <cstdint>
#include <iostream>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/ascii.h"
#include "or_exit.h"
#include "qs/store.h"

namespace {

// "a.b.c" gives "host/a.b.c", "host/b.c" and "host/c".
std::vector<std::string> KeysForHost(std::string name) {
  absl::AsciiStrToLower(&name);
  if (name.ends_with('.')) name.pop_back();
  std::vector<std::string> keys = {"host/" + name};
  for (size_t dot = name.find('.'); dot != std::string::npos; dot = name.find('.', dot + 1)) {
    keys.push_back("host/" + name.substr(dot + 1));
  }
  return keys;
}

// "10.1.2.3" gives "net/10.1.2.3/32", "net/10.1.2.2/31" and so on to "net/0.0.0.0/0". None if the
// text is not an address. A rule's key must spell its network as inet_ntop does.
std::optional<std::vector<std::string>> KeysForAddress(const std::string& text) {
  const bool v6 = text.find(':') != std::string::npos;
  const int family = v6 ? AF_INET6 : AF_INET;
  std::array<uint8_t, 16> address{};
  if (inet_pton(family, text.c_str(), address.data()) != 1) return std::nullopt;
  std::vector<std::string> keys;
  for (int bits = v6 ? 128 : 32; bits >= 0; --bits) {
    // Clears the bit that the last prefix had and this one lacks.
    if (!keys.empty()) address[bits / 8] &= ~(0x80 >> (bits % 8));
    std::array<char, INET6_ADDRSTRLEN> network{};
    inet_ntop(family, address.data(), network.data(), network.size());
    keys.push_back("net/" + std::string(network.data()) + "/" + std::to_string(bits));
  }
  return keys;
}

// A Replica, Proxy or Client answers in the same way.
void PrintRule(qs::Reader& reader, const std::string& subject) {
  const std::optional<std::vector<std::string>> networks = KeysForAddress(subject);
  const std::vector<std::string> keys = networks ? *networks : KeysForHost(subject);
  const std::vector<std::string_view> views(keys.begin(), keys.end());
  std::string rule;
  const std::optional<qs::Match> match = OrExit(reader.GetFirst(views, rule));
  std::cout << subject << ": " << (match ? rule + " by " + keys[match->position] : "no rule")
            << '\n';
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 3) {
    std::cerr << "usage: example_most_specific DIR HOST_OR_ADDRESS...\n";
    return 2;
  }
  const auto store = OrExit(qs::Store::Open({.dir = argv[1]}));
  OrExit(store->Write(qs::Batch()
                          .Put("host/example.com", "allow")
                          .Put("host/ads.example.com", "block")
                          .Put("net/10.0.0.0/8", "allow")
                          .Put("net/10.1.16.0/20", "block")
                          .Put("net/2001:db8::/32", "allow")
                          .Put("net/2001:db8:bad::/48", "block")));
  for (int i = 2; i < argc; ++i) PrintRule(*store, argv[i]);
}
